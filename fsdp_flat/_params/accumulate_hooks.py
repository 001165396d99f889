"""Hooks from `register_post_accumulate_grad_hook`, which must wait until the gradient is there."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .._base import _torch

_HOOKS_OF = operator.attrgetter("_post_accumulate_grad_hooks")


class _Held(NamedTuple):
    """Keeps a hook's place, so that its handle can still remove it."""

    hook: Callable[[torch.Tensor], object]

    def __call__(self, param: torch.Tensor) -> None:
        pass


class AccumulateHooks:
    """Those of a handle's params. A backward calls `hold` first, and `release` last.

    Autograd would run them when it has left the unit, though it gives the params nothing then.
    """

    def __init__(self, params: list[nn.Parameter]) -> None:
        #: The params that have got a gradient since `hold`, with a bit for each.
        self.due = 0
        self._params = params
        self._held: dict[int, tuple[dict[Any, Any], RemovableHandle]] = {}

    def hold(self) -> None:
        self.due = 0
        for index, param in enumerate(self._params) if any(map(_HOOKS_OF, self._params)) else ():
            if (hooks := _HOOKS_OF(param)) and param.requires_grad:
                with _torch.without_torch_function():
                    node = torch.autograd.graph.get_gradient_edge(param).node
                self._held[index] = hooks, node.register_prehook(functools.partial(self._notice, index))
                hooks.update({key: _Held(hook) for key, hook in hooks.items()})

    def take_due(self) -> list[Callable[[], object]]:
        """The calls that are owed by now."""
        due, self.due = self.due, 0
        return [
            functools.partial(each.hook, self._params[index])
            for index, (hooks, _) in self._held.items()
            if due >> index & 1
            for each in hooks.values()
            if type(each) is _Held
        ]

    def release(self) -> None:
        for hooks, noticing in self._held.values():
            noticing.remove()
            hooks.update({key: each.hook for key, each in hooks.items() if type(each) is _Held})
        self._held = {}

    def _notice(self, index: int, grads: Sequence[torch.Tensor | None]) -> None:
        """A penalty on the shards in the loss does give them a gradient through autograd."""
        self.due |= (grads[0] is not None) << index
