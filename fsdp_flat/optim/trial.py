"""Finds out, on small tensors of its own, whether an optimizer's step can be split by parameter.

`WholeOptimizer` gives each rank some of the parameters, and `step_in_backward` steps a few at a time. Either
goes wrong if one parameter's update depends on the others, as through a total to clip by.
"""

import collections
import contextlib
import copy
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .._base import _torch
from .._storage.flat_param import params_of
from .steps import groups_of, step_only

_LONGEST_SIDE = 32
_STEPS = 3
#: A quiet parameter stays under any limit that an optimizer may clip to, and a loud one exceeds it.
_QUIET, _LOUD = 1e-3, 1e3

Build = Callable[[list[dict[str, Any]]], Optimizer]
#: A parameter group's options, and one of its parameters.
Sample = tuple[dict[str, Any], torch.Tensor]


def with_tags(values: torch.Tensor, like: torch.Tensor) -> nn.Parameter:
    """A new parameter with the attributes of `like`, which an optimizer may read."""
    param = nn.Parameter(values, like.requires_grad)
    vars(param).update({key: value for key, value in vars(like).items() if key != "_origin"})
    return param


def samples_of(groups: list[dict[str, Any]]) -> list[Sample]:
    samples = []
    for group in groups:
        options = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        samples += [(options, p) for p in group["params"] if p.is_floating_point() and all(p.shape)][:1]
    return samples


def check_independent(build: Build, samples: list[Sample], name: str) -> None:
    """Step pairs of parameters, then again with one of each made loud. The other must not notice.

    Ranks differ in which one that is, which also shows an optimizer that talks to other ranks itself.
    """
    watched = 1 - torch.distributed.get_rank() % 2
    try:
        first, again, disturbed = (_run(build, samples, watched, size) for size in (_QUIET, _QUIET, _LOUD))
        torch.testing.assert_close(again, first, rtol=0, atol=0)
    except Exception as error:
        warnings.warn(
            f"{name} failed a trial on small tensors, or did not repeat its results ({error}). Make sure "
            "that it takes no total over several parameters: each rank would see only its own.",
            stacklevel=2,
        )
        return
    if not _equal(first, disturbed):
        raise ValueError(
            f"{name} updates a parameter by the values or gradients of others, or of other ranks, but each "
            "rank would give it only some. If it clips by a global norm, turn that off and call "
            "model.clip_grad_norm_. If it has a version for a single process, pass that."
        )


def steps_one_by_one(optimizer: Optimizer) -> bool:
    """False if a copy of it is shown to give other results when it steps each parameter by itself."""

    def build(groups: list[dict[str, Any]]) -> Optimizer:
        for group in groups:
            group["lr"] = 1e-2  # in a warm-up nothing would move
        own = {"param_groups": groups, "state": collections.defaultdict(dict)}
        own |= {key: collections.OrderedDict() for key in vars(optimizer) if key.startswith("_optimizer_")}
        twin = object.__new__(type(optimizer))
        rest = {key: value for key, value in vars(optimizer).items() if key not in own}
        vars(twin).update(copy.deepcopy(rest, {id(optimizer): twin}) | own)
        return twin

    def together(twin: Optimizer) -> None:
        step_only(twin, params_of(twin), groups_of(twin))

    def one_by_one(twin: Optimizer) -> None:
        for param in params_of(twin):
            step_only(twin, [param], groups_of(twin))
            param.grad = None
        together(twin)

    samples, launched = samples_of(optimizer.param_groups), _torch.collectives_launched()
    try:
        usual, again, split = (
            _run(build, samples, 1, _LOUD, step, numbers=False) for step in (together, together, one_by_one)
        )
    except Exception:  # such as for an attribute that cannot be copied
        return True
    return _torch.collectives_launched() == launched and (_equal(usual, split) or not _equal(usual, again))


def _equal(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))


def _run(
    build: Build,
    samples: list[Sample],
    watched: int,
    other_size: float,
    step: Callable[[Optimizer], object] = lambda optimizer: optimizer.step(),
    numbers: bool = True,
) -> list[torch.Tensor]:
    """After some steps: the values and state of each pair's watched parameter, and the groups' `numbers`."""
    generator, device = torch.Generator().manual_seed(0), samples[0][1].device

    def draw(like: torch.Tensor, place: int) -> torch.Tensor:
        shape = [min(side, _LONGEST_SIDE) for side in like.shape]
        values = torch.randn(shape, generator=generator, device="cpu")
        return (values * (_QUIET if place == watched else other_size)).to(like.device, like.dtype)

    pairs = [[with_tags(draw(like, at), like).requires_grad_() for at in (0, 1)] for _, like in samples]
    groups = [
        copy.deepcopy(options) | {"params": list(pair)}
        for (options, _), pair in zip(samples, pairs, strict=True)
    ]
    with _random_numbers_kept(device):
        optimizer = build(groups)
        for _ in range(_STEPS):
            for pair in pairs:
                for place, param in enumerate(pair):
                    param.grad = draw(param, place)
            with torch.no_grad():
                step(optimizer)
    found = [each for pair in pairs for each in (pair[watched], *optimizer.state[pair[watched]].values())]
    if numbers:  # a total that is kept here may take many steps to reach the parameters
        found += [value for group in optimizer.param_groups for value in group.values()]
    return [
        torch.as_tensor(each).detach().nan_to_num()
        for each in found
        if isinstance(each, torch.Tensor | float)
    ]


@contextlib.contextmanager
def _random_numbers_kept(device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy_random := sys.modules.get("numpy.random"):
            stack.callback(numpy_random.set_state, numpy_random.get_state(legacy=False))
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
