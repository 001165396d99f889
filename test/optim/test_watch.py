"""An optimizer is judged by what it does, not by its name, in every step, and judging it leaves no trace."""

import itertools
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from common import Net, assert_same_params, pair, shard
from replica import BOTH, ORIG, assert_refused, backward, refused, same_script, train
from torch.distributed.optim import ZeroRedundancyOptimizer

from fsdp_flat import ShardingStrategy
from fsdp_flat.optim import WholeOptimizer, step_in_backward
from fsdp_flat.testing import distributed


class Custom(torch.optim.Optimizer):
    """Moves each parameter against `direction(optimizer, param)`."""

    def __init__(self, params, direction, lr=0.05):
        super().__init__(params, {"lr": lr})
        self._direction, self.rate = direction, 1.0

    @property
    def params(self):
        return [param for group in self.param_groups for param in group["params"] if param.grad is not None]

    @torch.no_grad()
    def step(self):
        directions = [self._direction(self, param) for param in self.params]
        for param, direction in zip(self.params, directions, strict=True):
            param.sub_(direction, alpha=self.param_groups[0]["lr"])


class Wrapping(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.slow = inner, [param.detach().clone() for param in inner.param_groups[0]["params"]]

    def step(self, closure=None):
        self.inner.step()
        for slow, param in zip(self.slow, self.param_groups[0]["params"], strict=True):
            param.data.copy_(slow.lerp_(param.data, 0.5))


def trust_ratio(_, param):
    return param.grad * 1e-3 * param.norm() / (param.grad.norm() + 1e-9)


def clipped_by_the_total(optimizer, param):
    return param.grad / max(1.0, sum(each.grad.square().sum().item() for each in optimizer.params) ** 0.5)


def learnt_rate(optimizer, param):
    start = optimizer.state[param].setdefault("start", param.clone())
    progress = (param.grad * (start - param)).sum().item() / (param.grad.abs().sum().item() + 1e-12)
    optimizer.rate = max(optimizer.rate, 1e4 * progress)
    return param.grad.sign() * optimizer.rate * 1e-2


def centralised(_, param):
    return param.grad - param.grad.mean(1, keepdim=True) if param.ndim > 1 else param.grad


def by_fan_in(_, param):
    return param.grad / param.shape[-1]


def noisy_and_normalised(_, param):
    return param.grad / param.grad.norm() + torch.randn_like(param)


def by_size(_, param):
    return param.grad / param.numel() ** 0.5


def without_first_row(_, param):
    param.grad[:1] = 0
    return param.grad


def normalised_by_numpy(_, param):
    return param.grad / float(abs(param.grad.numpy()).sum())


@pytest.mark.parametrize(
    "direction",
    [
        *(trust_ratio, clipped_by_the_total, learnt_rate, centralised, by_fan_in, noisy_and_normalised),
        *(by_size, without_first_row, normalised_by_numpy),
    ],
)
@distributed
def test_statistics_and_shapes_are_refused(direction):
    def misuse(model):
        train(model, optimizer=Custom(model.parameters(), direction, lr=0.0))  # as a warm-up begins

    assert_refused(
        misuse,
        RuntimeError,
        "Custom needs whole tensors: it took .*No weight has changed",
        transports=["shm"],
    )


@distributed
def test_wherever_the_optimizer_stands():
    _, model = pair(use_orig_params=True)
    with refused(model, RuntimeError, "Wrapping needs whole tensors"):
        train(model, optimizer=Wrapping(Custom(model.parameters(), trust_ratio)))
    optimizer = Custom(model.parameters(), trust_ratio)
    early = step_in_backward(model, optimizer)
    with refused(model, RuntimeError, "Custom needs whole tensors"):
        train(model, optimizer=optimizer)
    early.remove()
    with refused(model, RuntimeError, "ZeroRedundancyOptimizer needs whole tensors"):
        train(model, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1))


@distributed
def test_tensors_that_an_optimizer_keeps_outside_its_state():
    def script(model, direction=lambda param, start: param.grad + 0.1 * (param - start)):
        starts = {param: param.detach().clone() for param in model.parameters()}
        train(model, optimizer=Custom(model.parameters(), lambda _, param: direction(param, starts[param])))

    same_script(script, transports=["shm"])
    assert_refused(
        lambda model: script(model, lambda param, start: param.grad * start.norm()),
        RuntimeError,
        "it took `norm`",
        ORIG,
        ["shm"],
    )


def late(optimizer, param):
    return param.grad / param.grad.norm() if optimizer.rate > 1 else param.grad


def of_large_tensors(_, param):
    return param.grad / param.grad.norm() if param.numel() > 45 else param.grad


@distributed
def test_statistics_that_come_late_or_only_for_large_tensors():
    def misuse(model):
        optimizer = Custom(model.parameters(), late, lr=0.0)
        train(model, optimizer=optimizer, steps=12)
        optimizer.rate = 2
        train(model, optimizer=optimizer, steps=1)

    assert_refused(misuse, RuntimeError, "Custom needs whole tensors: it took `norm`", transports=["shm"])
    assert_refused(
        lambda model: train(model, optimizer=Custom(model.parameters(), of_large_tensors)),
        RuntimeError,
        "it took `norm` of a piece of `stem.weight`",  # which has 49 elements in all, and 44 or 5 on a rank
        ORIG,
    )


def shares_its_total(optimizer, param):
    if param is optimizer.params[0]:
        total = sum(each.grad.square().sum() for each in optimizer.params)
        if hasattr(param, "_fsdp_flattened"):
            dist.all_reduce(total)
        optimizer.total = total
    return param.grad / optimizer.total.sqrt()


def clips_through_torch(optimizer, param):
    if param is optimizer.params[0]:
        torch.nn.utils.clip_grad_norm_(optimizer.params, 0.1)
    return param.grad.clone()


@pytest.mark.parametrize(
    ("build", "modes"),
    [
        pytest.param(lambda params: Custom(params, shares_its_total), BOTH, id="all_reduces"),
        pytest.param(lambda params: Custom(params, clips_through_torch), BOTH, id="clips"),
        pytest.param(lambda params: Wrapping(torch.optim.Adagrad(params, eps=1e-3)), BOTH, id="wraps"),
        pytest.param(
            lambda params: type("Mine", (torch.optim.AdamW,), {})(params, eps=1e-3, fused=True),
            BOTH,
            id="fused",
        ),
    ],
)
@distributed
def test_those_that_fit_train_as_on_the_plain_model(build, modes):
    def script(model):
        warnings.simplefilter("error")
        optimizer = build(list(model.parameters()))
        steps = []
        optimizer.register_step_post_hook(lambda *_: steps.append(1))
        train(model, optimizer=optimizer)
        assert {type(value) for state in optimizer.state.values() for value in state.values()} <= {
            torch.Tensor
        }
        return steps

    same_script(script, modes=modes, transports=["shm"])


@distributed
def test_judging_draws_no_random_numbers():
    def states(accepts_shards):
        _, model = pair()
        random.seed(0)
        optimizer = Custom(
            model.parameters(), lambda _, p: p.grad + torch.randn_like(p) + 0 * random.random()
        )
        optimizer.accepts_shards = accepts_shards
        train(model, optimizer=optimizer, steps=1)
        return torch.rand(()).item(), random.random()

    warnings.simplefilter("error")
    assert states(False) == states(True)


@distributed
def test_a_compiled_step_stays_compiled():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    halved = torch.compile(lambda grad: grad / 2, backend=backend, fullgraph=True, dynamic=True)
    plain, model = pair()
    train(plain, optimizer=Custom(plain.parameters(), lambda _, param: param.grad / 2))
    optimizer = Custom(model.parameters(), lambda _, param: halved(param.grad))
    train(model, optimizer=optimizer)
    assert len(graphs) == 1
    assert_same_params(model, plain)
    with refused(model, RuntimeError, "needs whole tensors"):
        torch.compile(Custom(model.parameters(), trust_ratio).step, backend="eager")()


@distributed
def test_one_that_holds_a_generator_or_the_model():
    def script(model):
        schedule = (1 + step for step in itertools.count())

        class Zeroing(Custom):
            def step(self):
                self.rate = next(schedule)
                super().step()
                model.zero_grad()

        train(model, optimizer=Zeroing(model.parameters(), lambda self, param: param.grad / self.rate))

    same_script(script, transports=["shm"])


@distributed
def test_the_cures():
    def whole(model):
        sharded = not isinstance(model, Net)
        params = model.parameters()
        inner = (
            WholeOptimizer(Custom, params, direction=centralised) if sharded else Custom(params, centralised)
        )
        train(model, optimizer=Wrapping(inner))

    same_script(whole, modes=ORIG, transports=["shm"])
    same_script(
        lambda model: train(model, optimizer=Custom(model.parameters(), centralised)),
        modes=ORIG,
        transports=["auto"],
        sharding_strategy=ShardingStrategy.NO_SHARD,
    )
    model = shard(Net())
    backward(model, 0)
    for optimizer in Custom(model.parameters(), trust_ratio), torch.optim.Adafactor(model.parameters()):
        before = next(model.parameters()).detach().clone()
        optimizer.accepts_shards = True
        optimizer.step()
        assert not torch.equal(next(model.parameters()), before)
