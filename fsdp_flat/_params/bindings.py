"""Which tensor a module's attribute shows: a whole weight while it is bound, else what is at rest."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from .._base import _torch
from ..errors import ShardedError
from . import overrides
from .placeholder import COPY_REFUSAL, CURE, Placeholder, not_here
from .weight import Weight

#: The last is called when something at rest is used, and may bind it; see `methods`.
RESCUERS: list[Callable[["Bindings"], None]] = []

#: Our own attributes, and the one that transformers gives to every parameter.
_NOT_FOR_FORWARD = frozenset(
    [
        "_bindings",
        "_index",
        "_name",
        "_tensor_parallel_block",
        "_fsdp_flattened",
        "_is_param",
        "_is_hf_initialized",
    ]
)


def _annotations(param: torch.Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(param).items() if name not in _NOT_FOR_FORWARD}


@functools.cache
def _both(first: type, second: type) -> type:
    """For a forward that asks for a subclass of `nn.Parameter`, or calls its methods."""
    return first if issubclass(first, second) else type(first.__name__, (first, second), {})


def _items(container: Any) -> Iterable[tuple[Any, Any]]:
    return enumerate(container) if isinstance(container, list) else container.items()


class Slot(NamedTuple):
    """A module attribute that holds a parameter. A tied parameter has several."""

    module: nn.Module
    name: str


class Bindings:
    """The attributes behind one flat parameter.

    At rest they hold pieces or placeholders, and hooks refuse what would take those for whole
    weights. While whole weights are shown the hooks are gone, so they cost a forward nothing.
    """

    def __init__(self, originals: list[nn.Parameter], names: list[str], owner: Any) -> None:
        self.originals, self.names = originals, names
        self.owner = owner  # kept alive as long as the modules are
        self.shown: Sequence[torch.Tensor] | None = None
        #: Gives a running forward the weights while they are not bound, if it can; see `watching`.
        self.lend: Callable[[Bindings], list[Any] | None] = lambda _: None
        self._hidden = False
        self._slots: list[tuple[dict[str, Any], str, int]] = []
        # A placeholder shadows `_parameters`, where None keeps the name's place out of `parameters()`.
        self._shadows: list[tuple[dict[str, Any], str, int]] = []
        self._flat_param: list[tuple[dict[str, Any], str, nn.Parameter]] = []
        # The modules' dicts of hooks in which we have a guard.
        self._call_hooks: list[dict[int, Any]] = []
        self._key = id(self)
        self._references: list[tuple[Any, Any, int]] = []
        self._subclassed = {
            index: type(p) for index, p in enumerate(originals) if type(p) is not nn.Parameter
        }
        self.find_annotations()
        #: The dtype that each placeholder was cast to since the last call, if it was.
        self.casts: dict[int, torch.dtype] = {}

    def find_annotations(self) -> None:
        """Note the originals that the program has given attributes, which its forward may look for."""
        self._annotated = [index for index, param in enumerate(self.originals) if _annotations(param)]
        #: Tells apart the units that must not share tensors, because `show` leaves its traces on them.
        self.mark = self._key if self._annotated or self._subclassed else None

    def hide(self, module: nn.Module, name: str, flat_param: nn.Parameter) -> None:
        """Register the flat parameter on `module`, and make placeholders of the originals."""
        self._hidden = True
        self._flat_param = [(module._parameters, name, flat_param)]
        for _, inner in overrides.unit_modules(module):
            if inner is not module:
                overrides.install(inner, overrides.named_parameters)
        for index, param in enumerate(self.originals):
            param.__class__ = _both(Placeholder, type(param))
            vars(param).update(_bindings=weakref.ref(self), _index=index, _name=self.names[index])
        self.describe_as(flat_param)

    def describe_as(self, flat_param: nn.Parameter) -> None:
        """Give the placeholders the flat parameter's dtype and device, and one element of memory."""
        with _torch.without_torch_function():
            for param in self.originals:
                param.data = flat_param.new_empty_strided(param.shape, (0,) * param.ndim)

    def add(self, index: int, slot: Slot) -> None:
        """Take charge of an attribute. Call `rest` afterwards."""
        self._slots.append((slot.module._parameters, slot.name, index))
        if self._hidden:
            self._shadows.append((vars(slot.module), slot.name, index))
            overrides.install(slot.module, *overrides.OF_HOLDERS)
        self._guard(slot.module)

    def find_references(self, modules: Iterable[nn.Module]) -> None:
        """Also bind the places where these modules keep a piece in a plain list or dict."""
        indices = {id(param): index for index, param in enumerate(self.originals)}
        for module in () if self._hidden else modules:  # a placeholder finds its weight itself
            for name, held in vars(module).items():
                if type(held) in (list, dict) and name != "_parameters":
                    self._references += [
                        (held, key, indices[id(item)]) for key, item in _items(held) if id(item) in indices
                    ]

    def show(self, tensors: Sequence[torch.Tensor], to_compute: bool = False) -> None:
        """Bind one tensor for each parameter."""
        for index in self._annotated:
            vars(tensors[index]).update(_annotations(self.originals[index]))
        for index, kind in self._subclassed.items():
            if type(tensor := tensors[index]) in (Weight, torch.Tensor, nn.Parameter):
                tensor.__class__ = kind if type(tensor) is nn.Parameter else _both(kind, Weight)
        self.show_values(tensors)

    def show_values(self, tensors: Sequence[torch.Tensor]) -> None:
        """Bind the tensors as they are, as a state dict needs."""
        if self._references:
            self._swap_references(tensors)
        for target, name, index in self._slots:
            target[name] = tensors[index]
        for target, name, _ in self._shadows:
            target.pop(name, None)
        for target, name, _ in self._flat_param:
            target[name] = None
        key = self._key
        for hooks in self._call_hooks:
            hooks.pop(key, None)
        self.shown = tensors

    def shown_version(self) -> int:
        """Changes when a shown weight is written. They are views of one buffer, and share its version."""
        return self.shown[0]._version  # type: ignore[index]

    def rest(self) -> None:
        originals, key = self.originals, self._key
        hidden = self._hidden
        if self._references:
            self._swap_references(originals)
        for target, name, index in self._slots:
            target[name] = None if hidden else originals[index]
        for target, name, index in self._shadows:
            target[name] = originals[index]
        for target, name, flat_param in self._flat_param:
            target[name] = flat_param
        guard = self._refuse_call
        for hooks in self._call_hooks:
            hooks[key] = guard
        self.shown = None

    def is_intact(self) -> bool:
        """Whether every attribute still holds what was put there."""
        expected, slots = self.shown or self.originals, self._slots
        resting_hidden = self._hidden and self.shown is None
        for target, name, index in self._shadows if resting_hidden else slots:
            if target.get(name) is not expected[index]:
                return False
        for target, name, _ in slots if resting_hidden else ():
            if target.get(name) is not None:  # as `torch.func.functional_call` leaves it
                return False
        return self.shown is not None or all(target.get(name) is p for target, name, p in self._flat_param)

    def tidy(self) -> bool:
        """Take out of `_parameters` any placeholder that was assigned back. Returns whether all is intact."""
        for target, name, index in self._slots if self.shown is None else ():
            if target.get(name) is self.originals[index]:
                target[name] = None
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

    def rescue(self) -> bool:
        """Whether whole weights are shown, if need be by beginning a call that was put off."""
        if self.shown is None and RESCUERS:
            RESCUERS[-1](self)
        return self.shown is not None

    def whole(self, index: int) -> torch.Tensor:
        """The weight that a parameter stands for, when code has reached it by another way than its module."""
        trains = not torch.is_grad_enabled() and _torch.saved_tensor_hooks() and self.owner.trainable()[index]
        if trains and any(each is self.originals[index] for each in _torch.function_arguments()):
            raise ShardedError(
                f"The sharded parameter `{self.names[index]}` was passed to an autograd.Function, which "
                "would send its gradient to the wrong place. Pass `param.view_as(param)`, or the attribute "
                "of a module in the running unit."
            )
        weights = self.shown if self.rescue() else self.lend(self)
        if weights is None:
            raise not_here(self.names[index])
        return weights[index]

    def _swap_references(self, tensors: Sequence[torch.Tensor]) -> None:
        """The program may have changed its containers, so only places that hold what we left count."""
        before = self.shown or self.originals
        for held, key, index in self._references:
            if (key < len(held) if type(held) is list else key in held) and held[key] is before[index]:
                held[key] = tensors[index]

    def _guard(self, module: nn.Module) -> None:
        if self._key not in module._forward_pre_hooks:
            module._forward_pre_hooks[self._key] = self._refuse_call
            self._call_hooks.append(module._forward_pre_hooks)

    def _refuse_call(self, module: nn.Module, args: Any) -> None:
        if not self.rescue():
            raise ShardedError(
                f"A {type(module).__name__} was called outside its unit's forward, while `{self.names[0]}` "
                f"and the rest of the unit are sharded. Call the wrapper instead. {CURE}"
            )

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise ShardedError(COPY_REFUSAL)
