"""Methods that the modules of a unit are given under `use_orig_params=False`.

Their `_parameters` hold None, and the hidden parameter lies in `__dict__`. torch's own methods would pass
over it, and so silently do nothing.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ..errors import ShardedError
from .place import Context, Sharded, is_hidden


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
    """In a forward, list what the plain model would. Between steps, list the flat parameters.

    A module inside a unit has none of those, so it lists its hidden ones, which refuse to be frozen alone or
    given to an optimizer. Code that visits each module passes `recurse=False`, and has met the flat one.
    """
    modules = module.named_modules(prefix=prefix, remove_duplicate=remove_duplicate)
    sharded = (each for _, inner in module.named_modules() for each in hidden_in(inner).values())
    first = next(sharded, None)
    if first is not None and first._origin.place.context() is Context.FORWARD:
        found = _originals(modules if recurse else iter([(prefix, module)]))
    else:
        yield from type(module).named_parameters(module, prefix, recurse, remove_duplicate)
        inside = (
            recurse and "_unit" not in vars(module) and not any(map(_is_flat, module._parameters.values()))
        )
        inner_modules = unit_modules(module, prefix) if inside else ()
        found = ((path, *item) for path, inner in inner_modules for item in hidden_in(inner).items())
    seen = set()
    for path, name, param in found:
        if not (remove_duplicate and hash(param) in seen):
            seen.add(hash(param))
            yield f"{path}.{name}" if path else name, param


def _originals(modules: Iterator[tuple[str, nn.Module]]) -> Iterator[tuple[str, str, Any]]:
    for path, module in modules:
        for name, param in module._parameters.items():
            param = vars(module).get(name) if param is None else param
            if param is not None and not _is_flat(param):
                yield path, name, param


def _is_flat(param: object) -> bool:
    return isinstance(param, Sharded) and param._origin.place.index is None


def register_parameter(module: nn.Module, name: str, param: nn.Parameter | None) -> None:
    """Assigning None to a parameter comes here, and so does pruning, which renames it."""
    for old, hidden in hidden_in(module).items():
        if (param is None and name == old) or (param is hidden and name != old):
            raise ShardedError(
                f"`{old}` of a {type(module).__name__} cannot be removed or renamed after wrapping, as it is "
                "part of a flat parameter. Do that before wrapping."
            )
    type(module).register_parameter(module, name, param)
    if isinstance(param, Sharded) and is_hidden(param):  # as when `tie_weights` is called again
        param._origin.place.access.handle.bindings().tidy()


def _apply(module: nn.Module, fn: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Any:
    """Note a cast of the hidden parameters. The next call checks that the flat parameter was cast too."""
    for param in hidden_in(module).values():
        place = param._origin.place
        casts = place.access.handle.bindings().casts
        before = casts.get(place.index, param.dtype)
        if (after := fn(torch.empty(0, dtype=before)).dtype) != before:
            casts[place.index] = after
    return type(module)._apply(module, fn, *args, **kwargs)


#: For a module that holds parameters itself.
OF_HOLDERS = register_parameter, _apply


def hidden_in(module: nn.Module) -> dict[str, Any]:
    return {name: vars(module)[name] for name, _ in module._parameters.items() if name in vars(module)}
