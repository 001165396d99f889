"""Whatever a training loop does with the model gives the plain model's result."""

import contextlib

import pytest
import torch
from common import WIDTH, Net, batch, loss, net_with
from replica import (
    ORIG,
    backward,
    collect,
    no_sync,
    same_training,
)
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat import ShardingStrategy
from fsdp_flat.testing import distributed

STEPS = []
a_step = collect(STEPS)


@a_step
def two_forwards_one_backward(model, step):
    (loss(model, step=step) + loss(model, step=step + 9)).backward()


@a_step
def backwards_in_any_order(model, step):
    losses = [loss(model, step=step + part) for part in range(3)]
    for index in (1, 2, 0):
        losses[index].backward()


@a_step
def one_forward_one_backward_pipeline(model, step):
    pending = [loss(model, step=step)]
    for part in range(2):
        pending.append(loss(model, step=10 + part))
        pending.pop(0).backward()
    pending.pop().backward()


@a_step
def output_fed_back(model, step):
    first = model(batch(step=step))
    model(first.repeat(1, 3)[:, :WIDTH]).square().mean().backward()


@a_step
def retained_graph(model, step):
    out = model(batch(step=step))
    out[:, 0].mean().backward(retain_graph=True)
    with torch.no_grad():
        model(batch(step=9))
    out[:, 1:].square().mean().backward()


@a_step
def dropped_graphs(model, step):
    model(batch(step=8))
    value, kept = loss(model, step=step), model(batch(step=9))
    value.backward()
    return kept.detach()


@a_step
def evaluation_between_forward_and_backward(model, step):
    value = loss(model, step=step)
    with torch.inference_mode():
        seen = model.eval()(batch(step=9))
    model.train()
    value.backward()
    return seen


@a_step
def summon_between_forward_and_backward(model, step):
    value = loss(model, step=step)
    with FSDP.summon_full_params(model):
        seen = model.head.weight.detach().clone()
    state = model.state_dict()
    value.backward()
    return seen, state["stem.bias"].clone()


@a_step
def adversarial_input(model, step):
    x = batch(step=step).requires_grad_()
    (slope,) = torch.autograd.grad(model(x).square().mean(), x)
    assert all(param.grad is None for param in model.parameters())
    model(x.detach() + 0.1 * slope).square().mean().backward()
    return slope


@a_step
def input_gradient_between_accumulations(model, step):
    with no_sync(model):
        backward(model, step)
    x = batch(step=9).requires_grad_()
    model(x).sum().backward(inputs=[x])
    backward(model, step + 5)
    torch.autograd.grad(model(x).sum(), x)
    return x.grad


@a_step
def second_derivative(model, step):
    x = batch(step=step).requires_grad_()
    (first,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.square().sum(), x, create_graph=True)
    second.square().mean().mul(0.01).backward()
    return second.detach()


@a_step
def jacobian(model, step):
    backward(model, step)
    return torch.autograd.functional.jacobian(model, batch(step=step)[:1])


@a_step
def batched_gradients(model, step):
    backward(model, step)
    return torch.autograd.functional.jacobian(model, batch(step=step)[:1], vectorize=True)


@a_step
def forward_mode(model, step):
    with forward_ad.dual_level():
        out = forward_ad.unpack_dual(model(forward_ad.make_dual(batch(step=step), batch(step=9))))
    (out.primal.square().mean() + out.tangent.square().mean()).backward()
    return out.tangent.detach()


@a_step
def backward_into_one_unit(model, step):
    loss(model, step=step).backward(inputs=list(model.blocks[1].parameters()))


@a_step
def several_roots(model, step):
    outs = [model(batch(step=step + part)) for part in range(2)]
    torch.autograd.backward(outs, [torch.full_like(out, 0.01) for out in outs])


@a_step
def output_edited_in_place(model, step):
    model(batch(step=step)).mul_(0.5).relu_().sum().div(10).backward()


@a_step
def whole_model_checkpointed(model, step):
    x = batch(step=step).requires_grad_()
    checkpoint(model, x, use_reentrant=bool(step % 2)).square().mean().backward()
    return x.grad


@a_step
def activations_saved_on_cpu(model, step):
    with torch.autograd.graph.save_on_cpu():
        value = loss(model, step=step)
    value.backward()


@a_step
def inner_units_called_directly(model, step):
    model.blocks[0](model.blocks[2](batch(step=step))).square().mean().backward()
    backward(model, step)


@a_step
def weight_decay_in_the_loss(model, step):
    before = sum(param.square().sum() for param in model.parameters())
    value = loss(model, step=step)
    after = sum(param.square().sum() for param in model.parameters())
    (value + 0.1 * (before if step % 2 else after)).backward()


@a_step
def weight_decay_in_the_loss_under_no_sync(model, step):
    for context in no_sync(model), contextlib.nullcontext():
        with context:
            value = loss(model, step=step)
            (value + 0.1 * sum(param.square().sum() for param in model.parameters())).backward()


@a_step
def gradients_scaled_by_hand(model, step):
    backward(model, step)
    for param in model.parameters():
        if param.grad is not None:
            param.grad = param.grad * 0.5
    backward(model, step + 5)
    for param in model.parameters():
        if param.numel():
            param.grad.data = param.grad.data / 2
    backward(model, step + 6)


@a_step
def only_the_forward_under_no_sync(model, step):
    with no_sync(model):
        value = loss(model, step=step)
    value.backward()


@a_step
def gradients_zeroed_under_no_sync(model, step):
    with no_sync(model):
        backward(model, 9)
        model.zero_grad(set_to_none=bool(step % 2))
        backward(model, 8)
    backward(model, step)


@a_step
def unit_frozen_for_a_step(model, step):
    model.blocks[step].requires_grad_(False)
    backward(model, step)
    model.requires_grad_(True)


@a_step
def under_autocast(model, step):
    with torch.autocast("cpu", torch.bfloat16):
        with torch.no_grad():
            seen = model(batch(step=9))
        torch.clear_autocast_cache()  # or the plain model would train on casts without a graph
        value = loss(model, step=step)
    value.backward()
    return seen


@a_step
def discarded_edit_between_forward_and_backward(model, step):
    value = loss(model, step=step)
    if isinstance(model, FSDP):
        with FSDP.summon_full_params(model, writeback=False), torch.no_grad():
            model.head.weight.zero_()
    value.backward()


@distributed
def test_forward_that_turns_gradients_on_under_no_grad():
    def work(model, step):
        with torch.no_grad():
            out = model(batch(step=step))
        out.square().mean().backward()

    same_training(work, net_with(torch.enable_grad()(Net.forward)))


@pytest.mark.parametrize("work", STEPS)
@distributed
def test_step(work):
    same_training(work)
    same_training(work, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP, transports=["p2p"], modes=ORIG)


@distributed
def test_weight_decay_in_the_loss_without_sharding():
    options = {"sharding_strategy": ShardingStrategy.NO_SHARD, "transports": ["auto"]}
    same_training(weight_decay_in_the_loss_under_no_sync, **options)
