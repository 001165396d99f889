"""The gradient of a stand-in that was passed to an `autograd.Function`.

`Function.apply` takes its arguments as they are, so autograd would send the whole weight's gradient straight
to the piece. Before a backward we find such nodes in the graph, and have them hand it to the runtime.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .place import Role, Sharded

#: `running` is set while this thread is in the backward of such a node, which may have saved the stand-in.
DIVERTED = threading.local()


def divert_gradients(outputs: Iterable[Any]) -> None:
    nodes: list[Any] = [getattr(each, "grad_fn", None) or getattr(each, "node", None) for each in outputs]
    seen = {None}
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            following = [each for each, _ in node.next_functions if each is not None]
            nodes += following
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                _divert(node, following)


def _divert(node: Any, following: list[Any]) -> None:
    if hasattr(node, "source_of_weight") or "apply" in vars(node):  # our own node, or one that is done
        return
    positions = [at for at, needed in enumerate(node.needs_input_grad) if needed]
    variables = {at: getattr(each, "variable", None) for at, each in zip(positions, following, strict=False)}
    params = {at: each for at, each in variables.items() if isinstance(each, Sharded)}
    origins = {at: each._origin for at, each in params.items() if each._origin.role is Role.PARAMETER}
    places = {at: origin.place for at, origin in origins.items() if origin.place.index is not None}
    for name in ("apply", "apply_boxed") if places else ():
        if hasattr(node, name):
            # The engine looks the method up on the object. Weak, or the node would hold itself.
            vars(node)[name] = functools.partial(_run, getattr(type(node), name), weakref.ref(node), places)


def _run(apply: Callable[..., Any], node: Callable[[], Any], places: dict[int, Any], *args: Any) -> Any:
    before, DIVERTED.running = getattr(DIVERTED, "running", False), True
    try:
        grads = apply(node(), *args)
    finally:
        DIVERTED.running = before
    grads = list(grads) if isinstance(grads, tuple) else [grads]
    for at, place in places.items():
        place.access.average(place.index, grads[at])
        grads[at] = None
    return tuple(grads)
