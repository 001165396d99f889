"""Has the static methods of torch's own FSDP call ours, for a file whose import was not changed.

They would find no units in our model, so `summon_full_params` would silently leave it sharded.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from ..unit import wrappers_in


def redirect() -> None:
    # A program that has not imported it is spared the half second that importing takes.
    if module := sys.modules.get("torch.distributed.fsdp"):
        _redirect(module.FullyShardedDataParallel)


@functools.cache
def _redirect(theirs: type) -> None:
    for name, method in list(vars(theirs).items()):
        # DCP asks `fsdp_modules` for wrappers whose private state it can use.
        if isinstance(method, staticmethod) and not name.startswith("_") and name != "fsdp_modules":
            setattr(theirs, name, staticmethod(_ours_if_it_fits(theirs, method.__func__)))


def _ours_if_it_fits(theirs: type, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        for each in *args, *kwargs.values():
            if isinstance(each, nn.Module) and (wrappers := wrappers_in(each)):
                if any(isinstance(module, theirs) for module in each.modules()):
                    raise ValueError(
                        f"{method.__name__} was given a module that holds both torch's FSDP and fsdp_flat's, "
                        "and would leave out one kind. Call it on each model, or use one kind for both."
                    )
                return getattr(type(wrappers[0]), method.__name__)(*args, **kwargs)
        return method(*args, **kwargs)

    return call
