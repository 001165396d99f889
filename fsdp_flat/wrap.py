"""Policies that say which modules become units, and helpers for wrapping by hand.

An ``auto_wrap_policy`` is a policy object (``ModuleWrapPolicy``, ``CustomPolicy``), the string
``"auto"``, or a function that is asked two questions about each module, by keyword:

- ``policy(module=m, recurse=True, nonwrapped_numel=n)``, on the way down: should ``m`` and what is
  inside it be considered at all? ``n`` counts the elements of all parameters under ``m``.
- ``policy(module=m, recurse=False, nonwrapped_numel=n)``, on the way up: should ``m`` be a unit?
  ``n`` now leaves out what the units inside ``m`` took.

Bind the further arguments of the functions here with ``functools.partial``.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

__all__ = [
    "CustomPolicy",
    "ModuleWrapPolicy",
    "always_wrap_policy",
    "enable_wrap",
    "lambda_auto_wrap_policy",
    "size_based_auto_wrap_policy",
    "transformer_auto_wrap_policy",
    "wrap",
]


class _Policy(ABC):
    """A policy that sees the whole model at once, and can give each unit its own options."""

    @abstractmethod
    def _run_policy(
        self, root_module: nn.Module, ignored_modules: set[nn.Module], root_kwargs: dict[str, Any]
    ) -> dict[nn.Module, dict[str, Any]]:
        """Map each chosen module to its constructor options, which start as a copy of ``root_kwargs``."""


class ModuleWrapPolicy(_Policy):
    """Make a unit of every instance of ``module_classes``, subclasses included."""

    def __init__(self, module_classes: Iterable[type[nn.Module]]) -> None:
        self._module_classes = set(module_classes)

    def _run_policy(
        self, root_module: nn.Module, ignored_modules: set[nn.Module], root_kwargs: dict[str, Any]
    ) -> dict[nn.Module, dict[str, Any]]:
        return {
            module: dict(root_kwargs)
            for module in root_module.modules()
            if module not in ignored_modules and self(module, recurse=False)
        }

    def __call__(self, module: nn.Module, recurse: bool, *args: Any, **kwargs: Any) -> bool:
        """Answer as a policy function does, so that ``_or_policy`` can combine this with others."""
        return recurse or isinstance(module, tuple(self._module_classes))

    def __repr__(self) -> str:
        names = sorted(getattr(cls, "__name__", repr(cls)) for cls in self._module_classes)
        return f"{type(self).__name__}({{{', '.join(names)}}})"


class CustomPolicy(_Policy):
    """Let ``lambda_fn(module)`` decide for each module.

    ``True`` makes a unit with the root's options, and a dict makes one with those options replaced, as in
    ``{"sharding_strategy": ShardingStrategy.NO_SHARD}``. ``False`` and ``{}`` make none.
    """

    def __init__(self, lambda_fn: Callable[[nn.Module], bool | dict[str, Any]]) -> None:
        self._lambda_fn = lambda_fn

    def _run_policy(
        self, root_module: nn.Module, ignored_modules: set[nn.Module], root_kwargs: dict[str, Any]
    ) -> dict[nn.Module, dict[str, Any]]:
        chosen = {}
        for module in root_module.modules():
            if module in ignored_modules:
                continue
            answer = self._lambda_fn(module)
            if not isinstance(answer, bool | dict):
                raise ValueError(
                    f"auto_wrap_policy: the function given to CustomPolicy answered {answer!r} for a "
                    f"{type(module).__name__}. It must return True, False or a dict of options."
                )
            if answer:
                chosen[module] = root_kwargs | (answer if isinstance(answer, dict) else {})
        return chosen


def always_wrap_policy(*args: Any, **kwargs: Any) -> bool:
    """Make a unit of every module that can be one."""
    return True


def lambda_auto_wrap_policy(
    module: nn.Module, recurse: bool, nonwrapped_numel: int, lambda_fn: Callable[[nn.Module], bool]
) -> bool:
    """Make a unit of every module for which ``lambda_fn(module)`` is true."""
    return recurse or lambda_fn(module)


def transformer_auto_wrap_policy(
    module: nn.Module, recurse: bool, nonwrapped_numel: int, transformer_layer_cls: set[type[nn.Module]]
) -> bool:
    """Make a unit of every instance of the classes in ``transformer_layer_cls``."""
    return recurse or isinstance(module, tuple(transformer_layer_cls))


def size_based_auto_wrap_policy(
    module: nn.Module,
    recurse: bool,
    nonwrapped_numel: int,
    min_num_params: int = 100_000_000,
    force_leaf_modules: set[type[nn.Module]] | None = None,
    exclude_wrap_modules: set[type[nn.Module]] | None = None,
) -> bool:
    """Make a unit of every module that has ``min_num_params`` elements left after the units inside it.

    Args:
        force_leaf_modules: Classes that stay whole, as part of the unit around them. ``None`` means
            this function's ``FORCE_LEAF_MODULES`` attribute.
        exclude_wrap_modules: Classes that are no units themselves, though their children may be.
            ``None`` means this function's ``EXCLUDE_WRAP_MODULES`` attribute.
    """
    barred = force_leaf_modules if recurse else exclude_wrap_modules
    if barred is None:
        # Read at each call, since scripts replace these attributes.
        default = "FORCE_LEAF_MODULES" if recurse else "EXCLUDE_WRAP_MODULES"
        barred = getattr(size_based_auto_wrap_policy, default)
    return nonwrapped_numel >= min_num_params and not isinstance(module, tuple(barred))


vars(size_based_auto_wrap_policy).update(
    FORCE_LEAF_MODULES={nn.MultiheadAttention}, EXCLUDE_WRAP_MODULES={nn.ModuleList, nn.ModuleDict}
)


def _or_policy(
    module: nn.Module, recurse: bool, nonwrapped_numel: int, policies: Iterable[Callable[..., bool]]
) -> bool:
    """Say yes where at least one of the policy functions in ``policies`` does."""
    question = {"module": module, "recurse": recurse, "nonwrapped_numel": nonwrapped_numel}
    return any(policy(**question) for policy in policies)


# The wrapper class and options of the open ``enable_wrap`` block.
_enabled: tuple[Any, dict[str, Any]] | None = None


@contextlib.contextmanager
def enable_wrap(*, wrapper_cls: Any, **wrapper_kwargs: Any) -> Iterator[None]:
    """Inside the block, ``wrap(module)`` returns ``wrapper_cls(module, **wrapper_kwargs)``.

    A model that calls ``wrap`` on each layer as it builds it never exists unsharded as a whole.
    """
    global _enabled
    if _enabled is not None:
        raise NotImplementedError(
            "enable_wrap blocks cannot be nested. To give one module other options, pass them to wrap()."
        )
    _enabled = (wrapper_cls, wrapper_kwargs)
    try:
        yield
    finally:
        _enabled = None


def wrap(module: nn.Module, **wrap_overrides: Any) -> nn.Module:
    """Wrap ``module`` as the open ``enable_wrap`` block says, or return it as it is outside of one.

    ``wrap_overrides`` win over the block's options. Inside a block, all ranks must make the call.
    """
    if _enabled is None:
        return module
    wrapper_cls, options = _enabled
    if wrapper_cls is None:
        raise AssertionError("enable_wrap got wrapper_cls=None. Pass a class, like FullyShardedDataParallel.")
    wrapped: nn.Module = wrapper_cls(module, **(options | wrap_overrides))
    return wrapped
