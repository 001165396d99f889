"""The oracle: an unsharded model that sees every rank's data, and the comparison with it."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

import fsdp_flat
from fsdp_flat.testing.launch import run

T = TypeVar("T")
Loss = Callable[[nn.Module, int, int], torch.Tensor]
MakeOptimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]


def plain_backward(model: nn.Module, work: Callable[[int], T], *, world_size: int | None = None) -> list[T]:
    """Add to the plain `model`'s gradients the average of those that ``work(rank)`` gives for each rank.

    `work` runs forward and backward on one rank's data. A parameter that no call used keeps the gradient
    that it had, which may be None. Every call starts from the same buffers, and the model is left with
    those of the calling rank's call (rank 0's outside a process group). Needs no other rank.

    Args:
        world_size: How many ranks to stand for. By default, those of the default process group.

    Returns:
        What `work` returned for each rank.
    """
    if world_size is None:
        if not dist.is_initialized():
            raise ValueError("world_size is needed outside a process group")
        world_size = dist.get_world_size()
    if world_size < 1:
        raise ValueError(f"world_size must be positive, got {world_size!r}")
    own_rank = dist.get_rank() % world_size if dist.is_initialized() else 0
    earlier = {param: param.grad for param in model.parameters()}
    totals: dict[nn.Parameter, torch.Tensor] = {}
    start = end = _Buffers(model)
    results = []
    try:
        for rank in range(world_size):
            start.restore()
            for param in earlier:
                param.grad = None
            results.append(work(rank))
            for param in earlier:
                if param.grad is not None:
                    totals[param] = totals[param] + param.grad if param in totals else param.grad
            if rank == own_rank:
                end = _Buffers(model)
    finally:
        end.restore()
        for param, grad in earlier.items():
            param.grad = grad
    for param, total in totals.items():
        average = total / world_size
        param.grad = average if param.grad is None else param.grad + average
    return results


def _sgd(params: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.SGD(params, lr=0.1)


def assert_matches_plain(
    make_model: Callable[[], nn.Module],
    loss: Loss,
    *,
    steps: int = 3,
    optimizer: MakeOptimizer = _sgd,
    world_size: int = 2,
    rtol: float | None = None,
    atol: float | None = None,
    wrap: Callable[[nn.Module], nn.Module] | None = None,
    **fsdp_options: Any,
) -> None:
    """Train a sharded and a plain model, and check that each step's loss and the final state dicts agree.

    Inside a process group all ranks must call this, and `world_size` is ignored. Outside one it starts
    `world_size` ranks. It seeds torch before each call of `make_model` and `loss`, so both models get the
    same weights, random data and dropout masks, and these last two differ by rank and step.

    Args:
        make_model: Builds the plain module. It is called twice.
        loss: ``loss(model, rank, step)`` runs the forward on that rank's data and returns a scalar. It must
            go by its `rank` argument, as one process calls it for every rank.
        optimizer: Builds an optimizer from parameters. The default is SGD with a learning rate of 0.1.
        rtol, atol: As for `torch.testing.assert_close`: give both or neither.
        wrap: Shards a module, in place of ``FullyShardedDataParallel(module, **fsdp_options)``.
    """
    __tracebackhide__ = True
    if steps < 1:
        raise ValueError(f"steps must be positive, got {steps!r}")
    if (rtol is None) != (atol is None):
        raise ValueError("give both rtol and atol, or neither")
    if wrap is not None and fsdp_options:
        raise ValueError(f"wrap replaces the wrapper that would take {', '.join(fsdp_options)}")
    shard = wrap or (lambda module: fsdp_flat.FullyShardedDataParallel(module, **fsdp_options))

    def compare() -> None:
        torch.manual_seed(0)
        want = _train_plain(make_model(), loss, optimizer, steps)
        torch.manual_seed(0)
        got = _train_sharded(shard(make_model()), loss, optimizer, steps)
        # Nothing is checked until the last exchange is over, so a mismatch on one rank strands no other.
        _assert_same(got, want, rtol, atol)

    if dist.is_initialized():
        compare()
    else:
        run(compare, world_size)


class _Buffers:
    """A module's buffers at one moment. A forward may write to a buffer or replace it."""

    def __init__(self, model: nn.Module) -> None:
        self._saved = [
            (module, name, buffer, buffer.detach().clone())
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        ]

    def restore(self) -> None:
        for module, name, buffer, value in self._saved:
            buffer.data = value.clone()
            setattr(module, name, buffer)


_Trained = tuple[list[torch.Tensor], dict[str, Any]]


def _backward(model: nn.Module, loss: Loss, rank: int, step: int) -> torch.Tensor:
    torch.manual_seed(1 + step * dist.get_world_size() + rank)
    value = loss(model, rank, step)
    value.backward()
    return value.detach().clone()


def _train_plain(model: nn.Module, loss: Loss, make_optimizer: MakeOptimizer, steps: int) -> _Trained:
    optimizer = make_optimizer(model.parameters())
    # A forward may read buffers that earlier data has changed, so each rank's are carried between steps.
    buffers = [_Buffers(model)] * dist.get_world_size()

    def work(step: int, rank: int) -> torch.Tensor:
        buffers[rank].restore()
        value = _backward(model, loss, rank, step)
        buffers[rank] = _Buffers(model)
        return value

    losses = []
    for step in range(steps):
        losses.append(plain_backward(model, functools.partial(work, step))[dist.get_rank()])
        optimizer.step()
        optimizer.zero_grad()
    return losses, model.state_dict()


def _train_sharded(model: nn.Module, loss: Loss, make_optimizer: MakeOptimizer, steps: int) -> _Trained:
    optimizer = make_optimizer(model.parameters())
    losses = []
    for step in range(steps):
        losses.append(_backward(model, loss, dist.get_rank(), step))
        optimizer.step()
        optimizer.zero_grad()
    return losses, model.state_dict()


def _assert_same(got: _Trained, want: _Trained, rtol: float | None, atol: float | None) -> None:
    def check(what: str, actual: Any, expected: Any, check_dtype: bool) -> None:
        lead = f"on rank {dist.get_rank()}, {what} differs from the plain model's"
        if not isinstance(expected, torch.Tensor):
            try:
                same = bool(actual == expected)
            except RuntimeError:  # extra state that holds tensors has no truth value
                pass
            else:
                if not same:
                    raise AssertionError(f"{lead}: {actual!r} is not {expected!r}")
                return
        torch.testing.assert_close(
            actual,
            expected,
            rtol=rtol,
            atol=atol,
            check_device=False,
            check_dtype=check_dtype,
            msg=lambda detail: f"{lead}: {detail}",
        )

    (got_losses, got_state), (want_losses, want_state) = got, want
    for step, (actual, expected) in enumerate(zip(got_losses, want_losses, strict=True)):
        # Mixed precision gives a loss of another dtype.
        check(f"the loss of step {step}", actual, expected, check_dtype=False)
    if got_state.keys() != want_state.keys():
        raise AssertionError(
            f"on rank {dist.get_rank()}, the state dict lacks {sorted(want_state.keys() - got_state.keys())} "
            f"and has the extra keys {sorted(got_state.keys() - want_state.keys())}"
        )
    for key, expected in want_state.items():
        check(f"the final `{key}`", got_state[key], expected, check_dtype=True)
