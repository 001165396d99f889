"""Sharded training gives what the plain model gives on all ranks' data."""

import functools

import pytest
import torch
import torch.distributed as dist
from common import (
    STRATEGIES,
    TRANSPORTS,
    Block,
    MixedNet,
    Net,
    TiedNet,
    assert_same_grads,
    assert_same_params,
    backward_both,
    batch,
    both_modes,
    loss,
    pair,
    seeded,
    shard,
)
from torch import nn

from fsdp_flat import BackwardPrefetch, CPUOffload, ShardingStrategy
from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat._runtime.unit import handles_of, units_in
from fsdp_flat.testing import assert_matches_plain, distributed, plain_backward
from fsdp_flat.wrap import CustomPolicy, always_wrap_policy, enable_wrap, size_based_auto_wrap_policy, wrap

all_transports = pytest.mark.parametrize("transport", TRANSPORTS)


def sgd(params):
    return torch.optim.SGD(params, lr=0.1, momentum=0.9)


def matches(make, loss=loss, optimizer=sgd, **options):
    assert_matches_plain(make, loss, optimizer=optimizer, wrap=functools.partial(shard, **options))


def step_both(plain, model):
    for each in plain, model:
        torch.optim.SGD(each.parameters(), lr=0.1).step()
        each.zero_grad()


@both_modes
@all_transports
@distributed(world_size=[1, 2, 3, 4])
def test_every_strategy(transport, use_orig_params):
    for strategy, make in zip(STRATEGIES * 2, [TiedNet] * 3 + [MixedNet] * 3, strict=True):
        matches(make, sharding_strategy=strategy, transport=transport, use_orig_params=use_orig_params)


@both_modes
@distributed(world_size=3)
def test_adamw(use_orig_params):
    for kind in {"foreach": False}, {"foreach": True}, {"fused": True}:
        adamw = functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3, **kind)
        matches(TiedNet, optimizer=adamw, use_orig_params=use_orig_params)


@distributed(world_size=4)
def test_decay_by_ndim_finds_the_matrices():
    def adamw(params):
        params = list(params)
        groups = [
            {"params": [p for p in params if p.ndim >= 2], "weight_decay": 1.0},
            {"params": [p for p in params if p.ndim < 2], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, lr=0.01, eps=1e-3)

    matches(MixedNet, optimizer=adamw, use_orig_params=True)


@both_modes
@distributed(world_size=3)
def test_every_kind_of_policy(use_orig_params):
    by_size = functools.partial(size_based_auto_wrap_policy, min_num_params=60)
    for policy in None, "auto", always_wrap_policy, by_size:
        matches(TiedNet, auto_wrap_policy=policy, use_orig_params=use_orig_params)


@both_modes
@all_transports
@distributed
def test_cpu_offload_with_accumulation(transport, use_orig_params):
    offload = CPUOffload(offload_params=True)
    for strategy in STRATEGIES:
        plain, model = pair(
            MixedNet,
            cpu_offload=offload,
            sharding_strategy=strategy,
            transport=transport,
            use_orig_params=use_orig_params,
        )
        for step in range(4):
            backward_both(plain, model, step)
            if step % 2:
                step_both(plain, model)
        assert_same_params(model, plain)


@distributed
def test_the_transport_comes_from_the_argument_or_the_environment(monkeypatch):
    monkeypatch.delenv("FSDP_FLAT_TRANSPORT", raising=False)
    assert shard(Net()).transport == "shm"
    monkeypatch.setenv("FSDP_FLAT_TRANSPORT", "p2p")
    assert shard(Net()).transport == "p2p"
    assert shard(Net(), transport="collective").transport == "collective"


# Wrapping by hand


def wrap_blocks(net, **options):
    for index, block in enumerate(net.blocks):
        net.blocks[index] = FSDP(block, **options)
    return net


@both_modes
@distributed(world_size=3)
def test_nested_by_hand(use_orig_params):
    def by_hand(net):
        net.blocks[1].up = FSDP(net.blocks[1].up, use_orig_params=use_orig_params)
        return FSDP(wrap_blocks(net, use_orig_params=use_orig_params), use_orig_params=use_orig_params)

    for make in Net, TiedNet, MixedNet:
        assert_matches_plain(make, loss, wrap=by_hand)


@both_modes
@all_transports
@distributed
def test_the_root_may_be_plain(transport, use_orig_params):
    def with_plain_root(net):
        with enable_wrap(wrapper_cls=FSDP, transport=transport, use_orig_params=use_orig_params):
            net.stem, net.head = wrap(net.stem), wrap(net.head)
            net.blocks = nn.ModuleList(map(wrap, net.blocks))
        return net

    for make in Net, TiedNet:
        assert_matches_plain(make, loss, wrap=with_plain_root)


@distributed(world_size=3)
def test_units_may_differ_in_their_options():
    def mixed(net):
        options = {
            block: {"sharding_strategy": strategy, "transport": transport, "use_orig_params": orig}
            for block, strategy, transport, orig in zip(
                net.blocks, STRATEGIES, TRANSPORTS[::-1], [True, False, True], strict=True
            )
        }
        return FSDP(net, auto_wrap_policy=CustomPolicy(lambda module: options.get(module, False)))

    for make in Net, TiedNet:
        assert_matches_plain(make, loss, wrap=mixed)


@both_modes
@distributed
def test_a_root_without_parameters_and_a_unit_in_two_places(use_orig_params):
    def make():
        block = Block()
        return nn.Sequential(block, Block(), block, nn.Tanh())

    matches(make, use_orig_params=use_orig_params)
    matches(make, use_orig_params=use_orig_params, auto_wrap_policy=always_wrap_policy)


@distributed(world_size=4)
def test_a_subgroup():
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    first = dist.get_rank() % 2
    plain, model = pair(process_group=groups[first])
    assert (model.rank, model.world_size) == (dist.get_rank() // 2, 2)
    plain_backward(plain, lambda member: loss(plain, first + 2 * member).backward(), world_size=2)
    loss(model).backward()
    assert_same_grads(model, plain)


# Prefetching


@pytest.mark.parametrize("transport", ["p2p", "collective"])
@pytest.mark.parametrize("backward_prefetch", [None, *BackwardPrefetch])
@distributed
def test_prefetching_changes_no_result(backward_prefetch, transport):
    for forward_prefetch, limit in (False, True), (True, True), (True, False):
        matches(
            TiedNet,
            transport=transport,
            backward_prefetch=backward_prefetch,
            forward_prefetch=forward_prefetch,
            limit_all_gathers=limit,
        )


def gathered(model):
    """Which blocks have a gathered copy, or one on its way."""
    return [i for i, block in enumerate(model.blocks) if handles_of(units_in(block))[0].gather is not None]


@distributed
def test_how_far_forward_gathers_ahead():
    def seen_from_the_first_block(**options):
        model, seen = shard(Net(depth=5), transport="collective", **options), []
        model.blocks[0].up.register_forward_hook(lambda *_: seen.append(gathered(model)))
        for _ in range(2):  # the first forward learns the order
            loss(model).backward()
        return seen[1]

    default = seen_from_the_first_block()
    assert len(default) < len(seen_from_the_first_block(forward_prefetch=True))
    assert len(default) < len(seen_from_the_first_block(limit_all_gathers=False))


@distributed
def test_what_stays_gathered_between_forward_and_backward():
    for strategy, kept in (ShardingStrategy.FULL_SHARD, []), (ShardingStrategy.SHARD_GRAD_OP, [0, 1, 2]):
        model = shard(Net(), sharding_strategy=strategy, transport="collective")
        value = loss(model)
        assert gathered(model) == kept
        value.backward()
        assert gathered(model) == []


class Detaching(Net):
    """Its first block is next in line for backward, which never gets there."""

    def forward(self, x):
        return self.head(self.blocks[2](self.blocks[1](self.blocks[0](self.stem(x)).detach())))


@both_modes
@all_transports
@distributed
def test_a_prefetch_that_nothing_consumes_is_dropped(transport, use_orig_params):
    plain, model = pair(Detaching, transport=transport, use_orig_params=use_orig_params)
    for step in range(3):
        backward_both(plain, model, step)
        assert gathered(model) == []
        for each in plain, model:
            for param in each.blocks[0].parameters():
                param.data.mul_(0.5)
        step_both(plain, model)
        torch.testing.assert_close(model(batch()), plain(batch()))


@all_transports
@distributed
def test_the_order_of_units_may_change(transport):
    class Shuffled(Net):
        def forward(self, x, order):
            for index in order:
                x = self.blocks[index](x)
            return self.head(self.stem(x))

    orders = [[0, 1, 2], [2, 0], [1, 1, 0]]
    matches(
        Shuffled,
        lambda model, rank, step: model(batch(rank, step), orders[step]).square().mean(),
        transport=transport,
        forward_prefetch=True,
        use_orig_params=True,
    )


# Accumulation


@both_modes
@all_transports
@distributed(world_size=3)
def test_accumulation_with_and_without_no_sync(transport, use_orig_params):
    for strategy, make in zip(STRATEGIES, [TiedNet, MixedNet, Net], strict=True):
        plain, model = pair(
            make, sharding_strategy=strategy, transport=transport, use_orig_params=use_orig_params
        )
        for held_back in [True, True, False], [False, False], [False, True, False]:
            for step, hold in enumerate(held_back):
                if hold:
                    with model.no_sync():
                        backward_both(plain, model, step)
                else:
                    backward_both(plain, model, step)
            assert_same_grads(model, plain)
            step_both(plain, model)
        assert_same_params(model, plain)


@both_modes
@pytest.mark.parametrize("set_to_none", [False, True])
@distributed
def test_zero_grad_discards_what_no_sync_held_back(set_to_none, use_orig_params):
    plain, model = pair(use_orig_params=use_orig_params)
    with model.no_sync():
        loss(model, step=1).backward()
    model.zero_grad(set_to_none)
    backward_both(plain, model)
    assert_same_grads(model, plain)


# Clipping


@both_modes
@distributed(world_size=[1, 3])
def test_clipping(use_orig_params):
    def options(module):
        return isinstance(module, Block) and {"sharding_strategy": next(strategies)}

    for make in TiedNet, MixedNet:
        for norm_type in 1, 2.0, 3.5, torch.inf:
            strategies = iter(STRATEGIES[::-1])
            plain, model = pair(make, use_orig_params=use_orig_params, auto_wrap_policy=CustomPolicy(options))
            backward_both(plain, model)
            expected = nn.utils.clip_grad_norm_(filter(torch.numel, plain.parameters()), 0.05, norm_type)
            assert expected > 0.05
            torch.testing.assert_close(model.clip_grad_norm_(0.05, norm_type), expected, rtol=1e-5, atol=0)
            assert_same_grads(model, plain, rtol=1e-4, atol=1e-7)


@distributed
def test_clipping_sees_gradients_that_were_replaced_or_dropped_and_no_padding():
    plain, model = pair(use_orig_params=True)
    backward_both(plain, model)
    for param in model.parameters():
        if param.numel():
            param.grad.fill_(torch.nan)
    assert model.clip_grad_norm_(0.05).isnan()  # which spreads to the padding
    for each in plain, model:
        each.zero_grad(set_to_none=False)
    backward_both(plain, model)
    for each in plain, model:
        named = dict(each.named_parameters())
        if named["blocks.0.up.weight"].numel():
            named["blocks.0.up.weight"].grad = named["blocks.0.up.weight"].grad * 3
        named["blocks.1.down.weight"].grad = None
    expected = nn.utils.clip_grad_norm_(plain.parameters(), 0.05)
    torch.testing.assert_close(model.clip_grad_norm_(0.05), expected)
    assert_same_grads(model, plain, rtol=1e-4, atol=1e-7)


@both_modes
@distributed
def test_the_norm_has_the_dtype_of_the_gradients(use_orig_params):
    model = shard(seeded().bfloat16(), use_orig_params=use_orig_params)
    assert model.clip_grad_norm_(1.0).item() == 0
    model(batch(dtype=torch.bfloat16)).sum().backward()
    assert model.clip_grad_norm_(1.0).dtype == torch.bfloat16


@distributed
def test_calls_for_the_root_are_refused_on_an_inner_unit():
    block = shard(Net()).blocks[0]
    with pytest.raises(RuntimeError, match="root"):
        block.clip_grad_norm_(1.0)
    with pytest.raises(RuntimeError, match="root"), block.no_sync():
        pass
