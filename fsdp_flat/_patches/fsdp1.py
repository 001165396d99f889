"""Has the static methods of torch's own FSDP call ours, for a file whose import was not changed.

They would find no units in our model, so `summon_full_params` would silently leave it sharded.
torch's `get_state_dict` family goes through these methods too.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from torch import nn

from .._runtime.unit import wrappers_in
from .patch import require

_THEIRS = "torch.distributed.fsdp"
_NEEDED = {"fsdp_modules", "state_dict_type", "optim_state_dict", "optim_state_dict_to_load"}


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
    statics = {n: m.__func__ for n, m in vars(theirs).items() if isinstance(m, staticmethod) and n[0] != "_"}
    require("fsdp1", statics.keys() >= _NEEDED, f"its FSDP has the static methods {sorted(_NEEDED)}")
    for name, method in statics.items():
        redirected = _with_ours(method) if name == "fsdp_modules" else _ours_if_it_fits(theirs, method)
        setattr(theirs, name, staticmethod(redirected))


def _with_ours(fsdp_modules: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    """`get_state_dict` uses the other methods only if this finds wrappers, and only of torch's own type."""
    from torch.distributed.fsdp._common_utils import _FSDPState

    class StandIn:
        """Passes `isinstance` for that type, and has nothing but the attributes of one of our wrappers."""

        __class__: Any = property(lambda _: _FSDPState)

        def __init__(self, wrapper: nn.Module) -> None:
            self._wrapper = wrapper

        def __getattr__(self, name: str) -> Any:
            return getattr(self._wrapper, name)

    @functools.wraps(fsdp_modules)
    def find(module: nn.Module, root_only: bool = False) -> list[Any]:
        ours = [each for each in wrappers_in(module) if each._unit.is_root or not root_only]
        return [*fsdp_modules(module, root_only), *map(StandIn, ours)]

    return find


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
