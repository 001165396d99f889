"""What a stand-in answers when it is asked about itself, rather than computed with."""

import threading
import weakref
from typing import Any

import torch

from ..errors import ShardedError
from .operators import Kind, Operator
from .place import Access, Context, Origin, Place, Role, Sharded, is_hidden

#: The `place` of the last empty piece whose gradient this thread asked for. A list of gradients that leaves
#: out the Nones can be empty on one rank, and this is then the only sign of which model it was of.
LAST_EMPTY = threading.local()
#: The memory of the gradients that `no_sync` holds back. They are whole, and so stay plain tensors.
HELD_BACK: "weakref.WeakKeyDictionary[torch.UntypedStorage, Place]" = weakref.WeakKeyDictionary()
_OF_THE_GRADIENT = (".grad", ".grad=", "register_post_accumulate_grad_hook")


def run(operator: Operator, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The answer, or NotImplemented for an operation that needs values."""
    name, kind, first = operator.name, operator.kind, args[0] if args else None
    if not isinstance(first, Sharded):
        takes_type = kind is Kind.CAST and first is not None  # as in `x.to(next(self.parameters()))`
        return func(*args, **kwargs) if takes_type or kind is Kind.ATTRIBUTE else NotImplemented
    if name in _OF_THE_GRADIENT and is_hidden(first) and not torch.compiler.is_compiling():
        raise ShardedError(
            f"{first._origin.place.name} has no gradient of its own, as it is now part of a flat parameter. "
            "Take model.parameters() and build the optimizer after wrapping, read gradients inside "
            "summon_full_params(model, with_grads=True), or wrap with use_orig_params=True."
        )
    if name == ".grad":
        return gradient_of(first)
    if name in (".requires_grad=", "requires_grad") and (access := _flat_access(first)):
        access.handle.set_trainable(first._origin.place.index, [*args[1:], *kwargs.values(), True][0])
        return first
    if kind is Kind.ATTRIBUTE or (name == "type" and len(args) == 1 and not kwargs):
        return func(*args, **kwargs)
    origin = first._origin
    if torch.compiler.is_compiling() and kind in (Kind.SHAPE, Kind.COUNT):
        return func(*args, **kwargs)  # the compiler guards on the real sizes, and leaves the rest to us
    if name == ".shape":
        return origin.shape
    if kind is Kind.COUNT and not origin.acts_whole and origin.place.context() is Context.BETWEEN_STEPS:
        return func(*args, **kwargs)
    if kind in (Kind.SHAPE, Kind.COUNT):
        return func(torch.empty(origin.shape, dtype=args[0].dtype, device="meta"), *args[1:], **kwargs)
    return NotImplemented


def gradient_of(tensor: Any) -> torch.Tensor | None:
    grad, origin = tensor.grad, tensor._origin
    if grad is None:
        if origin.role is Role.PARAMETER and not tensor.numel():
            LAST_EMPTY.place = origin.place
    elif type(grad) is torch.Tensor and grad.layout is torch.strided:
        access = origin.place.find_access()
        if access and (gradient := access.handle.gradient).unreduced and gradient.is_unreduced(tensor):
            HELD_BACK[grad.untyped_storage()] = origin.place
        else:
            tensor._mark(grad, Origin(origin.place, Role.GRADIENT, False, origin.flattened))
    return grad


def _flat_access(tensor: Any) -> Access | None:
    """For a flat parameter, and for those that are hidden in it."""
    access = tensor._origin.place.find_access() if tensor._origin.role is Role.PARAMETER else None
    return access if access is not None and not access.handle.use_orig_params else None
