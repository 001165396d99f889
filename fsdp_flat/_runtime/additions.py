"""Finds parameters that were added to a unit after wrapping, whose gradients nothing would average."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .._params.overrides import unit_modules
from .._storage.flat_param import handle_of


class Additions:
    """For one unit. `look` is cheap while its modules stay as they were."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._hooks: list[RemovableHandle] = []
        self.accept()

    def accept(self) -> None:
        """Take the parameters that are there now to be sharded or ignored, as wrapping leaves them."""
        while self._hooks:
            self._hooks.pop().remove()
        self._known = {id(param): param for _, param in self._walk()}
        self._frozen: list[tuple[str, nn.Parameter]] = []

    def look(self, label: str) -> None:
        """Before a forward: make any new parameter refuse a gradient."""
        if self._outline() != self._seen:
            self._frozen += [(name, param) for name, param in self._walk() if id(param) not in self._known]
            self._known.update((id(param), param) for _, param in self._frozen)
        if self._frozen:  # such a one cannot have a hook yet
            for name, param in self._frozen:
                if param.requires_grad and handle_of(param) is None:
                    refuse = functools.partial(_refuse, weakref.ref(param), name, label)
                    self._hooks.append(param.register_hook(refuse))
            self._frozen = [each for each in self._frozen if not each[1].requires_grad]

    def _walk(self) -> list[tuple[str, nn.Parameter]]:
        modules = list(unit_modules(self._module))
        dicts = (each for _, module in modules for each in (module._modules, module._parameters))
        self._contents = [each.values() for each in dicts if isinstance(each, dict)]  # TorchScript's are none
        self._seen = self._outline()
        named = ((f"{path}.{name}", p) for path, module in modules for name, p in module._parameters.items())
        return [(name.lstrip("."), param) for name, param in named if param is not None]

    def _outline(self) -> list[int]:
        return list(map(id, itertools.chain(*self._contents)))


def _refuse(param: Callable[[], Any], name: str, label: str, grad: torch.Tensor) -> None:
    if handle_of(param()) is None:  # else it has replaced a sharded one, or has been wrapped since
        raise RuntimeError(
            f"`{name}` in {label} was added after wrapping, so its gradient is not averaged and the ranks "
            "would drift apart. Add it before wrapping, or wrap the new module too."
        )
