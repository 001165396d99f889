"""Hooks from `register_post_accumulate_grad_hook`, which must wait until the gradient is there."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

_HOOKS_OF = operator.attrgetter("_post_accumulate_grad_hooks")


class _Held(NamedTuple):
    """Keeps a hook's place, so that its handle can still remove it."""

    hook: Callable[..., object]

    def __call__(self, *_: Any) -> None:
        pass


class AccumulateHooks:
    """Those of a handle's params. A backward calls `hold` first, and `release` last.

    Autograd would run them when it has left the unit, though it gives the params nothing then.
    """

    def __init__(self, params: list[nn.Parameter]) -> None:
        #: The params that have got a gradient since `hold`, with a bit for each.
        self.due = 0
        self._params = params
        # The params whose `AccumulateGrad` node the program has asked for.
        self._exposed: set[int] = set()
        self._held: dict[int, tuple[dict[Any, Any], dict[Any, Any], RemovableHandle]] = {}

    def expose_node(self, index: int) -> None:
        """The program is about to get a param's `AccumulateGrad` node, and may put hooks on it."""
        self._exposed.add(index)

    def hold(self) -> None:
        self.due = 0
        if not (self._exposed or any(map(_HOOKS_OF, self._params))):
            return
        for index, param in enumerate(self._params):
            if param.requires_grad and (_HOOKS_OF(param) or index in self._exposed):
                node = torch.autograd.graph.get_gradient_edge(param).node
                of_node = self._hooks_of(node) if index in self._exposed else {}
                noticing = node.register_prehook(functools.partial(self._notice, index))
                self._held[index] = _HOOKS_OF(param) or {}, of_node, noticing
                for hooks in self._held[index][:2]:
                    hooks.update({key: _Held(hook) for key, hook in hooks.items()})

    @staticmethod
    def _hooks_of(node: Any) -> dict[Any, Any]:
        """All Python hooks of a node lie in one dict, which only a hook's handle leads to."""
        with node.register_hook(_Held(print)) as handle:
            return handle.hooks_dict_ref()

    def take_due(self) -> list[Callable[[], object]]:
        """The calls that are owed by now."""
        due, self.due = self.due, 0
        calls: list[Callable[[], object]] = []
        for index, (of_param, of_node, _) in self._held.items():
            param = self._params[index]
            if due >> index & 1 and param.grad is not None:  # an empty piece has none
                for hooks, arguments in (of_param, (param,)), (of_node, ((), (param.grad,))):
                    held = [each for each in hooks.values() if type(each) is _Held]
                    calls += [functools.partial(each.hook, *arguments) for each in held]
        return calls

    def release(self) -> None:
        for of_param, of_node, noticing in self._held.values():
            noticing.remove()
            for hooks in of_param, of_node:
                hooks.update({key: each.hook for key, each in hooks.items() if type(each) is _Held})
        self._held = {}

    def _notice(self, index: int, grads: Sequence[torch.Tensor | None]) -> None:
        """A penalty on the shards in the loss does give them a gradient through autograd."""
        self.due |= (grads[0] is not None) << index
