"""Gives a unit's tensors their first values: on the right device, and the same on every rank."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .bindings import Slot
from .flat_param import handle_of
from .topology import Topology
from .unit import UnitModule

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _tensors(module: nn.Module) -> list[torch.Tensor]:
    return [t for t in (*module._parameters.values(), *module._buffers.values()) if t is not None]


def has_meta(module: nn.Module, ignored: set[nn.Parameter]) -> bool:
    return any(tensor.is_meta and tensor not in ignored for tensor in _tensors(module))


def materialize(
    modules: list[nn.Module],
    ignored: set[nn.Parameter],
    device: torch.device,
    param_init_fn: Callable[[nn.Module], Any] | None,
) -> None:
    """Initialise the meta tensors of one unit's modules, parents first.

    Each `Parameter` keeps its identity, and so its ties. The first module to give it values wins.
    """
    if not any(has_meta(module, ignored) for module in modules):
        return
    empty = {
        Slot(module, name): param
        for module in modules
        for name, param in module._parameters.items()
        if param is not None and param not in ignored and (param.is_meta or handle_of(param))
    }
    # `to_empty` would untie a parameter, or wipe one that has values, so it only sees stand-ins.
    for (module, name), param in empty.items():
        handle = handle_of(param)
        shape = handle.layout.shapes[handle.index_of(param)] if handle else param.shape
        module._parameters[name] = nn.Parameter(
            torch.empty(shape, dtype=param.dtype, device="meta"), param.requires_grad
        )
    try:
        with torch.no_grad(), _inner_units_shielded(modules):
            for module in modules:
                if param_init_fn is not None:
                    param_init_fn(module)
                elif has_meta(module, ignored):
                    _reset(module, ignored, device)
        made = {slot: slot.module._parameters[slot.name] for slot in empty}
    finally:
        for (module, name), param in empty.items():
            module._parameters[name] = param
    for slot, param in empty.items():
        if param.is_meta and (new := made[slot]) is not None:
            values = nn.Parameter(new.detach(), param.requires_grad)
            vars(values).update(vars(param))
            torch.utils.swap_tensors(param, values)
    for module in modules:
        if has_meta(module, ignored):
            raise RuntimeError(
                f"param_init_fn left a tensor of a {type(module).__name__} on the meta device. It must give "
                "each module memory, as `module.to_empty(device=..., recurse=False)` does, and then values."
            )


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
        store[name] = (
            nn.Parameter(tensor.to("meta"), False) if store is module._parameters else tensor.to("meta")
        )
    module.to_empty(device=device, recurse=False)
    reset = reset_method(module)
    assert reset is not None
    reset()
    for store, name, tensor in kept:
        store[name] = tensor


@contextlib.contextmanager
def _inner_units_shielded(modules: list[nn.Module]) -> Iterator[None]:
    """Keep a `to_empty` that recurses from wiping the units that are already made."""
    inner = {child for module in modules for child in module.children() if isinstance(child, UnitModule)}
    for wrapper in inner:
        vars(wrapper)["_apply"] = lambda *_, **__: None
    try:
        yield
    finally:
        for wrapper in inner:
            del vars(wrapper)["_apply"]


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
        if len(group.channel.agree(action, value=None if force else _checksum(params)).values) > 1 or force:
            for tensor in *params, *buffers:
                group.broadcast(
                    f"shared initial values of shape {tuple(tensor.shape)}", tensor, topology.device
                )


def _checksum(params: list[nn.Parameter]) -> int:
    """Sums of bit patterns, which cost far less than sending the values."""
    sums = []
    for param in params:
        data = param.detach().contiguous().view(-1).view(torch.uint8)
        size = next(
            size for size in (8, 4, 2, 1) if not len(data) % size and not data.storage_offset() % size
        )
        sums.append(data.view(_INTEGER_OF_SIZE[size]).sum() if len(data) else 0)
    return hash(tuple(map(int, sums)))
