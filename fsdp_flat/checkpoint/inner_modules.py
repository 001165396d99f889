"""Makes `state_dict()` work on the plain modules inside a unit, as it does on the wrapper.

Each gets a `state_dict` attribute of its own, because a hook could not clean up after an exception.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from .._runtime.unit import Unit, UnitModule
from ..errors import ShardedError
from . import model, settings
from .names import UNITS, own_handles, unit_around


def install(unit: Unit, module: nn.Module) -> None:
    """Serve `module` and what is in it, down to the next wrappers."""
    if isinstance(module, UnitModule) or module in unit.ignored[0]:
        return
    if module not in UNITS:
        vars(module)["state_dict"] = functools.partial(_state_dict, module, vars(module).get("state_dict"))
        if module._parameters:
            nn.Module.register_state_dict_pre_hook(module, _refuse_bypass)
            nn.Module.register_load_state_dict_pre_hook(module, _refuse_bypass)
    UNITS[module] = weakref.ref(unit)
    for child in module._modules.values():
        if child is not None:
            install(unit, child)


def _state_dict(module: nn.Module, before: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    collect = before or functools.partial(type(module).state_dict, module)
    if module in model.SAVING or _is_plain(module):
        return collect(*args, **kwargs)
    destination = args[0] if args else kwargs.get("destination")
    return model.take_state_dict(
        module, settings.model_form(module), destination, lambda: collect(*args, **kwargs)
    )


def _is_plain(module: nn.Module) -> bool:
    """Whether its parameters are whole now, as in a summon, or it is a copy that was made in one."""
    if module not in UNITS:
        return True
    unit = unit_around(module)
    return unit is not None and all(handle.bound for handle in unit.handles or unit.family)


def _refuse_bypass(module: nn.Module, *_: Any) -> None:
    for handle in () if module in model.SAVING else own_handles(module):
        if not handle.bound:
            raise ShardedError(
                f"Code reached past state_dict() or load_state_dict() of a {type(module).__name__}, while "
                f"{handle.label} is sharded. Call those methods on all ranks, or run that code inside "
                "summon_full_params."
            )
