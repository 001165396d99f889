"""`summon_full_params`: whole, full-precision copies of the parameters, shown in the modules."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from .._base import _torch
from .._params.stand_in import make_plain
from .._runtime.operations import operation
from .._runtime.unit import Unit, handles_of
from .._storage.flat_param import FlatParamHandle, State
from .._storage.unreduced import attach_grad

_CPU = torch.device("cpu")
#: The parameters that summons have shown in place of flat ones. No model holds them any more.
DISMISSED = WeakIdKeyDictionary()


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
    with handle.assemble(pieces, dtype, action) as views, _torch.inference_mode(False):
        return [None if device is None else view.to(device, copy=True) for view in views]


def check_at_rest(handles: Sequence[FlatParamHandle], call: str) -> None:
    operation(call)(lambda: None)()  # for a caller that is not an operation itself
    for handle in handles:
        if handle.holders:
            # FSDP1's exception type.
            raise AssertionError(f"{call} cannot run during the forward or backward of {handle.label}.")


def check_sharded(handle: FlatParamHandle, call: str, error: type[Exception] = RuntimeError) -> None:
    if handle.summoned:
        raise error(
            f"{call} cannot run inside summon_full_params, or between unshard() and reshard(). Call it "
            "before or after."
        )


def resting_handles(units: list[Unit], call: str) -> list[FlatParamHandle]:
    """The handles that are not summoned. Their units' buffers get their own precision back."""
    handles = [handle for handle in handles_of(units) if not handle.summoned]
    check_at_rest(handles, call)
    for unit in units:
        unit.buffers.restore()
    return handles


@contextlib.contextmanager
def summon(
    units: list[Unit],
    writeback: bool = True,
    rank0_only: bool = False,
    offload_to_cpu: bool = False,
    with_grads: bool = False,
    align_replicas: bool = False,
    call: str = "summon_full_params",
) -> Iterator[None]:
    """Summon the units' handles. One that is summoned already stays as the enclosing summon made it.

    With `align_replicas`, all replicas of a shard end up with the first one's edits.
    """
    if writeback and rank0_only:
        raise NotImplementedError(
            "summon_full_params cannot write back what only rank 0 sees. With rank0_only=True, pass "
            "writeback=False."
        )
    if with_grads and any(
        handle.summoned and handle.state is not State.SUMMONED_WITH_GRADS for handle in handles_of(units)
    ):
        raise RuntimeError(
            "summon_full_params(with_grads=True) is inside a summon without gradients. Pass with_grads=True "
            "to the outer one too."
        )
    handles: list[FlatParamHandle] = []
    summoned: list[_Summoned] = []

    @operation(call)
    def begin(stack: contextlib.ExitStack) -> None:
        handles.extend(resting_handles(units, call))
        for handle in handles:
            shown = not rank0_only or handle.topology.group.rank == 0
            device = (_CPU if offload_to_cpu else handle.topology.device) if shown else None
            action = f"summoned {handle.label}{' with gradients' * with_grads} ({call})"
            pieces = handle.pieces()
            wholes = whole_tensors(handle, pieces, pieces[0].dtype, action, device)
            with _torch.without_torch_function():
                grads = _whole_grads(handle, action, device) if with_grads else None
            if shown:
                summoned.append(_Summoned(handle, pieces, grads is not None))
                summoned[-1].show(wholes, grads)
                stack.callback(summoned[-1].dismiss, writeback)
            else:
                stack.callback(setattr, handle, "state", handle.state)
                handle.state = State.SUMMONED_ELSEWHERE

    try:
        with contextlib.ExitStack() as stack:
            begin(stack)
            yield
    except BaseException:  # Ctrl-C can come while a handle is shown or dismissed
        for each in summoned:
            each.rest()
        raise
    for handle in handles if align_replicas else ():
        if replicas := handle.topology.replicas:
            for piece in handle.pieces():
                replicas.group.broadcast(f"shared its edits of {handle.label}", piece.data, replicas.device)


class _Summoned:
    """Shows one handle's whole parameters, and with `grads` their gradients, until it is dismissed."""

    def __init__(self, handle: FlatParamHandle, pieces: list[torch.Tensor], with_grads: bool) -> None:
        bindings = handle.bindings()
        assert bindings is not None
        self._handle, self._bindings, self._pieces = handle, bindings, pieces
        self._with_grads, self._resting, self._before = with_grads, False, handle.state
        with _torch.without_torch_function():
            self._sharded_grads = [param.grad for param in handle.params]

    def show(self, wholes: list[Any], grads: list[torch.Tensor | None] | None) -> None:
        handle = self._handle
        if handle.use_orig_params:
            self._params = list(handle.params)  # the same objects, which optimizers and users hold
            for param, whole in zip(self._params, wholes, strict=True):
                make_plain(param)
                param.data = whole
        else:
            self._params = [nn.Parameter(*each) for each in zip(wholes, handle.trainable(), strict=True)]
        if grads is not None:
            for param, grad in zip(self._params, grads, strict=True):
                attach_grad(param, grad)
        self._versions = [param._version for param in self._params]
        self._had_grad = [param.grad is not None for param in self._params]
        self._bindings.show(self._params)
        handle.state = State.SUMMONED if grads is None else State.SUMMONED_WITH_GRADS

    def rest(self) -> None:
        if self._resting:
            return
        handle = self._handle
        handle.state = self._before
        self._bindings.rest()
        if handle.use_orig_params:
            for param, piece, sharded in zip(handle.params, self._pieces, self._sharded_grads, strict=True):
                make_plain(param)
                param.data = piece
                if self._with_grads or param.grad is not None:  # or else it was cleared, and stays so
                    attach_grad(param, sharded)
            handle.make_stand_ins()
        self._resting = True

    def dismiss(self, writeback: bool) -> None:
        """Put the handle at rest, and only then do what can fail."""
        values = [None if each is None else each.detach() for each in self._bindings.current()]
        grads = [param.grad for param in self._params]
        self.rest()
        with _torch.without_torch_function():
            self._keep_edits(values, grads, writeback)

    def _keep_edits(self, values: list[Any], grads: list[torch.Tensor | None], writeback: bool) -> None:
        handle = self._handle
        if not handle.use_orig_params:
            DISMISSED.update((param, None) for param in self._params)
        if writeback:
            self._write_back(values)
            if self._with_grads:
                self._write_back_grads(grads)
        elif handle.use_orig_params:  # edits are gone, so a backward that is to come must not see them
            for param, version in zip(self._params, self._versions, strict=True):
                _torch.set_version(param, version)
        if not handle.use_orig_params:
            self._carry_frozen()
        if not self._with_grads and any(
            grad is not None and not had for grad, had in zip(grads, self._had_grad, strict=True)
        ):
            raise RuntimeError(
                f"A parameter of {handle.label} got a gradient inside summon_full_params, which would be "
                "lost. Run backward outside it, or pass with_grads=True to edit gradients."
            )

    def _write_back(self, values: list[Any]) -> None:
        handle, dtype = self._handle, self._pieces[0].dtype
        for name, shape, value in zip(handle.names, handle.layout.shapes, values, strict=True):
            if value is None or value.shape != shape or value.dtype != dtype:
                now = "was removed" if value is None else f"became {tuple(value.shape)} of {value.dtype}"
                raise RuntimeError(
                    f"`{name}` {now} inside summon_full_params, but must stay {shape} of {dtype}. Nothing "
                    "of its unit was written back. Resize parameters before wrapping, and cast them outside."
                )
        for piece in handle.cut.own.filled:
            # Through `.data`: an unedited parameter must not look changed to a backward that is to come.
            self._pieces[piece.param].data.copy_(piece.of(values[piece.param]))
        if not handle.use_orig_params and self._versions != [param._version for param in self._params]:
            torch.autograd.graph.increment_version(handle.params[0])

    def _write_back_grads(self, wholes: list[torch.Tensor | None]) -> None:
        handle = self._handle
        unreduced = _has_unreduced(handle)
        span = handle.cut.whole if unreduced else handle.cut.own
        parts = [
            None if grad is None else piece.of(grad) for piece, grad in zip(span.pieces, wholes, strict=True)
        ]
        for index, param in enumerate(handle.params):
            mine = [parts[index]] if handle.use_orig_params else parts
            given = [part for part in mine if part is not None]
            if not given or not (unreduced or param.numel() or span.pieces[index].whole):
                param.grad = None
            elif param.grad is None and (not self._had_grad[index] or any(part.any() for part in given)):
                # A rank that had none keeps none, unless the gradient is new or its part was edited.
                if unreduced:
                    raise RuntimeError(
                        f"`{handle.names[index]}` cannot be given a gradient while no_sync holds back the "
                        "others. Set it after a backward outside no_sync."
                    )
                attach_grad(param, torch.zeros_like(param, dtype=given[0].dtype))
        for target, part in zip(_grads_by_original(handle, unreduced), parts, strict=True):
            if target is not None:
                target.zero_() if part is None else target.copy_(part)

    def _carry_frozen(self) -> None:
        flags = {param.requires_grad for param in self._params}
        if len(flags) > 1:
            raise RuntimeError(
                f"Only some parameters of {self._handle.label} were frozen or unfrozen, but they share one "
                "flat parameter. Freeze them before wrapping, or wrap with use_orig_params=True."
            )
        self._handle.set_trainable(None, flags.pop())


def _whole_grads(
    handle: FlatParamHandle, action: str, device: torch.device | None
) -> list[torch.Tensor | None]:
    """One whole gradient or None for each original. Nothing is allocated unless some rank has one."""
    grads = {index: param.grad for index, param in enumerate(handle.params) if param.grad is not None}
    # A rank without gradients learns from the others which there are, and of what dtype.
    dtype_names = tuple(sorted({str(grad.dtype).removeprefix("torch.") for grad in grads.values()}))
    said = handle.transport.channel.agree(
        action, bits=sum(1 << index for index in grads), value=(_has_unreduced(handle), dtype_names)
    )
    if not said.bits:
        return [None] * len(handle.originals)
    if any(unreduced for unreduced, _ in said.values):
        # Under `no_sync` they are whole already, and this rank's own.
        own = _grads_by_original(handle, unreduced=True)
        return [None if grad is None or device is None else grad.to(device, copy=True) for grad in own]
    dtypes = [getattr(torch, name) for _, names in said.values for name in names]
    dtype = functools.reduce(torch.promote_types, dtypes)
    wholes = whole_tensors(handle, _grads_by_original(handle, unreduced=False), dtype, action, device)
    if not handle.use_orig_params:
        return wholes
    return [whole if said.bits >> index & 1 else None for index, whole in enumerate(wholes)]


def _has_unreduced(handle: FlatParamHandle) -> bool:
    return any(handle.gradient.is_unreduced(param) for param in handle.params)


def _grads_by_original(handle: FlatParamHandle, unreduced: bool) -> Sequence[torch.Tensor | None]:
    """The gradients of `handle.params`, as one for each original."""
    grads = [param.grad for param in handle.params]
    if handle.use_orig_params:
        return grads
    span = handle.cut.whole if unreduced else handle.cut.own
    return [None] * len(span.pieces) if grads[0] is None else span.views(grads[0])
