"""`step_in_backward` gives the usual step's results, holds no gradient shard, and refuses the rest."""

import pytest
import torch
import torch.distributed as dist
from common import (
    TRANSPORTS,
    MixedNet,
    Net,
    TiedNet,
    assert_same_params,
    backward_both,
    batch,
    loss,
    pair,
    seeded,
    shard,
)
from replica import ORIG, average, backward, refused, same_script, train
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.utils.checkpoint import checkpoint

from fsdp_flat import CPUOffload, MixedPrecision, ShardingStrategy
from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat.optim import step_in_backward
from fsdp_flat.sharded_grad_scaler import ShardedGradScaler
from fsdp_flat.testing import distributed


class Reusing(Net):
    def forward(self, x):
        return self.head(self.blocks[0](self.blocks[1](self.blocks[0](self.stem(x)))))


class Recomputing(Net):
    def forward(self, x):
        x = self.stem(x)
        for index, block in enumerate(self.blocks):
            x = checkpoint(block, x, use_reentrant=index != 1)
        return self.head(x)


def adamw(model):
    params = list(model.parameters())
    groups = [{"params": params[::2]}, {"params": params[1::2], "lr": 0.003, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=0.01, weight_decay=0.2)


def two_batches(model, rank=None, step=0):
    return loss(model, rank, step) + loss(model, rank, step + 50)


def with_penalty(model, rank=None, step=0):
    x = batch(rank, step).requires_grad_()
    out = model(x)
    (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    return out.square().mean() + slope.square().mean()


def assert_same_as_usual_step(make=Net, loss=loss, **options):
    models = [shard(seeded(make), **options) for _ in range(2)]
    for model, early in zip(models, (False, True), strict=True):
        optimizer = adamw(model)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        if early:
            step_in_backward(model, optimizer)
        for step in range(3):
            optimizer.zero_grad()
            loss(model, step=step).backward()
            optimizer.step()
            schedule.step()
    assert_same_params(*models, rtol=0, atol=0)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("use_orig_params", [False, True])
@distributed(3)
def test_equals_the_usual_step(transport, use_orig_params):
    options = {"transport": transport, "use_orig_params": use_orig_params}
    for make in Net, TiedNet, MixedNet, Reusing, Recomputing:
        assert_same_as_usual_step(make, **options)
    for each in two_batches, with_penalty:
        assert_same_as_usual_step(loss=each, **options)
    assert_same_as_usual_step(mixed_precision=MixedPrecision(torch.bfloat16), **options)
    assert_same_as_usual_step(sharding_strategy=ShardingStrategy.NO_SHARD, **options)


@distributed(4)
def test_with_hybrid_sharding_and_offloading():
    mesh, hybrid = init_device_mesh("cpu", (2, 2)), ShardingStrategy.HYBRID_SHARD
    assert_same_as_usual_step(device_mesh=mesh, sharding_strategy=hybrid, cpu_offload=CPUOffload(True))


@distributed
def test_matches_the_plain_model_when_ranks_use_different_parameters():
    class Heads(Net):
        def __init__(self):
            super().__init__()
            self.spare = torch.nn.Parameter(torch.ones(3))
            self.never = torch.nn.Parameter(torch.ones(3))

    def uneven(model, rank, step):
        module = getattr(model, "module", model)
        with module.head.register_forward_hook(lambda _, __, out: out * module.spare if rank else out):
            return loss(model, rank, step)

    plain, model = pair(Heads, use_orig_params=True)
    optimizers = adamw(plain), adamw(model)
    step_in_backward(model, optimizers[1])
    for step in range(3):
        backward_both(plain, model, step, uneven)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_params(model, plain)


def early_if_sharded(model, optimizer):
    if isinstance(model, FSDP):
        step_in_backward(model, optimizer)
    return optimizer


@distributed
def test_a_closure_may_run_the_backward():
    def script(model):
        optimizer = early_if_sharded(model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9))
        for step in range(3):
            optimizer.step(lambda step=step: (optimizer.zero_grad(), backward(model, step), average(model)))

    same_script(script)


@distributed
def test_accumulate_hooks_act_before_the_update():
    def script(model):
        optimizer = early_if_sharded(model, torch.optim.SGD(model.parameters(), lr=0.05))
        for param in model.parameters():
            param.register_post_accumulate_grad_hook(lambda p: (p.grad.mul_(-0.5), None)[1])
        for step in range(3):
            backward(model, step)
            average(model)
            optimizer.step()
            optimizer.zero_grad()

    same_script(script)


@distributed
def test_a_subclass_may_call_the_step_of_its_base():
    class Subclass(torch.optim.SGD):
        def step(self):
            (group,) = self.param_groups
            group["calls"] = group.get("calls", 0) + 1  # which changes no result
            super().step()

    def work(model, step):
        backward(model, step)
        if isinstance(model, FSDP):
            assert all("step_in_backward has used" in repr(p.grad) for p in model.parameters() if p.numel())

    def script(model):
        torch.optim.SGD(model.parameters())  # from now on the base's step runs hooks too
        train(model, work, optimizer=early_if_sharded(model, Subclass(model.parameters(), lr=0.05)))

    same_script(script)


class Counting(torch.optim.Optimizer):
    """Divides its rate by the number of the step, which it keeps in the dict `place(self, group, param)`."""

    def __init__(self, params, place):
        super().__init__(params, {"lr": 0.05})
        self.place, self.own = place, {}

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        places = {
            param: self.place(self, group, param) for param in group["params"] if param.grad is not None
        }
        for place in {id(each): each for each in places.values()}.values():
            place["count"] = place.get("count", 0) + 1
        for param, place in places.items():
            param.sub_(param.grad, alpha=group["lr"] / place["count"])


@distributed
def test_an_optimizer_must_count_its_steps_for_each_parameter():
    def script(model):
        counting = Counting(model.parameters(), lambda self, group, param: self.state[param])
        train(model, optimizer=early_if_sharded(model, counting))

    same_script(script, modes=ORIG)
    model = shard(seeded())
    for place in lambda self, group, param: group, lambda self, group, param: self.own:
        for rate in 0.0, torch.tensor(0.0):  # as a warm-up begins
            counting = Counting(model.parameters(), place)
            counting.param_groups[0]["lr"], counting.accepts_shards = rate, True
            with refused(model, ValueError, "one unit at a time, but in a trial Counting"):
                step_in_backward(model, counting)


@distributed
def test_refuses_an_optimizer_that_takes_a_total():
    class Clipping(torch.optim.SGD):
        def step(self):
            torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0)
            super().step()

    class Exchanging(torch.optim.SGD):
        def step(self):
            dist.all_reduce(torch.ones(1))
            super().step()

    model = shard(seeded())
    for kind in Clipping, Exchanging:
        with refused(model, ValueError, "one unit at a time"):
            step_in_backward(model, kind(model.parameters()))


@pytest.mark.parametrize("rate", [0.01, torch.tensor(0.01)], ids=["float", "tensor"])
@distributed
def test_refuses_a_rate_that_is_set_after_backward(rate):
    model = shard(seeded())
    step_in_backward(model, optimizer := torch.optim.AdamW(model.parameters(), lr=rate))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    train(model, optimizer=optimizer)
    schedule.step()
    backward(model, 0)
    schedule.step()
    with pytest.raises(RuntimeError, match="`lr` in param_groups changed"):
        optimizer.step()
    train(model, optimizer=optimizer)
    backward(model, 0)
    torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.0).step()  # writes the rate that it has
    optimizer.step()


@distributed
def test_refuses_clipping_in_a_hook_of_the_step():
    model = shard(seeded())
    step_in_backward(model, optimizer := adamw(model))
    optimizer.register_step_pre_hook(lambda *_: model.clip_grad_norm_(1.0))
    with pytest.raises(RuntimeError, match="clipped by the global norm"):
        train(model, optimizer=optimizer)


@pytest.mark.parametrize("use_orig_params", [False, True])
@distributed
def test_torchs_own_step_in_backward_is_refused(use_orig_params):
    def apply(module):
        _apply_optimizer_in_backward(torch.optim.SGD, module.parameters(), {"lr": 0.1})
        return module

    options = {"use_orig_params": use_orig_params}
    for model in shard(apply(seeded()), **options), apply(shard(seeded(), **options)):
        for _ in range(3):
            with refused(model, RuntimeError, "Use fsdp_flat.optim.step_in_backward"):
                backward(model, 0)


@distributed
def test_a_batch_cannot_be_skipped_but_training_can_go_on():
    model = shard(seeded())
    step_in_backward(model, optimizer := adamw(model))
    for dropping, following in (model.blocks[1], optimizer.step), (optimizer, lambda: backward(model, 1)):
        backward(model, 0)
        dropping.zero_grad()
        with refused(model, RuntimeError, "cannot skip a batch"):
            following()
        backward(model, 2)
        assert all("step_in_backward has used" in repr(p.grad) for p in model.parameters() if p.numel())
        optimizer.step()


@distributed
def test_refuses_a_scaler_before_any_update():
    model = shard(seeded())
    early = step_in_backward(model, adamw(model))
    with refused(model, RuntimeError, "before they are unscaled"):
        ShardedGradScaler("cpu").scale(loss(model)).backward()
    ShardedGradScaler("cpu").scale(Net().stem(batch()).sum()).backward()  # another model's
    ShardedGradScaler("cpu", enabled=False).scale(loss(model)).backward()
    early.remove()
    ShardedGradScaler("cpu").scale(loss(model)).backward()


@distributed
def test_backward_updates_and_leaves_no_gradient_memory():
    model = shard(seeded())
    before = [param.detach().clone() for param in model.parameters()]
    early = step_in_backward(model, optimizer := adamw(model))
    loss(model).backward()
    for param, old in zip(model.parameters(), before, strict=True):
        assert not torch.equal(param, old)
        assert repr(param.grad) == "Gradient that step_in_backward has used"
    optimizer.step()
    assert all(param.grad is None for param in model.parameters())
    early.remove()
    loss(model).backward()
    assert all(param.grad.any() for param in model.parameters())


@distributed
def test_refuses_clipping_and_accumulation():
    model = shard(seeded(), use_orig_params=True)
    step_in_backward(model, optimizer := adamw(model))
    loss(model).backward()
    updated = [param.detach().clone() for param in model.parameters()]
    with pytest.raises(RuntimeError, match="clipped by the global norm"):
        model.clip_grad_norm_(1.0)
    with pytest.raises(RuntimeError, match="clipped by the global norm"):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.raises(RuntimeError, match="cannot accumulate"):
        loss(model).backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="cannot accumulate"), model.no_sync():
        loss(model).backward()
    torch.testing.assert_close(list(model.parameters()), updated, rtol=0, atol=0)
    dist.barrier()


@distributed
def test_refuses_an_optimizer_that_does_not_fit():
    model = shard(seeded(), use_orig_params=True)
    with pytest.raises(RuntimeError, match="Adafactor needs whole tensors"):
        step_in_backward(model, torch.optim.Adafactor(model.parameters()))
    with pytest.raises(ValueError, match="an optimizer over its parameters"):
        step_in_backward(model, adamw(Net()))
