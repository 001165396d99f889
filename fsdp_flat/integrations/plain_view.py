"""Shows a sharded model to another library's code as the plain model, with stand-ins for weights."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from ..comm import Group
from ..errors import RankError
from ..flat_param import FlatParamHandle
from ..summon import check_at_rest, whole_tensors
from ..unit import WRAPPED, handles_of, units_in

T = TypeVar("T")
_WRAPPED_NAMES = (WRAPPED, "_checkpoint_wrapped_module", "_orig_mod")


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside any wrappers of ours, of activation checkpointing and of `torch.compile`."""
    inner = next(filter(lambda each: each is not None, map(module._modules.get, _WRAPPED_NAMES)), None)
    return module if inner is None else unwrapped(inner)


@contextlib.contextmanager
def overriding(target: object, name: str, value: Any) -> Iterator[None]:
    """Hide a method of one object behind `value`."""
    vars(target)[name] = value
    try:
        yield
    finally:
        del vars(target)[name]


class PlainView(contextlib.ExitStack):
    """While entered, `module` holds no wrappers, and each sharded parameter has its whole shape.

    The stand-ins have no values until they are gathered. Entering needs no other rank. Units that
    are summoned show what they showed.
    """

    def __init__(self, model: nn.Module, call: str, device: str = "meta") -> None:
        super().__init__()
        self.module, self._call, self._device = unwrapped(model), call, device
        self._units = units_in(model)
        self._groups: list[Group] = list(
            dict.fromkeys(group for unit in self._units for group in unit.topology.groups)
        )
        self.handles = [handle for handle in handles_of(self._units) if not handle.summoned]
        self.shown: dict[FlatParamHandle, list[torch.Tensor]] = {}
        #: This rank's piece of each parameter.
        self.pieces: dict[FlatParamHandle, list[torch.Tensor]] = {}

    def __enter__(self) -> "PlainView":
        check_at_rest(self.handles, self._call)
        self.pieces = {handle: handle.pieces() for handle in self.handles}
        for unit in self._units:
            unit.buffers.restore()
        for handle, pieces in self.pieces.items():
            bindings = handle.bindings()
            assert bindings is not None
            self.shown[handle] = [
                nn.Parameter(torch.empty(shape, dtype=pieces[0].dtype, device=self._device), trainable)
                for shape, trainable in zip(handle.layout.shapes, handle.trainable(), strict=True)
            ]
            bindings.show(self.shown[handle])
            self.callback(bindings.rest)
        for parent in list(self.module.modules()):
            for name, child in parent._modules.items():
                if child is not None and (inner := unwrapped(child)) is not child:
                    parent._modules[name] = inner
                    self.callback(parent._modules.__setitem__, name, child)
        return self

    @property
    def is_first_rank(self) -> bool:
        return all(group.rank == 0 for group in self._groups)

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
            wholes = whole_tensors(
                handle, pieces, pieces[0].dtype, action, torch.device("cpu") if keep else None
            )
            for index in indices:
                if (whole := wholes[index]) is not None:
                    shown[index] = nn.Parameter(whole, shown[index].requires_grad)
            bindings.show(shown)

    def together(self, step: str, work: Callable[[], T]) -> T:
        """Run `work`, and wait for all ranks to have run theirs. If any raises, all do."""
        try:
            result = work()
        except Exception as error:
            self.union(step, [f"{type(error).__name__}: {error}"])
            raise
        if failures := self.union(step, []):
            raise RankError(f"{self._call} failed on another rank with {failures[0]}")
        return result

    def union(self, step: str, texts: Collection[str]) -> list[str]:
        """What any rank has passed. All ranks must call it."""
        merged = sorted(texts)
        for group in self._groups:  # each group passes on what the one before has found
            said = group.channel.agree(f"{step} for {self._call}", value=tuple(merged))
            merged = sorted({text for each in said.values for text in each})
        return merged
