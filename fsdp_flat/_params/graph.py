"""A look over the graph before a backward, for the two ways in which a stand-in's gradient could go wrong.

- `Function.apply` takes its arguments as they are, so autograd would send the whole weight's gradient
  straight to the piece. We have such nodes hand it to the runtime.
- A reduction between steps covers this rank's piece. That trains the plain model only if it is a sum, and is
  added to the loss.
"""

import functools
import re
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..errors import ShardedError
from .place import Place, Role, Sharded

#: `running` is set while this thread is in the backward of such a node, which may have saved the stand-in.
DIVERTED = threading.local()


#: The marks of all such nodes that exist. While there is none, no graph needs a look for them.
ON_PIECES: "weakref.WeakSet[OnPiece]" = weakref.WeakSet()
_LINEAR = re.compile(
    r"(Add|Sub|Rsub|Neg|Sum|Mean|Stack|Cat|ToCopy|Clone|View|Unsqueeze|Squeeze|Mul|Div)Backward\d"
)
_CURE = "Write `weight[...]` for `weight` there, which gathers it, or move that code into a forward."


class OnPiece:
    """Marks a node whose result was computed from this rank's piece of a weight."""

    def __init__(self, node: Any, place: Place, reduction: str | None, power: float | None) -> None:
        self.place, self.reduction = place, reduction
        #: To which power the ranks' results of a reduction add up to the whole's, if to any.
        self.power = power
        node.metadata[OnPiece] = self
        ON_PIECES.add(self)


def prepare_backward(outputs: Iterable[Any]) -> None:
    # Each node, with the power of it that the loss is linear in, if any.
    todo: list[tuple[Any, float | None]] = [
        (getattr(each, "grad_fn", None) or getattr(each, "node", None), 1.0) for each in outputs
    ]
    seen = set()
    while todo:
        node, power = entry = todo.pop()
        if node is None or entry in seen:
            continue
        seen.add(entry)
        following = [each for each, _ in node.next_functions if each is not None]
        if (mark := _mark_of(node)) and mark.reduction and (power is None or power != mark.power):
            raise ShardedError(
                f"The loss uses the {mark.reduction} of {mark.place.name}, which outside a forward covers "
                f"this rank's piece only. That is right only for a sum that is added to the loss. {_CURE}"
            )
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            _divert(node, following)
        power = _power_below(node, following) if power == 1 else None
        todo += [(each, power) for each in following]


def _mark_of(node: Any) -> OnPiece | None:
    return node.metadata.get(OnPiece) if ON_PIECES else None


def _power_below(node: Any, following: list[Any]) -> float | None:
    name = type(node).__name__
    if name == "PowBackward0":
        return node._saved_exponent
    is_product = name.startswith(("Mul", "Div")) and len(following) > 1
    is_divisor = name.startswith("Div") and node.next_functions[0][0] is None
    return 1.0 if _LINEAR.fullmatch(name) and not (is_product or is_divisor) else None


def _divert(node: Any, following: list[Any]) -> None:
    if hasattr(node, "source_of_weight") or "apply" in vars(node):  # our own node, or one that is done
        return
    for mark in filter(None, map(_mark_of, following)):
        if not mark.reduction:
            raise ShardedError(
                f"{type(node).__name__} would give a whole gradient to a value that was computed from this "
                f"rank's piece of {mark.place.name}. {_CURE}"
            )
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
