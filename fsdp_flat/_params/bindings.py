"""Which tensor a module's attribute shows: a whole weight while it is bound, and else a stand-in."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from .._base import _torch
from . import overrides
from .place import Access
from .stand_in import plain_class
from .weight import Weight, share_attributes, weight_class


class Slot(NamedTuple):
    """A module attribute that holds a parameter. A tied parameter has several."""

    module: nn.Module
    name: str


class Calls(Protocol):
    """Catches the calls of one unit's modules while its weights are not bound."""

    def let_through(self) -> None: ...

    def catch(self) -> None: ...


class Bindings:
    """The attributes behind one flat parameter."""

    #: Whether the tensor-parallel ranks each have a block of these weights.
    splits_weights = False

    def __init__(self, originals: list[nn.Parameter], names: list[str], owner: Any) -> None:
        self.originals, self.names = originals, names
        # The handle and the parameters point here weakly, so these two live as long as the modules do.
        self.owner = owner
        self.access: Access | None = None
        #: One for each unit that uses these weights.
        self.calls: dict[object, Calls] = {}
        self.shown: Sequence[torch.Tensor] | None = None
        self._hidden = False
        self._slots: list[tuple[dict[str, Any], str, int]] = []
        # A hidden parameter shadows `_parameters`, where None keeps its name's place out of `parameters()`.
        self._shadows: list[tuple[dict[str, Any], str, int]] = []
        self._flat_param: list[tuple[dict[str, Any], str, nn.Parameter]] = []
        kinds = enumerate(map(plain_class, originals))
        self._subclassed = {index: kind for index, kind in kinds if kind is not nn.Parameter}
        #: The dtype that each hidden parameter was cast to since the last call, if it was.
        self.casts: dict[int, torch.dtype] = {}

    @property
    def classes(self) -> tuple[tuple[int, type], ...]:
        """The subclasses of `nn.Parameter` that `show` gives to the tensors, by index."""
        return tuple(self._subclassed.items())

    def hide(self, module: nn.Module, name: str, flat_param: nn.Parameter) -> None:
        """Register the flat parameter on `module`, in place of the originals."""
        self._hidden = True
        self._flat_param = [(module._parameters, name, flat_param)]
        self.describe_as(flat_param)

    def describe_as(self, flat_param: nn.Parameter) -> None:
        """Give the hidden parameters the flat one's dtype and device, and one element of memory."""
        with _torch.without_torch_function(), _torch.inference_mode(False):
            blank = math.nan if flat_param.is_floating_point() else 0  # for code that gets past the class
            for param in self.originals:
                param.data = flat_param.new_empty_strided(param.shape, (0,) * param.ndim).fill_(blank)

    def add(self, index: int, slot: Slot) -> None:
        """Take charge of an attribute. Call `rest` afterwards."""
        self._slots.append((slot.module._parameters, slot.name, index))
        if self._hidden:
            self._shadows.append((vars(slot.module), slot.name, index))
            overrides.install(slot.module, *overrides.OF_HOLDERS)

    def show(self, tensors: Sequence[torch.Tensor], to_compute: bool = False) -> None:
        """Bind one tensor for each parameter, with that parameter's class and attributes."""
        for tensor, param in zip(tensors, self.originals, strict=True):
            if isinstance(tensor, Weight):
                share_attributes(tensor, param.__dict__)
            elif tensor is not param:
                vars(tensor).update({key: value for key, value in vars(param).items() if key != "_origin"})
        for index, kind in self._subclassed.items():
            if type(tensor := tensors[index]) in (Weight, torch.Tensor, nn.Parameter):
                tensor.__class__ = kind if type(tensor) is nn.Parameter else weight_class(kind)
        self.show_values(tensors)

    def show_values(self, tensors: Sequence[torch.Tensor]) -> None:
        """Bind the tensors as they are, as a state dict needs."""
        self.shown = tensors  # first, so that whoever finds half of them bound after Ctrl-C calls `rest`
        for target, name, index in self._slots:
            target[name] = tensors[index]
        for target, name, _ in self._shadows:
            target.pop(name, None)
        for target, name, _ in self._flat_param:
            target[name] = None
        for calls in self.calls.values():
            calls.let_through()

    def shown_version(self) -> int:
        """Changes when a shown weight is written. They are views of one buffer, and share its version."""
        return self.shown[0]._version  # type: ignore[index]

    def rest(self) -> None:
        originals, hidden = self.originals, self._hidden
        for target, name, index in self._slots:
            target[name] = None if hidden else originals[index]
        for target, name, index in self._shadows:
            target[name] = originals[index]
        for target, name, flat_param in self._flat_param:
            target[name] = flat_param
        for calls in self.calls.values():
            calls.catch()
        self.shown = None

    def is_intact(self) -> bool:
        """Whether every attribute still holds what was put there."""
        expected, slots = self.shown or self.originals, self._slots
        resting_hidden = self._hidden and self.shown is None
        for target, name, index in self._shadows if resting_hidden else slots:
            if target.get(name) is not expected[index]:
                return False
        for target, name, _ in slots if resting_hidden else ():
            if target.get(name, False) is not None:  # as after `torch.func.functional_call` or `weight_norm`
                return False
        return self.shown is not None or all(target.get(name) is p for target, name, p in self._flat_param)

    def tidy(self) -> bool:
        """Take any hidden parameter that was assigned back out of `_parameters`. True if all is intact."""
        resting = zip(self._slots, self._shadows, strict=True) if self.shown is None else ()
        for (target, name, index), (shadows, _, _) in resting:
            if target.get(name) is self.originals[index]:
                target[name], shadows[name] = None, target[name]
        return self.is_intact()

    def check_casts(self, dtype: torch.dtype) -> None:
        """Refuse a cast of some modules that did not reach their flat parameter, which has `dtype`."""
        for index, wanted in self.casts.items():
            if wanted != dtype:
                raise RuntimeError(
                    f"`{self.names[index]}` is now {wanted}, while the rest of the same flat parameter is "
                    f"{dtype}. After wrapping, cast whole units only. Cast parts before wrapping."
                )
        self.casts.clear()

    def current(self) -> list[torch.Tensor | None]:
        """What the attributes hold now. Of tied attributes, one that was replaced counts."""
        expected = self.shown or self.originals
        found: list[torch.Tensor | None] = list(expected)
        for target, name, index in self._slots:
            if target.get(name) is not expected[index]:
                found[index] = target.get(name)
        return found

    def is_tied(self, index: int) -> bool:
        """Whether all attributes of a parameter hold one object."""
        return len({id(target.get(name)) for target, name, each in self._slots if each == index}) == 1
