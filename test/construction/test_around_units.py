"""A new root around modules that are wrapped already, and modules that ranks ignore unequally."""

import pytest
import torch
import torch.distributed as dist
from common import (
    TRANSPORTS,
    WIDTH,
    Block,
    Net,
    assert_same_grads,
    assert_same_params,
    backward_both,
    batch,
    both_modes,
    loss,
    seeded,
    shard,
)
from torch import nn

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat import MixedPrecision, load_checkpoint, save_checkpoint
from fsdp_flat.testing import distributed, run


def train(plain, model, steps=2):
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in (plain, model)]
    for step in range(steps):
        backward_both(plain, model, step)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_params(model, plain)
    return optimizers[1]


def add_layers(net, seed=1, wrap=lambda module: module):
    """To the outer unit, and to two inner ones, whose new layers are tied. The third gets a whole block."""
    torch.manual_seed(seed)
    net.head = nn.Sequential(net.head, nn.Linear(3, 3))
    for block in net.blocks[:2]:
        block.down = nn.Sequential(block.down, nn.Linear(WIDTH, WIDTH))
    net.blocks[1].down[1].weight = net.blocks[0].down[1].weight
    net.blocks[2].down = nn.Sequential(net.blocks[2].down, wrap(Block()))
    return net


@both_modes
@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed
def test_a_new_root_shards_what_was_added_to_its_units(transport, use_orig_params, tmp_path):
    options = {"transport": transport, "use_orig_params": use_orig_params}
    plain, inner = seeded(), shard(seeded(), **options)
    train(plain, inner, steps=3)
    plain = nn.Sequential(add_layers(plain))
    # The ranks draw different values, and all take the first one's.
    add_layers(inner, 1 + dist.get_rank(), lambda module: FSDP(module, **options))
    model = FSDP(nn.Sequential(inner), **options)
    assert sum(param.numel() for param in model.parameters()) < sum(p.numel() for p in plain.parameters())
    optimizer = train(plain, model)
    torch.testing.assert_close(dict(model.state_dict()), dict(plain.state_dict()))
    torch.testing.assert_close(inner(batch()), plain(batch()))

    save_checkpoint(tmp_path, model, optimizer)
    at_once = shard(nn.Sequential(add_layers(Net())), **options)
    load_checkpoint(tmp_path, at_once, torch.optim.SGD(at_once.parameters(), lr=0.1, momentum=0.9))
    assert_same_params(at_once, plain)


@distributed
def test_an_added_layer_follows_its_unit_and_not_the_new_root():
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    precision = MixedPrecision(torch.bfloat16, cast_forward_inputs=True)
    inner = FSDP(nn.Sequential(nn.Linear(WIDTH, WIDTH)), alone, mixed_precision=precision)
    torch.manual_seed(dist.get_rank())
    inner.module.append(nn.Linear(WIDTH, 3))
    own = inner[1].weight.detach().clone()
    model = FSDP(nn.Sequential(inner))
    assert model(batch()).dtype == torch.bfloat16
    assert torch.equal(model.state_dict()["0.1.weight"], own)


@distributed
def test_a_new_root_initialises_what_was_added_on_the_meta_device_and_nothing_else():
    plain, inner = seeded(), shard(seeded())
    plain.head = nn.Sequential(plain.head, seeded(lambda: nn.Linear(3, 3)))
    inner.head = nn.Sequential(inner.head, nn.Linear(3, 3, device="meta"))
    train(nn.Sequential(plain), seeded(lambda: FSDP(nn.Sequential(inner))))


@distributed
def test_a_new_root_leaves_replaced_and_ignored_parameters_as_they_are():
    plain, module = seeded(), seeded()
    for each in plain, module:
        each.stem.requires_grad_(False)
    inner = shard(module, use_orig_params=True, ignored_modules=[module.stem])
    inner.head.bias = nn.Parameter(plain.head.bias.detach().clone())
    train(nn.Sequential(plain), FSDP(nn.Sequential(inner), use_orig_params=True))
    assert module.stem.weight.shape == (WIDTH, WIDTH)


@distributed
def test_no_root_is_made_around_a_gathered_unit():
    inner = shard(seeded())
    with FSDP.summon_full_params(inner), pytest.raises(RuntimeError, match="inside it is gathered"):
        FSDP(nn.Sequential(inner))
    train(nn.Sequential(seeded()), FSDP(nn.Sequential(inner)))


@both_modes
@distributed
def test_an_ignored_module_may_hold_a_unit_that_others_are_tied_to(use_orig_params):
    def make():
        net = Net()
        net.blocks[0].requires_grad_(False)
        net.stem.bias = net.blocks[1].down.bias
        return net

    plain, module = seeded(make), seeded(make)
    for index in 1, 2:
        module.blocks[index] = FSDP(module.blocks[index], use_orig_params=use_orig_params)
    with pytest.raises(ValueError, match="needs no ignoring"):
        FSDP(module, ignored_modules=[module.blocks[1]])
    train(plain, FSDP(module, ignored_modules=[module.blocks], use_orig_params=use_orig_params))


@distributed
def test_a_module_whose_weights_all_lie_in_inner_units_may_get_another_root():
    plain, module = nn.Sequential(seeded()), nn.Sequential(shard(seeded()))
    first = FSDP(module)
    train(plain, first)
    for model in FSDP(module), first:
        backward_both(plain, model)
        assert_same_grads(model, plain)


@both_modes
def test_units_on_subgroups_are_saved_only_if_they_agree(use_orig_params, tmp_path):
    def body():
        pair, _ = dist.new_subgroups(2)
        expert = FSDP(seeded(lambda: nn.Linear(WIDTH, WIDTH)), pair, use_orig_params=use_orig_params)
        model = FSDP(nn.Sequential(seeded(), expert), use_orig_params=use_orig_params)
        save_checkpoint(tmp_path / "all", model)
        with torch.no_grad():
            for param in expert.parameters():
                param.add_(dist.get_rank() // 2)
        with pytest.raises(NotImplementedError, match=r"different values of `1\.weight`"):
            save_checkpoint(tmp_path / "all", model)
        wanted, own = expert.state_dict(), tmp_path / f"pair{dist.get_rank() // 2}"
        save_checkpoint(own, expert)
        load_checkpoint(tmp_path / "all", model)
        torch.testing.assert_close(expert.state_dict(), seeded(lambda: nn.Linear(WIDTH, WIDTH)).state_dict())
        load_checkpoint(own, expert)
        torch.testing.assert_close(expert.state_dict(), wanted)

    run(body, 4)


def with_own_layers(rank, width=WIDTH):
    """The later the rank, the more layers of its own it has between two that all share."""
    first, last = seeded(lambda: (nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, width)))
    return nn.Sequential(first, *(nn.Linear(WIDTH, WIDTH).requires_grad_(False) for _ in range(rank)), last)


@both_modes
@distributed
def test_ranks_may_ignore_different_modules(use_orig_params, tmp_path):
    rank = dist.get_rank()
    plain, module = with_own_layers(rank), with_own_layers(rank)
    model = FSDP(module, ignored_modules=module[1:-1], use_orig_params=use_orig_params)
    for each in plain, model:
        loss(each).backward()
    for param in (*plain[0].parameters(), *plain[-1].parameters()):
        dist.all_reduce(param.grad.div_(2))
    assert_same_grads(model, plain)
    torch.testing.assert_close(dict(model.state_dict()), dict(plain.state_dict()))
    with pytest.raises(ValueError, match="different names for one sharded parameter"):
        save_checkpoint(tmp_path, model)

    module = with_own_layers(rank, width=3 + rank)
    with pytest.raises(ValueError, match="The ranks differ"):
        FSDP(module, ignored_modules=module[1:-1])
