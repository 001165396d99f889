"""A step or a clip that would go wrong on shards is right, or refused before it changes a weight."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.nn.utils.prune
from common import Net, assert_same_params, loss, net_with, pair, seeded, shard
from replica import (
    BOTH,
    FLAT,
    ORIG,
    assert_refused,
    assert_same_script,
    average,
    backward,
    for_each_setting,
    no_sync,
    refused,
    same_script,
    sgd,
    train,
)
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grads_with_norm_, get_total_norm  # before any wrapping

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat import OutOfStepError, ShardedError, ShardingStrategy
from fsdp_flat.testing import distributed

# Optimizers


@distributed
def test_optimizer_from_before_wrapping():
    net = seeded()
    optimizer = sgd(net)
    model = shard(net)
    with refused(model, ShardedError, "build the optimizer after wrapping"):
        optimizer.zero_grad()
    backward(model, 0)
    with refused(model, RuntimeError, "built before the model was wrapped"):
        optimizer.step()

    plain, net = seeded(), seeded()
    optimizer = sgd(net)
    model = shard(net, use_orig_params=True)
    train(plain), train(model, optimizer=optimizer)
    assert_same_params(model, plain)


@pytest.mark.parametrize("strategy", [ShardingStrategy.FULL_SHARD, ShardingStrategy.NO_SHARD])
@distributed
def test_gradients_from_before_wrapping_are_averaged(strategy):
    def make():
        net = Net()
        backward(net, 7)
        net.blocks[1].zero_grad()
        if dist.get_rank():
            net.blocks[0].zero_grad()
        return net

    def script(model):
        for step in range(2):
            average(model)
            sgd(model).step()
            backward(model, step)

    same_script(script, make, sharding_strategy=strategy)


@distributed
def test_optimizer_with_state_from_before_wrapping():
    shard(Net())  # so that the guard has already seen the optimizer below
    net = seeded()
    optimizer = torch.optim.Adam(net.parameters())
    train(net, optimizer=optimizer)
    model = shard(net, use_orig_params=True)
    with refused(model, RuntimeError, "`exp_avg` for `.*` dates from before wrapping"):
        train(model, optimizer=optimizer)


@distributed
def test_optimizer_of_stand_ins():
    def from_a_summon(model):
        with FSDP.summon_full_params(model):
            optimizer = sgd(model)
        train(model, optimizer=optimizer)

    assert_refused(from_a_summon, RuntimeError, "stand-ins from summon_full_params", FLAT, ["shm"])
    assert_refused(
        lambda m: train(m, optimizer=torch.optim.SGD(m.params)), RuntimeError, "stand-ins", ORIG, ["shm"]
    )
    same_script(from_a_summon, modes=ORIG, transports=["shm"])


@distributed
def test_optimizer_group_from_a_module_inside_a_unit():
    def misuse(model):
        backward(model, 0)
        torch.optim.SGD([{"params": model.blocks.parameters()}, {"params": model.head.parameters()}]).step()

    assert_refused(misuse, RuntimeError, "from a module inside a unit", FLAT)


@pytest.mark.parametrize("kind", [torch.optim.Adafactor, torch.optim.Muon, torch.optim.LBFGS])
@distributed
def test_optimizers_that_need_whole_tensors(kind):
    def step(model):
        backward(model, 0)
        kind([param for param in model.parameters() if param.ndim == 2 or kind is not torch.optim.Muon]).step(
            lambda: torch.zeros(())
        )

    modes = ORIG if kind is torch.optim.Muon else BOTH  # its constructor refuses flat parameters
    assert_refused(step, RuntimeError, f"{kind.__name__} needs whole tensors", modes)
    step(Net())


@distributed
def test_another_librarys_adafactor():
    class Adafactor(torch.optim.SGD):
        pass

    assert_refused(lambda model: Adafactor(model.parameters()).step(), RuntimeError, "needs whole tensors")


@distributed
def test_whole_tensor_optimizer_works_without_sharding():
    def script(model):
        train(model, optimizer=torch.optim.Adafactor(model.parameters(), eps=(1e-6, 1e-3)))

    same_script(script, modes=ORIG, transports=["auto"], sharding_strategy=ShardingStrategy.NO_SHARD)


@distributed
def test_shards_added_to_an_optimizer_later():
    _, model = pair(use_orig_params=True)
    optimizer = torch.optim.Adafactor(Net().parameters())
    optimizer.step()
    optimizer.add_param_group({"params": model.parameters()})
    with refused(model, RuntimeError, "Adafactor needs whole tensors"):
        train(model, optimizer=optimizer)


@distributed
def test_step_inside_summon():
    def misuse(model):
        optimizer = sgd(model)
        backward(model, 0)
        with FSDP.summon_full_params(model):
            optimizer.step()

    assert_refused(misuse, RuntimeError, "step.. cannot run inside summon_full_params")


@pytest.mark.parametrize(
    "act",
    [lambda m: sgd(m).step(), lambda m: m.clip_grad_norm_(1), lambda m: clip_grad_norm_(m.parameters(), 1)],
    ids=["step", "clip", "torch_clip"],
)
@distributed
def test_unreduced_gradients(act):
    def misuse(model):
        with model.no_sync():
            backward(model, 0)
        act(model)

    assert_refused(misuse, RuntimeError, "no_sync has held back")


@distributed
def test_closure_may_run_the_backward_that_averages():
    def script(model):
        with no_sync(model):
            backward(model, 0)
        sgd(model).step(lambda: (backward(model, 1), average(model)))

    def misuse(model):
        with model.no_sync():
            sgd(model).step(closure=lambda: backward(model, 0))

    same_script(script, transports=["shm"])
    assert_refused(misuse, RuntimeError, "no_sync has held back")


@distributed
def test_step_during_forward():
    def misuse(model):
        optimizer = sgd(model)
        with model.head.register_forward_hook(lambda *_: optimizer.step()):
            backward(model, 0)

    assert_refused(misuse, RuntimeError, "during the forward or backward")


def _step(model):
    backward(model, 1)
    sgd(model).step()


def _edit_in_summon(model):
    with FSDP.summon_full_params(model), torch.no_grad():
        model.head.weight.mul_(2)


@pytest.mark.parametrize("change", [_step, _edit_in_summon, lambda m: m.load_state_dict(Net().state_dict())])
@distributed
def test_weights_changed_between_forward_and_backward(change):
    def script(model):
        value = loss(model)
        change(model)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            value.backward()
        model.load_state_dict(seeded().state_dict())
        train(model)

    same_script(script)


@distributed
def test_torch_grad_scaler():
    def step(model, enabled=True):
        scaler = torch.amp.GradScaler("cpu", init_scale=2, enabled=enabled)
        scaler.scale(loss(model)).backward()
        scaler.step(sgd(model))

    assert_refused(step, RuntimeError, "Use .*ShardedGradScaler")
    step(Net())
    step(shard(Net()), enabled=False)
    step(shard(Net(), sharding_strategy=ShardingStrategy.NO_SHARD))


@distributed
def test_optimizers_are_known_by_the_words_of_their_names():
    model = shard(Net(), use_orig_params=True)
    backward(model, 0)
    for name in "FusedLAMB", "Lars", "MuonWithAuxAdam", "GaLoreAdamW":
        with refused(model, RuntimeError, f"{name} needs whole tensors"):
            type(name, (torch.optim.SGD,), {})(model.parameters()).step()
    for name in "LambdaSGD", "ScalarsSGD":
        type(name, (torch.optim.SGD,), {})(model.parameters()).step()


@pytest.mark.parametrize("strategy", [ShardingStrategy.FULL_SHARD, ShardingStrategy.NO_SHARD])
@distributed
def test_ranks_that_step_differently(strategy):
    def check(_, model):
        def skips():
            return dist.get_rank() or sgd(model).step()

        def takes_another_rate():
            torch.optim.SGD(model.parameters(), lr=0.05 * (1 + dist.get_rank())).step()

        for step in skips, takes_another_rate:
            backward(model, 0)
            step()
            with refused(model, OutOfStepError, "rank 0 stepped an optimizer with lr=0.05, while rank 1"):
                backward(model, 1)

    for_each_setting(check, sharding_strategy=strategy)


@distributed
def test_ranks_may_have_unequally_many_optimizers():
    def script(model):
        optimizers = [torch.optim.SGD([param], lr=0.05) for param in model.parameters() if param.numel()]
        for step in range(3):
            model.zero_grad()
            backward(model, step)
            average(model)
            for optimizer in optimizers:
                optimizer.step()

    same_script(script, modes=ORIG, transports=["shm"])


@pytest.mark.parametrize("strategy", [ShardingStrategy.FULL_SHARD, ShardingStrategy.NO_SHARD])
@distributed
def test_all_ranks_may_step_twice_but_not_one_alone(strategy):
    def script(model):
        optimizer = sgd(model)
        for step in range(2):
            backward(model, step)
            average(model)
            optimizer.step(), optimizer.step()

    def check(plain, model):
        assert_same_script(script, plain, model)
        backward(model, 0)
        for optimizer in [sgd(model)] * (2 - dist.get_rank()):
            optimizer.step()
        with refused(model, OutOfStepError, r"rank 0 stepped an optimizer .* \(2 times\), while rank 1"):
            backward(model, 1)

    for_each_setting(check, sharding_strategy=strategy)


@distributed
def test_two_optimizers_may_share_pieces_that_one_rank_lacks():
    def script(model):
        shared, *others = model.blocks[0].norm, *model.blocks[1:]
        lists = ([p for p in (*shared.parameters(), *other.parameters()) if p.numel()] for other in others)
        optimizers = [torch.optim.SGD(params, lr=0.05) for params in lists]
        for step in range(2):
            backward(model, step)
            average(model)
            for optimizer in optimizers:
                optimizer.step()

    assert_same_script(script, *pair(use_orig_params=True))


@distributed
def test_another_model_may_step_on_a_thread_during_backward():
    other = Net()

    def step_other(_):
        with ThreadPoolExecutor() as pool:
            pool.submit(lambda: (backward(other, 0), sgd(other).step())).result()

    def forward(self, x):
        hidden = self.blocks[0](self.stem(x))
        hidden.register_hook(step_other)
        return self.head(self.blocks[1](hidden))

    same_script(train, net_with(forward), modes=ORIG)


# Clipping


@pytest.mark.parametrize("order", [2, 1, float("inf")])
@distributed(world_size=3)
def test_torch_clip_takes_the_norm_over_all_ranks(order):
    def script(model):
        extra = nn.Parameter(torch.ones(3))
        extra.grad, norms = torch.full((3,), 0.5), []
        backward(model, 0)
        average(model)
        norms.append(clip_grad_norm_(model.blocks[1].parameters(), 0.2, order))
        norms.append(
            get_total_norm((p.grad.detach().flatten() for p in model.parameters() if p.numel()), order)
        )
        clip_grads_with_norm_(model.parameters(), 0.8, norms[-1])
        norms.append(clip_grad_norm_([extra, *model.parameters()], 0.1, order))
        sgd(model).step()
        return norms, extra.grad

    same_script(script)


@distributed
def test_clip_on_one_replica():
    for clip in lambda m: m.clip_grad_norm_(0.01), lambda m: clip_grad_norm_(m.parameters(), 0.01):
        model = shard(Net(), sharding_strategy=ShardingStrategy.NO_SHARD)
        backward(model, 0)
        if dist.get_rank() == 0:
            clip(model)
        with refused(model, OutOfStepError, "rank 0 took the norm"):
            backward(model, 1)


@distributed
def test_torch_clip_finds_an_overflow_in_another_ranks_shard():
    _, model = pair()
    backward(model, 0)
    next(model.parameters()).grad[0] = float("inf") if dist.get_rank() else 0
    with refused(model, RuntimeError, "non-finite"):
        clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)


@distributed
def test_torch_clip_is_unchanged_for_other_models():
    def clipped():
        net = seeded()
        backward(net, 0)
        norm = clip_grad_norm_(net.parameters(), 0.1, foreach=True)
        return (
            norm,
            get_total_norm(net.head.bias),
            get_total_norm([]),
            [param.grad for param in net.parameters()],
        )

    before = clipped()
    _, model = pair()
    backward(model, 0)
    if dist.get_rank() == 0:  # so no other rank is asked
        torch.testing.assert_close(clipped(), before, rtol=0, atol=0)


@distributed
def test_clip_of_a_module_inside_a_unit():
    assert_refused(
        lambda m: clip_grad_norm_(m.head.parameters(), 1), ShardedError, "no gradient of its own", FLAT
    )
