"""Runs one script on a sharded model and on a plain replica, and compares what they give.

The replica is the plain model on each rank's own data. `average` gives it the mean of all ranks'
gradients, so a script may run any forwards and backwards before it calls that.
"""

import contextlib
import itertools

import pytest
import torch
import torch.distributed as dist
from common import TRANSPORTS, Net, assert_same_params, local, loss, pair

from fsdp_flat import FullyShardedDataParallel as FSDP

BOTH, ORIG, FLAT = (False, True), (True,), (False,)


def average(model):
    """What a sharded model has done by the end of backward."""
    if FSDP.fsdp_modules(model):
        return
    params = list(model.parameters())
    grads = [torch.zeros_like(p) if p.grad is None else p.grad.detach().to_dense() for p in params]
    used = torch.tensor([param.grad is not None for param in params], device=grads[0].device)
    total = torch.cat([each.flatten().to(torch.complex128) for each in (used, *grads)])
    dist.all_reduce(total)
    users, *means = (total / dist.get_world_size()).split([len(used), *(grad.numel() for grad in grads)])
    for param, count, mean in zip(params, users.tolist(), means, strict=True):
        mean = mean if param.is_complex() else mean.real
        param.grad = torch.empty_like(param).copy_(mean.view(param.shape)) if count else None


def backward(model, step):
    loss(model, step=step).backward()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05)


def train(model, work=backward, steps=3, optimizer=None):
    """Returns what `work(model, step)` returned in each step."""
    optimizer, results = optimizer or sgd(model), []
    for step in range(steps):
        optimizer.zero_grad()
        results.append(work(model, step))
        average(model)
        optimizer.step()
    return results


def no_sync(model):
    return model.no_sync() if isinstance(model, FSDP) else contextlib.nullcontext()


@contextlib.contextmanager
def named(**settings):
    """Say under which settings a failure happened."""
    try:
        yield
    except (Exception, pytest.fail.Exception) as error:
        raise AssertionError(f"with {settings}: {type(error).__name__}: {error}") from error


def for_each_setting(check, make=Net, modes=BOTH, transports=TRANSPORTS, **options):
    """Call `check(plain, model)` on a new pair for each transport, with the `modes` of `use_orig_params`.

    Transports know nothing of those, so only the first gets all of them, and the others take turns. The
    last gets the first mode, so that `collective` runs with flat parameters, which is a GPU user's default.
    """
    first, *others = transports
    turns = zip(reversed(others), itertools.cycle(modes))
    for transport, orig in *itertools.product([first], modes), *turns:
        with named(transport=transport, use_orig_params=orig):
            check(*pair(make, transport=transport, use_orig_params=orig, **options))


def for_each_misuse(check, *args, **options):
    """As `for_each_setting`, on a fresh pair and on one that has taken three steps."""

    def later(plain, model):
        train(plain), train(model)
        plain.zero_grad(), model.zero_grad()
        with named(steps=3):
            check(plain, model)

    for_each_setting(check, *args, **options)
    for_each_setting(later, *args, **options)


def assert_same_script(script, plain, model):
    """What `script(model)` returns, and the weights that it leaves, are the plain model's."""
    torch.manual_seed(dist.get_rank())
    want = script(plain)
    torch.manual_seed(dist.get_rank())
    torch.testing.assert_close(script(model), want, rtol=1e-4, atol=1e-5)
    assert_same_params(model, plain, rtol=1e-4, atol=1e-5)


def same_script(script, make=Net, **options):
    for_each_setting(lambda plain, model: assert_same_script(script, plain, model), make, **options)


def same_training(work=backward, make=Net, **options):
    same_script(lambda model: train(model, work), make, **options)


def trains_on(plain, model):
    assert_same_script(lambda each: train(each, steps=2), plain, model)


@contextlib.contextmanager
def refused(model, error, match):
    """The body raises, and leaves this rank's shards as they were."""
    before = [local(param).detach().clone() for param in model.parameters()]
    with pytest.raises(error, match=match) as caught:
        yield caught
    torch.testing.assert_close([local(p).detach() for p in model.parameters()], before, rtol=0, atol=0)


def assert_refused(misuse, error, match, modes=BOTH, transports=("shm", "collective")):
    """On a fresh model, and again after three steps."""

    def check(plain, model):
        for steps in 3, 1:
            with refused(model, error, match):
                misuse(model)
            assert_same_script(lambda each, steps=steps: train(each, steps=steps), plain, model)
            plain.zero_grad(), model.zero_grad()

    for_each_setting(check, Net, modes, transports)


def collect(found):
    """A decorator that adds functions to a list of a test's parameters."""

    def register(function):
        found.append(pytest.param(function, id=function.__name__))
        return function

    return register
