"""Has the static methods of torch's own FSDP call ours, for a file whose import was not changed.

They would find no units in our model, so `summon_full_params` would silently leave it sharded.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from torch import nn

from .._runtime.unit import wrappers_in

_THEIRS = "torch.distributed.fsdp"


def redirect() -> None:
    """Now, or when the program imports that package, which we never do ourselves."""
    if module := sys.modules.get(_THEIRS):
        _redirect(module.FullyShardedDataParallel)
    else:
        sys.meta_path.insert(0, _AfterImport())


class _AfterImport(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _THEIRS else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_redirect(module: Any) -> None:
                execute(module)
                _redirect(module.FullyShardedDataParallel)

            spec.loader.exec_module = execute_and_redirect  # each file has a loader of its own
        return spec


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
