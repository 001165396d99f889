"""`summon_full_params`: whole, full-precision copies of the parameters, shown in the modules."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from .flat_param import FlatParamHandle
from .gradient import attach_grad
from .runtime import RUNTIME
from .unit import Unit, handles_of

_CPU = torch.device("cpu")


def whole_tensors(
    handle: FlatParamHandle,
    pieces: Sequence[torch.Tensor | None],
    dtype: torch.dtype,
    action: str,
    device: torch.device | None,
) -> list[torch.Tensor | None]:
    """Join tensors that are cut like the handle's parameters, each into memory of its own.

    All ranks of the shard group must call it. With no `device`, this rank helps and keeps nothing.
    """
    with handle.transport.assemble(pieces, handle.cut, dtype, action) as views, torch.inference_mode(False):
        return [None if device is None else view.to(device, copy=True) for view in views]


def check_at_rest(handles: Sequence[FlatParamHandle], call: str) -> None:
    RUNTIME.settle()
    for handle in handles:
        if handle.holders:
            # FSDP1's exception type.
            raise AssertionError(f"{call} cannot run during the forward or backward of {handle.label}.")


@contextlib.contextmanager
def summon(
    units: list[Unit],
    writeback: bool,
    rank0_only: bool,
    offload_to_cpu: bool,
    with_grads: bool,
    align_replicas: bool = False,
) -> Iterator[None]:
    """With `align_replicas`, all replicas of a shard end up with the first one's edits."""
    if writeback and rank0_only:
        raise NotImplementedError(
            "summon_full_params cannot write back what only rank 0 sees. With rank0_only=True, pass "
            "writeback=False."
        )
    handles = [handle for handle in handles_of(units) if not handle.summoned]
    check_at_rest(handles, "summon_full_params")
    for unit in units:
        unit.buffers.restore()
    with contextlib.ExitStack() as stack:
        for handle in handles:
            device = _CPU if offload_to_cpu else handle.topology.device
            shown = not rank0_only or handle.topology.group.rank == 0
            stack.enter_context(_summon(handle, device if shown else None, writeback, with_grads))
        yield
    for handle in handles if align_replicas else ():
        if replicas := handle.topology.replicas:
            for piece in handle.pieces():
                replicas.group.broadcast(f"shared its edits of {handle.label}", piece.data, replicas.device)


@contextlib.contextmanager
def _summon(
    handle: FlatParamHandle, device: torch.device | None, writeback: bool, with_grads: bool
) -> Iterator[None]:
    pieces, bindings = handle.pieces(), handle.bindings()
    assert bindings is not None
    action = f"summoned {handle.label}{' with gradients' * with_grads}"
    wholes = whole_tensors(handle, pieces, pieces[0].dtype, f"{action} (summon_full_params)", device)
    grads = _whole_grads(handle, action, device) if with_grads else None
    if device is None:
        yield
        return
    own_grads, trainable = [param.grad for param in handle.params], handle.trainable()
    if handle.use_orig_params:
        params = list(handle.params)  # the same objects, which optimizers and users hold
        for param, whole in zip(params, wholes, strict=True):
            param.data = whole  # type: ignore[assignment]
    else:
        params = [nn.Parameter(whole, flag) for whole, flag in zip(wholes, trainable, strict=True)]  # type: ignore[arg-type]
    for param, grad in zip(params, grads or (), strict=False):
        param.grad = None
        if grad is not None:
            attach_grad(param, grad)
    versions, had_grad = [param._version for param in params], [param.grad is not None for param in params]
    bindings.show(params)
    handle.summoned = True
    try:
        yield
    finally:
        values = [None if each is None else each.detach() for each in bindings.current()]
        edited_grads = [param.grad for param in params]
        handle.summoned = False
        bindings.rest()
        if handle.use_orig_params:
            for param, piece, old, now in zip(params, pieces, own_grads, edited_grads, strict=True):
                param.data = piece
                if with_grads or now is not None:
                    param.grad = None
                    if old is not None:
                        attach_grad(param, old)
        if writeback:
            _write_back(handle, pieces, values)
            if with_grads:
                _write_back_grads(handle, edited_grads, had_grad)
        if not handle.use_orig_params:
            if writeback and versions != [param._version for param in params]:
                torch.autograd.graph.increment_version(handle.params[0])
            _carry_frozen(handle, params)
    if not with_grads and any(
        now is not None and not had for now, had in zip(edited_grads, had_grad, strict=True)
    ):
        raise RuntimeError(
            f"A parameter of {handle.label} got a gradient inside summon_full_params, which would be lost. "
            "Run backward outside it, or pass with_grads=True to edit gradients."
        )


def _whole_grads(
    handle: FlatParamHandle, action: str, device: torch.device | None
) -> list[torch.Tensor | None]:
    """The whole gradients. Nothing is allocated unless some rank has one."""
    grads = [param.grad for param in handle.params]
    if any(handle.gradient.is_unreduced(param) for param in handle.params):
        # Under `no_sync` they are whole already, and this rank's own.
        present, dtype = 0, "unreduced"
    else:
        present = sum(1 << index for index, grad in enumerate(grads) if grad is not None)
        dtype = next((str(grad.dtype) for grad in grads if grad is not None), "")
    said = handle.transport.channel.agree(f"{action} (summon_full_params)", bits=present, value=dtype)
    if "unreduced" in said.values:
        return [
            None if g is None or device is None else g.to(device, copy=True)
            for g in _per_original(handle, grads, True)
        ]
    if not said.bits:
        return [None] * len(handle.originals)
    dtypes = [getattr(torch, name.removeprefix("torch.")) for name in said.values if name]
    common = functools.reduce(torch.promote_types, dtypes)
    wholes = whole_tensors(handle, _per_original(handle, grads, False), common, action, device)
    return [
        whole if said.bits >> index * handle.use_orig_params & 1 else None
        for index, whole in enumerate(wholes)
    ]


def _per_original(
    handle: FlatParamHandle, grads: list[torch.Tensor | None], whole: bool
) -> Sequence[torch.Tensor | None]:
    """The gradients of `handle.params`, as one for each original."""
    if handle.use_orig_params:
        return grads
    span = handle.cut.whole if whole else handle.cut.own
    return [None] * len(span.pieces) if grads[0] is None else span.views(grads[0])


def _write_back(
    handle: FlatParamHandle, pieces: list[torch.Tensor], values: list[torch.Tensor | None]
) -> None:
    for name, shape, value in zip(handle.names, handle.layout.shapes, values, strict=True):
        if value is None or value.shape != shape or value.dtype != pieces[0].dtype:
            now = "was removed" if value is None else f"became {tuple(value.shape)} of {value.dtype}"
            raise RuntimeError(
                f"`{name}` {now} inside summon_full_params, but must stay {shape} of {pieces[0].dtype}. "
                "Nothing of its unit was written back. Resize parameters before wrapping, and cast them "
                "outside."
            )
    for piece in handle.cut.own.filled:
        # Through `.data`: an unedited parameter must not look changed to a backward that is to come.
        pieces[piece.param].data.copy_(piece.of(values[piece.param]))  # type: ignore[arg-type]


def _write_back_grads(
    handle: FlatParamHandle, edited: list[torch.Tensor | None], had_grad: list[bool]
) -> None:
    unreduced = any(handle.gradient.is_unreduced(param) for param in handle.params)
    span = handle.cut.whole if unreduced else handle.cut.own
    parts = [
        None if grad is None else piece.of(grad) for piece, grad in zip(span.pieces, edited, strict=True)
    ]
    for index, param in enumerate(handle.params):
        mine = [index] if handle.use_orig_params else range(len(parts))
        given = [part for each in mine if (part := parts[each]) is not None]
        if not given:
            param.grad = None
        elif param.grad is None and (not had_grad[index] or any(part.any() for part in given)):
            # A rank that had none keeps none, unless the gradient is new or its part was edited.
            attach_grad(param, torch.zeros_like(param, dtype=given[0].dtype))
    for target, part in zip(
        _per_original(handle, [p.grad for p in handle.params], unreduced), parts, strict=True
    ):
        if target is not None:
            target.zero_() if part is None else target.copy_(part)


def _carry_frozen(handle: FlatParamHandle, params: list[nn.Parameter]) -> None:
    flags = {param.requires_grad for param in params}
    if len(flags) > 1:
        raise RuntimeError(
            f"Only some parameters of {handle.label} were frozen or unfrozen, but they share one flat "
            "parameter. Freeze them before wrapping, or wrap with use_orig_params=True."
        )
    handle.params[0].requires_grad_(flags.pop())
