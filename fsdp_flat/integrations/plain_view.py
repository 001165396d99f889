"""Shows a sharded model to another library's code as the plain model, with stand-ins for weights."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from .._base import _torch
from .._comm.outcomes import together
from .._features.summon import resting_handles
from .._runtime.unit import WRAPPED, units_in
from .._storage.flat_param import FlatParamHandle
from .._storage.tensor_parallel import blocks_of
from ..checkpoint import ranks
from ..checkpoint.model import showing
from ..checkpoint.values import Form, Kind, export

_WRAPPED_NAMES = (WRAPPED, "_checkpoint_wrapped_module", "_orig_mod")


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside any wrappers of ours, of activation checkpointing and of `torch.compile`."""
    for name in _WRAPPED_NAMES:
        if (inner := module._modules.get(name)) is not None:
            return unwrapped(inner)
    return module


@contextlib.contextmanager
def overriding(target: object, name: str, value: Any) -> Iterator[None]:
    """Hide a method of one object behind `value`."""
    before = {key: each for key, each in vars(target).items() if key == name}
    vars(target)[name] = value
    try:
        yield
    finally:
        del vars(target)[name]
        vars(target).update(before)


class PlainView(contextlib.ExitStack):
    """While entered, `module` holds no wrappers, and each sharded parameter has its whole shape.

    The stand-ins have no values until they are gathered. Entering needs no other rank. Units that
    are summoned show what they showed.
    """

    def __init__(self, model: nn.Module, call: str, device: str = "meta") -> None:
        super().__init__()
        self.module, self._call, units = unwrapped(model), call, units_in(model)
        if any(blocks_of(handle) for unit in units for handle in unit.handles):
            raise NotImplementedError(
                f"{call} cannot handle tensor-parallel parameters. Use state_dict and load_state_dict, or "
                "save_checkpoint and load_checkpoint."
            )
        self.groups = ranks.groups_of(units)
        #: This rank's piece of each parameter.
        self.pieces = {handle: handle.pieces() for handle in resting_handles(units, call)}
        self.shown: dict[FlatParamHandle, Any] = {
            handle: [
                nn.Parameter(torch.empty(shape, dtype=pieces[0].dtype, device=device), trainable)
                for shape, trainable in zip(handle.layout.shapes, handle.trainable(), strict=True)
            ]
            for handle, pieces in self.pieces.items()
        }

    def __enter__(self) -> "PlainView":
        self.enter_context(showing(self.shown))
        for parent in list(self.module.modules()):
            for name, child in parent._modules.items():
                if child is not None and (inner := unwrapped(child)) is not child:
                    parent._modules[name] = inner
                    self.callback(parent._modules.__setitem__, name, child)
        return self

    def sharded_names(self) -> dict[str, tuple[FlatParamHandle, int]]:
        """Where each stand-in is, under each of its names."""
        places = {id(t): (handle, i) for handle, shown in self.shown.items() for i, t in enumerate(shown)}
        named = self.module.named_parameters(remove_duplicate=False)
        return {name: places[id(param)] for name, param in named if id(param) in places}

    def gather(self, keep: bool, names: Collection[str] | None = None) -> None:
        """Give these parameters (None: all) their values, on the CPU of the ranks that `keep` them.

        All ranks must call it. Flat parameters that hold none of them do not travel.
        """
        wanted = {place for name, place in self.sharded_names().items() if names is None or name in names}
        for handle, shown in self.shown.items():
            indices = [index for index in range(len(shown)) if (handle, index) in wanted]
            if not indices:
                continue
            pieces, bindings = self.pieces[handle], handle.bindings()
            assert bindings is not None
            action = f"gathered {handle.label} for {self._call}"
            with _torch.inference_mode(False):
                wholes = export(handle, pieces, pieces[0].dtype, Form(Kind.WHOLE, True, keep), action)
            for index in indices:
                if (whole := wholes[index]) is not None:
                    shown[index] = nn.Parameter(whole, shown[index].requires_grad)
            bindings.show(shown)

    def together(self, step: str) -> contextlib.AbstractContextManager[None]:
        """A barrier at the end of a block. If that raises on any rank, all raise."""
        return together(self.groups, f"{step} for {self._call}")
