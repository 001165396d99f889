"""Methods that the modules of a unit are given under `use_orig_params=False`.

Their `_parameters` hold None, and a placeholder in `__dict__` stands for each. torch's own methods
would pass over those, and so silently do nothing.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ..errors import ShardedError


def unit_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """`module` and what is in it, down to the next wrappers."""
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None and "_unit" not in vars(child):
            yield from unit_modules(child, f"{prefix}.{name}" if prefix else name)


class _Method(functools.partial):
    """Unlike a bound method, it can be pickled with a module that was copied inside a summon."""

    __func__ = None  # torch.compile takes it for a bound method


def install(module: nn.Module, *methods: Callable[..., Any]) -> None:
    vars(module).update({method.__name__: _Method(method, module) for method in methods})


def named_parameters(
    module: nn.Module, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
) -> Iterator[tuple[str, nn.Parameter]]:
    """List placeholders too, which refuse to be frozen alone or given to an optimizer.

    Code that visits each module of a model passes `recurse=False`, and has met the flat parameter instead.
    """
    yield from type(module).named_parameters(module, prefix, recurse, remove_duplicate)
    seen = set()
    for path, inner in unit_modules(module, prefix) if recurse else ():
        for name, param in _placeholders(inner).items():
            if not (remove_duplicate and id(param) in seen):
                seen.add(id(param))
                yield f"{path}.{name}" if path else name, param


def register_parameter(module: nn.Module, name: str, param: nn.Parameter | None) -> None:
    """Assigning None to a parameter comes here."""
    if param is None and name in _placeholders(module):
        raise ShardedError(
            f"`{name}` of a {type(module).__name__} cannot be removed, as it is part of a flat parameter. "
            "Remove it before wrapping."
        )
    type(module).register_parameter(module, name, param)


def _apply(module: nn.Module, fn: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Any:
    for param in _placeholders(module).values():
        param.note_cast(fn)
    return type(module)._apply(module, fn, *args, **kwargs)


#: For a module that holds parameters itself.
OF_HOLDERS = register_parameter, _apply


def _placeholders(module: nn.Module) -> dict[str, Any]:
    return {name: vars(module)[name] for name, _ in module._parameters.items() if name in vars(module)}
