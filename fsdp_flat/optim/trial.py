"""Finds out, on small tensors, whether an optimizer updates one parameter by what it sees in others.

Such an optimizer would take its total, such as a norm to clip by, over one rank's parameters only.
"""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .owners import Seat

_LONGEST_SIDE = 32
_STEPS = 3
#: A quiet parameter stays under any limit that an optimizer may clip to, and a loud one exceeds it.
_QUIET, _LOUD = 1e-3, 1e3

Build = Callable[[list[dict[str, Any]]], torch.optim.Optimizer]
#: A parameter group's options, and one of its parameters.
Sample = tuple[dict[str, Any], Seat]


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
    if len(first) != len(disturbed) or not all(map(torch.equal, first, disturbed)):
        raise ValueError(
            f"{name} updates a parameter by the values or gradients of others, or of other ranks, but each "
            "rank would give it only some. If it clips by a global norm, turn that off and call "
            "model.clip_grad_norm_. If it has a version for a single process, pass that."
        )


def _run(build: Build, samples: list[Sample], watched: int, other_size: float) -> list[torch.Tensor]:
    """After some steps: the values and state of each pair's watched parameter, and the groups' numbers."""
    generator, device = torch.Generator().manual_seed(0), samples[0][1].param.device

    def draw(seat: Seat, place: int) -> torch.Tensor:
        shape = [min(side, _LONGEST_SIDE) for side in seat.shape]
        values = torch.randn(shape, generator=generator, device="cpu")
        return (values * (_QUIET if place == watched else other_size)).to(seat.param.device, seat.param.dtype)

    pairs = [[nn.Parameter(draw(seat, place)) for place in (0, 1)] for _, seat in samples]
    members = [
        (seat, place, pair[place]) for (_, seat), pair in zip(samples, pairs, strict=True) for place in (0, 1)
    ]
    for seat, _, param in members:
        vars(param).update(vars(seat.param))  # tags that an optimizer may read
    groups = [
        copy.deepcopy(options) | {"params": list(pair)}
        for (options, _), pair in zip(samples, pairs, strict=True)
    ]
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        optimizer = build(groups)
        for _ in range(_STEPS):
            for seat, place, param in members:
                param.grad = draw(seat, place)
            with torch.no_grad():
                optimizer.step()
    found = [each for pair in pairs for each in (pair[watched], *optimizer.state[pair[watched]].values())]
    # A total that is kept here may take many steps to reach the parameters.
    found += [value for group in optimizer.param_groups for value in group.values()]
    return [
        torch.as_tensor(each).detach().nan_to_num()
        for each in found
        if isinstance(each, torch.Tensor | float)
    ]
