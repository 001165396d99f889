"""Gives a unit's tensors their first values: on the right device, and the same on every rank."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .._base.checksum import checksum
from .._base.pages import trim_heap
from .._comm.topology import Topology
from .._params.bindings import Slot
from .._runtime.unit import UnitModule
from .._storage.flat_param import FlatParamHandle, handle_of

_TRIM_BYTES = 2**22  # a smaller unit is not worth a walk over the heap


def has_meta(module: nn.Module, ignored: set[nn.Parameter]) -> bool:
    for tensor in *module._parameters.values(), *module._buffers.values():  # twice as fast as `any`
        if tensor is not None and tensor.is_meta and tensor not in ignored:
            return True
    return False


def materialize(
    modules: list[nn.Module],
    ignored: set[nn.Parameter],
    device: torch.device,
    param_init_fn: Callable[[nn.Module], Any] | None,
) -> None:
    """Initialise the meta tensors of one unit's modules, which are listed parents first.

    Each tensor keeps its identity, and so its ties. The first module to hold it gives it values.
    """
    if not any(has_meta(module, ignored) for module in modules):
        return
    before = {
        Slot(module, name): tensor
        for module in modules
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and tensor not in ignored and (tensor.is_meta or name in module._parameters)
    }
    # `to_empty` would untie a tensor, or wipe one that is sharded already, so it only sees stand-ins.
    for slot, tensor in before.items():
        if tensor.is_meta or handle_of(tensor):
            _store(slot)[slot.name] = _stand_in(tensor)
    try:
        with torch.no_grad(), _inner_units_shielded(modules):
            if param_init_fn is not None:
                for module in modules:
                    param_init_fn(module)
            else:
                for module in _children_first(modules):
                    if has_meta(module, ignored):
                        _reset(module, ignored, device)
        made = {slot: _store(slot).get(slot.name) for slot in before}
    finally:
        for slot, tensor in before.items():
            _store(slot)[slot.name] = tensor
    _take_values(before, made)
    for module in modules:
        if has_meta(module, ignored):
            raise RuntimeError(
                f"param_init_fn left a tensor of a {type(module).__name__} on the meta device. It must give "
                "each module memory, as `module.to_empty(device=..., recurse=False)` does, and then values."
            )


def _store(slot: Slot) -> dict[str, Any]:
    return slot.module._buffers if slot.name in slot.module._buffers else slot.module._parameters


def _like(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    handle = handle_of(tensor)
    shape = handle.layout.shapes[handle.index_of(tensor)] if handle else tensor.shape
    return _like(tensor, torch.empty(shape, dtype=tensor.dtype, device="meta"))


def _take_values(before: dict[Slot, torch.Tensor], made: dict[Slot, torch.Tensor | None]) -> None:
    """Move what initialisation has made into the model's own tensors."""
    replaced: dict[int, torch.Tensor] = {}
    had_values = {tensor for tensor in before.values() if not tensor.is_meta}
    for slot, tensor in before.items():
        new = made[slot]
        if new is not None and replaced.setdefault(id(new), tensor) is not tensor:
            raise RuntimeError(
                f"Initialisation tied `{slot.name}` of a {type(slot.module).__name__} to another tensor. Tie "
                "them before wrapping, on the meta device: that tie is kept."
            )
        if new is None or new is tensor or handle_of(tensor):
            continue
        if tensor.is_meta:
            values = _like(tensor, new.detach())
            vars(values).update(vars(tensor))
            torch.utils.swap_tensors(tensor, values)
        elif tensor in had_values:
            tensor.data = new.detach()


def _children_first(modules: list[nn.Module]) -> list[nn.Module]:
    """The order in which constructors finish, so that a parent has the last word, as in the plain model."""
    waiting, order = set(modules), []

    def visit(module: nn.Module) -> None:
        if module in waiting:
            waiting.remove(module)
            for child in module.children():
                visit(child)
            order.append(module)

    for module in modules:
        visit(module)
    return order


def reset_method(module: nn.Module) -> Callable[[], None] | None:
    # torch's attention modules keep theirs private.
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def _reset(module: nn.Module, ignored: set[nn.Parameter], device: torch.device) -> None:
    """Run `reset_parameters` on fresh memory, keeping the tensors that had values."""
    stores: tuple[dict[str, Any], ...] = (module._parameters, module._buffers)
    kept = [
        (s, name, t)
        for s in stores
        for name, t in s.items()
        if t is not None and (not t.is_meta or t in ignored)
    ]
    for store, name, tensor in kept:
        store[name] = _stand_in(tensor)
    module.to_empty(device=device, recurse=False)
    # Memory that `reset_parameters` forgets would pass for values, so mark it.
    for tensor in [t for store in stores for t in store.values() if t is not None and _can_mark(t)]:
        tensor[(0,) * tensor.dim()] = torch.nan
    reset = reset_method(module)
    assert reset is not None
    reset()
    fresh = {name: t for store in stores for name, t in store.items() if t is not None}
    for store, name, tensor in kept:
        store[name] = tensor
        fresh.pop(name, None)
    for name, tensor in fresh.items():
        if _can_mark(tensor) and tensor[(0,) * tensor.dim()].isnan():
            warnings.warn(
                f"reset_parameters() of {type(module).__name__} gave `{name}` no values, so it holds NaN "
                "until it is loaded. Set it there or in param_init_fn.",
                stacklevel=1,
            )


def _can_mark(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.numel() > 0


@contextlib.contextmanager
def _inner_units_shielded(modules: list[nn.Module]) -> Iterator[None]:
    """Keep a `to_empty` that recurses from wiping the units already made, and report other writes."""
    inner = [child for module in modules for child in module.children() if isinstance(child, UnitModule)]
    versions: dict[FlatParamHandle, list[int]] = {}

    def accept(wrapper: UnitModule) -> None:
        versions.update({handle: handle.changes.versions() for handle in wrapper._unit.family})

    def apply(wrapper: UnitModule, fn: Callable[[nn.Module], None]) -> UnitModule:
        type(wrapper).apply(wrapper, fn)  # sees whole parameters, so its edits are right
        accept(wrapper)
        return wrapper

    for wrapper in inner:
        accept(wrapper)
        vars(wrapper).update(_apply=lambda *_, **__: None, apply=functools.partial(apply, wrapper))
    try:
        yield
    finally:
        for wrapper in set(inner):
            del vars(wrapper)["_apply"], vars(wrapper)["apply"]
    if written := [
        handle.names[0] for handle, before in versions.items() if handle.changes.versions() != before
    ]:
        warnings.warn(
            f"The initialisation of an outer module wrote to the unit of `{written[0]}`, which is sharded "
            "already, so it saw the wrong shapes and replicas may differ. Initialise only "
            "module.parameters(recurse=False), or go through module.apply().",
            stacklevel=1,
        )


def return_memory(freed_bytes: int) -> None:
    """After a unit's whole tensors are gone: give their pages back to the system.

    glibc keeps freed blocks of up to 32 MiB, and the small objects that wrapping makes cut them up. So the
    next unit's tensors do not fit, and the process would grow with each unit.
    """
    if freed_bytes >= _TRIM_BYTES:
        trim_heap()


def move_buffers(modules: list[nn.Module], device: torch.device) -> list[torch.Tensor]:
    buffers = {id(b): b for module in modules for b in module._buffers.values() if b is not None}
    for buffer in buffers.values():
        if buffer.device != device:
            buffer.data = buffer.data.to(device)
    return list(buffers.values())


def synchronize(
    params: list[nn.Parameter], buffers: list[torch.Tensor], topology: Topology, force: bool
) -> None:
    """Give all ranks the first rank's values, if `force` is set or if their parameters differ."""
    for group in topology.groups:
        if group.size == 1:
            continue
        # `param_init_fn` may have changed shapes and dtypes since the models were compared.
        action = f"initialised a unit of {sum(param.nbytes for param in params)} bytes"
        if len(group.channel.agree(action, value=None if force else checksum(params)).values) > 1 or force:
            for tensor in *params, *buffers:
                group.broadcast(
                    f"shared initial values of shape {tuple(tensor.shape)}", tensor, topology.device
                )
