"""unshard, reshard, offload and reload."""

import pytest
import torch
import torch.distributed as dist
from common import (
    TRANSPORTS,
    MixedNet,
    TiedNet,
    assert_same_grads,
    assert_same_params,
    backward_both,
    batch,
    local,
    loss,
    pair,
)

from fsdp_flat import CPUOffload, MixedPrecision, ShardingStrategy
from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat._runtime.unit import handles_of, units_in
from fsdp_flat.testing import distributed, plain_backward

pytestmark = pytest.mark.parametrize("use_orig_params", [False, True], ids=["flat", "orig"])
all_transports = pytest.mark.parametrize("transport", TRANSPORTS)


def is_whole(model, plain):
    return [local(p).shape for p in model.parameters()] == [p.shape for p in plain.parameters()]


def on_host(model):
    """The set of answers to whether a shard is offloaded."""
    return {handle.shard.offloaded for handle in handles_of(units_in(model))}


@all_transports
@distributed(world_size=3)
def test_unsharded_ranks_generate_on_their_own(transport, use_orig_params):
    plain, model = pair(TiedNet, transport=transport, use_orig_params=use_orig_params)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (plain, model)]
    for step in range(2):
        model.unshard()
        model.unshard()
        with torch.inference_mode():
            for token in range(2 * dist.get_rank()):
                torch.testing.assert_close(model(batch(step=token)), plain(batch(step=token)))
        assert is_whole(model, plain)
        model.reshard()
        model.reshard()
        assert not is_whole(model, plain)
        backward_both(plain, model, step)
        for optimizer in optimizers:
            optimizer.step()
    assert_same_params(model, plain)


@distributed
def test_training_reshards(use_orig_params):
    plain, model = pair(TiedNet, use_orig_params=use_orig_params)
    for unsharded in model, model.blocks[1]:
        unsharded.unshard()
        backward_both(plain, model)
        assert_same_grads(model, plain)


@distributed
def test_edits_and_zero_grad_while_unsharded_are_kept(use_orig_params):
    plain, model = pair(use_orig_params=use_orig_params)
    backward_both(plain, model)
    model.unshard()
    for each in plain, model:
        each.blocks[0].up.weight.data.add_(1)
        each.zero_grad()
    model.reshard()
    assert_same_params(model, plain)
    assert all(param.grad is None for param in model.parameters())


@distributed
def test_a_summon_while_unsharded_has_its_own_options(use_orig_params):
    plain, model = pair(use_orig_params=use_orig_params)
    backward_both(plain, model)
    model.unshard()
    with FSDP.summon_full_params(model, writeback=False, with_grads=True):
        torch.testing.assert_close(model.head.weight.grad, plain.head.weight.grad)
        model.head.weight.data.zero_()
    torch.testing.assert_close(list(model.parameters()), list(plain.parameters()))
    torch.testing.assert_close(dict(model.state_dict()), dict(plain.state_dict()))
    assert is_whole(model, plain)


@all_transports
@distributed
def test_reshard_frees_what_a_forward_left_and_backward_gathers_again(transport, use_orig_params):
    plain, model = pair(
        sharding_strategy=ShardingStrategy.SHARD_GRAD_OP, transport=transport, use_orig_params=use_orig_params
    )
    value = loss(model)
    model.reshard()
    assert all(handle.gather is None for handle in handles_of(units_in(model)))
    value.backward()
    plain_backward(plain, lambda rank: loss(plain, rank).backward())
    assert_same_grads(model, plain)


@pytest.mark.parametrize("reloads", [False, True], ids=["implicit", "explicit"])
@all_transports
@distributed
def test_offloading_at_any_point_of_a_step_changes_no_result(transport, reloads, use_orig_params):
    def offload():
        model.offload(optimizer)
        assert on_host(model) == {True}
        if reloads:
            model.reload(optimizer)
            assert on_host(model) == {False}

    plain, model = pair(MixedNet, transport=transport, use_orig_params=use_orig_params)
    reference, optimizer = (torch.optim.AdamW(each.parameters(), eps=1e-3) for each in (plain, model))
    for step in range(2):
        offload()
        backward_both(plain, model, step)
        assert on_host(model) == {False}
        offload()
        value = loss(model, step=7)
        offload()
        value.backward()
        plain_backward(plain, lambda rank: loss(plain, rank, 7).backward())
        offload()
        for each in reference, optimizer:
            each.step()
            each.zero_grad()
        assert on_host(model) == {False}
    assert_same_params(model, plain)


@all_transports
@distributed
def test_an_offloaded_model_can_be_read_where_it_is(transport, use_orig_params):
    precision = MixedPrecision(torch.bfloat16)
    plain, model = pair(mixed_precision=precision, transport=transport, use_orig_params=use_orig_params)
    before = model(batch())
    model.offload()
    with torch.no_grad():
        assert torch.equal(model(batch()), before)
    torch.testing.assert_close(dict(model.state_dict()), dict(plain.state_dict()))
    model.unshard()
    assert torch.equal(model.stem.weight, plain.stem.weight)
    assert on_host(model) == {True}
    model.reload()
    assert not is_whole(model, plain)


@distributed
def test_offload_frees_idle_buffers_and_moves_only_what_is_asked(use_orig_params):
    _, model = pair(transport="collective", use_orig_params=use_orig_params)
    loss(model).backward()
    pool = handles_of(units_in(model))[0].transport.pool
    assert pool._idle
    model.offload(params=False)
    assert not pool._idle
    assert on_host(model) == {False}


@distributed
def test_reload_leaves_cpu_offload_in_force(use_orig_params):
    _, model = pair(cpu_offload=CPUOffload(offload_params=True), use_orig_params=use_orig_params)
    model.offload()
    model.reload()
    assert on_host(model) == {True}


@distributed
def test_refusals(use_orig_params):
    plain, model = pair(use_orig_params=use_orig_params)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for call in model.unshard, model.offload, model.reload:
        with FSDP.summon_full_params(model), pytest.raises(RuntimeError, match="inside summon_full_params"):
            call()
    with pytest.raises(TypeError, match="optimizer"):
        model.offload([optimizer])
    with model.no_sync():
        backward_both(plain, model)
    with pytest.raises(RuntimeError, match="no_sync"):
        model.offload()
    backward_both(plain, model)
    model.unshard()
    for call in optimizer.step, model.half:
        with pytest.raises(RuntimeError, match="reshard"):
            call()
    model.reshard()
    assert_same_params(model, plain)
    assert_same_grads(model, plain)
