"""summon_full_params and apply."""

import pytest
import torch
import torch.distributed as dist
from common import (
    STRATEGIES,
    TRANSPORTS,
    MixedNet,
    Net,
    TiedNet,
    assert_same_grads,
    assert_same_params,
    backward_both,
    batch,
    loss,
    pair,
    seeded,
    shard,
    whole_grads,
)
from torch import nn
from torch.profiler import ProfilerActivity, profile

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat import MixedPrecision, ShardingStrategy
from fsdp_flat.testing import distributed, plain_backward

pytestmark = pytest.mark.parametrize("use_orig_params", [False, True], ids=["flat", "orig"])
summon = FSDP.summon_full_params


def numel(module):
    return sum(param.numel() for param in module.parameters())


@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed(world_size=[1, 3])
def test_it_shows_the_plain_model_in_full_precision(transport, use_orig_params):
    for strategy, make in zip(STRATEGIES, [TiedNet, MixedNet, Net], strict=True):
        plain, model = pair(
            make,
            sharding_strategy=strategy,
            mixed_precision=MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16),
            transport=transport,
            use_orig_params=use_orig_params,
        )
        loss(model).backward()
        at_rest = [(name, id(param), param.shape) for name, param in model.named_parameters()]
        with summon(model, offload_to_cpu=True):
            found, expected = dict(model.named_parameters()), dict(plain.named_parameters())
            assert [(n, p.requires_grad) for n, p in found.items()] == [
                (n, p.requires_grad) for n, p in expected.items()
            ]
            torch.testing.assert_close(found, expected, rtol=0, atol=0)
            torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))
            with torch.no_grad():
                torch.testing.assert_close(model(batch()), plain(batch()))
        assert [(name, id(param), param.shape) for name, param in model.named_parameters()] == at_rest


@pytest.mark.parametrize("writeback", [False, True])
@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed(world_size=[1, 3])
def test_edits(transport, writeback, use_orig_params):
    def edit(net):
        net.blocks[1].up.weight.data.mul_(2)
        nn.init.constant_(net.stem.bias, 0.25)
        net.head.weight.data = torch.ones(3, 7)
        net.head.bias = nn.Parameter(torch.arange(3.0))

    for strategy in ShardingStrategy.FULL_SHARD, ShardingStrategy.NO_SHARD:
        plain, model = pair(
            TiedNet, sharding_strategy=strategy, transport=transport, use_orig_params=use_orig_params
        )
        loss(model)
        with summon(model, writeback=writeback):
            edit(model)
        if writeback:
            edit(plain)
        assert_same_params(model, plain, rtol=0, atol=0)
        backward_both(plain, model)
        assert_same_grads(model, plain)


@distributed
def test_edits_without_writeback_stay_on_their_rank(use_orig_params):
    plain, model = pair(use_orig_params=use_orig_params)
    with summon(model, writeback=False):
        if dist.get_rank() == 0:
            model.stem.weight.data.zero_()
        dist.barrier()
        assert torch.equal(model.stem.weight, plain.stem.weight) == (dist.get_rank() == 1)


@distributed
def test_without_recurse_only_the_outermost_units_are_whole(use_orig_params):
    plain, model = pair(use_orig_params=use_orig_params)
    with summon(model, recurse=False):
        assert torch.equal(model.head.weight, plain.head.weight)
        assert numel(model.blocks[0]) < numel(plain.blocks[0])
    with summon(model.blocks, recurse=False):
        assert numel(model.blocks) == numel(plain.blocks)
        assert numel(model) < numel(plain)


@distributed(world_size=3)
def test_rank0_only(use_orig_params):
    plain, model = pair(use_orig_params=use_orig_params)
    backward_both(plain, model)
    sharded = numel(model)
    with summon(model, rank0_only=True, writeback=False, offload_to_cpu=True, with_grads=True):
        if dist.get_rank() == 0:
            torch.testing.assert_close(list(model.parameters()), list(plain.parameters()))
            torch.testing.assert_close(model.stem.weight.grad, plain.stem.weight.grad)
        else:
            assert numel(model) == sharded
    assert_same_grads(model, plain)
    with pytest.raises(NotImplementedError, match="writeback=False"), summon(model, rank0_only=True):
        pass


@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed
def test_between_forward_and_backward(transport, use_orig_params):
    for strategy in STRATEGIES:
        plain, model = pair(sharding_strategy=strategy, transport=transport, use_orig_params=use_orig_params)
        value = loss(model)
        with summon(model):
            assert torch.equal(model.blocks[0].up.weight, plain.blocks[0].up.weight)
        value.backward()
        plain_backward(plain, lambda rank, plain=plain: loss(plain, rank).backward())
        assert_same_grads(model, plain)


@distributed
def test_it_is_refused_during_forward_and_backward(use_orig_params):
    def try_to_summon(*_):
        with pytest.raises(AssertionError, match="during the forward or backward"), summon(model):
            pass
        tries.append(None)

    model, tries = shard(Net(), use_orig_params=use_orig_params), []
    model.blocks[1].up.register_forward_hook(try_to_summon)
    model.blocks[1].up.register_full_backward_hook(try_to_summon)
    loss(model).backward()
    assert len(tries) == 2


@distributed
def test_nesting(use_orig_params):
    plain, model = pair(use_orig_params=use_orig_params)
    with summon(model.blocks[0]):
        with summon(model):
            assert numel(model) == numel(plain)
        assert numel(model.blocks[0]) == numel(plain.blocks[0])
        with pytest.raises(RuntimeError, match="outer one"), summon(model, with_grads=True):
            pass
    assert_same_params(model, plain)


@distributed
def test_an_exception_or_a_bad_edit_leaves_the_model_at_rest(use_orig_params):
    plain, model = pair(use_orig_params=use_orig_params)
    with pytest.raises(KeyError), summon(model):
        raise KeyError
    with pytest.raises(RuntimeError, match=r"`head.bias` became \(4,\)"), summon(model):
        model.head.bias = nn.Parameter(torch.ones(4))
    backward_both(plain, model)
    assert_same_grads(model, plain)


@distributed
def test_a_tensor_taken_from_it_keeps_its_values(use_orig_params):
    plain, model = pair(use_orig_params=use_orig_params)
    with summon(model):
        kept = model.stem.weight.detach()
    loss(model).backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    with summon(model):
        assert torch.equal(kept, plain.stem.weight)


# Gradients


def bytes_allocated(model, **options):
    with (
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded,
        summon(model, **options),
    ):
        pass
    return sum(max(event.self_cpu_memory_usage, 0) for event in recorded.events())


@distributed
def test_no_gradient_allocates_nothing(use_orig_params):
    model = shard(Net(), transport="collective", use_orig_params=use_orig_params)
    assert whole_grads(model) == {}
    without = bytes_allocated(model, writeback=False)
    assert bytes_allocated(model, writeback=False, with_grads=True) == without
    with summon(model, with_grads=True):
        pass
    assert all(param.grad is None for param in model.parameters())
    loss(model).backward()
    assert bytes_allocated(model, writeback=False, with_grads=True) > without


@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed(world_size=3)
def test_gradients_in_their_own_dtype(transport, use_orig_params):
    low = MixedPrecision(torch.bfloat16, keep_low_precision_grads=True)
    for dtype, precision in (torch.bfloat16, None), (torch.float16, None), (torch.float64, None), (None, low):
        model = shard(
            seeded().to(dtype),
            mixed_precision=precision,
            transport=transport,
            use_orig_params=use_orig_params,
        )
        plain, x = seeded().to(dtype or low.param_dtype), batch(0, dtype=dtype or low.param_dtype)
        for each in plain, model:  # the same batch on all ranks, so that averaging rounds nothing
            each(x).square().mean().backward()
        assert_same_grads(model, plain, rtol=0, atol=0)
        with summon(model, with_grads=True):
            for param in *model.parameters(), *plain.parameters():
                param.grad.mul_(2)
        assert_same_grads(model, plain, rtol=0, atol=0)


@distributed
def test_a_gradient_on_some_ranks_only(use_orig_params):
    plain, model = pair(lambda: nn.Linear(8, 4, bias=False).double(), use_orig_params=use_orig_params)
    for each in plain, model:
        each(torch.arange(8.0).double()).sum().backward()
    if dist.get_rank() == 0:
        model.zero_grad()
    plain.weight.grad[:2] = 0
    with summon(model, with_grads=True):
        torch.testing.assert_close(model.weight.grad, plain.weight.grad)
    assert [param.grad is None for param in model.parameters()] == [dist.get_rank() == 0]


@pytest.mark.parametrize("writeback", [False, True])
@distributed(world_size=3)
def test_edits_of_gradients(writeback, use_orig_params):
    def edit(net):
        net.stem.weight.grad.mul_(3)
        net.head.weight.grad = torch.ones(3, 7)
        net.blocks[0].zero_grad()
        net.blocks[1].up.bias.grad.data.zero_()

    plain, model = pair(use_orig_params=use_orig_params)
    backward_both(plain, model)
    with summon(model, with_grads=True, writeback=writeback):
        edit(model)
    if writeback:
        edit(plain)
    assert_same_grads(model, plain)
    backward_both(plain, model)
    assert_same_grads(model, plain)


@distributed
def test_under_no_sync_gradients_are_the_ranks_own(use_orig_params):
    plain, model = pair(use_orig_params=use_orig_params)
    with model.no_sync():
        loss(model).backward()
    loss(plain).backward()
    assert_same_params(model, plain)
    assert_same_grads(model, plain)
    with summon(model, with_grads=True):
        model.zero_grad(set_to_none=False)
    plain.zero_grad()
    backward_both(plain, model, step=1)
    assert_same_grads(model, plain)


@distributed
def test_training_inside_is_refused(use_orig_params):
    model = shard(Net(), use_orig_params=use_orig_params)
    with pytest.raises(RuntimeError, match="outside summon_full_params"), summon(model):
        loss(model).backward()
    with pytest.raises(RuntimeError, match="would be lost"), summon(model):
        model.head.bias.sum().backward()


# apply


@distributed(world_size=3)
def test_apply_sees_whole_parameters_a_unit_at_a_time(use_orig_params):
    def initialise(module):
        if isinstance(module, nn.Linear):
            nn.init.xavier_uniform_(module.weight)
            whole_blocks.append(sum(numel(block) == numel(plain.blocks[0]) for block in model.blocks))

    (plain, model), whole_blocks = pair(use_orig_params=use_orig_params), []
    for each in plain, model:
        torch.manual_seed(1)
        assert each.apply(initialise) is each
    assert max(whole_blocks) == 1
    assert_same_params(model, plain, rtol=0, atol=0)


@distributed
def test_apply_with_different_seeds_leaves_replicas_equal(use_orig_params):
    model = shard(Net(), sharding_strategy=ShardingStrategy.NO_SHARD, use_orig_params=use_orig_params)
    plain = Net()
    for each, seed in (model, dist.get_rank()), (plain, 0):
        torch.manual_seed(seed)
        each.apply(lambda module: isinstance(module, nn.Linear) and module.reset_parameters())
    with summon(model):
        assert torch.equal(model.blocks[2].up.weight, plain.blocks[2].up.weight)
