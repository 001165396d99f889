"""Runs an operation on whole tensors in place of stand-ins. All ranks must run the same one."""

from typing import Any, NamedTuple

import torch

from .._base import _torch
from ..errors import ShardedError
from .operators import Kind, Operator, replaced, tensors_in
from .place import CURE, WRITE_CURE, Context, Origin, Place, Role, Sharded


def is_weight(tensor: Any) -> bool:
    """Whether a stand-in shows a parameter's own values."""
    return tensor._origin.role in (Role.PARAMETER, Role.ALIAS, Role.VIEW)


def run(operator: Operator, func: Any, args: Any, kwargs: Any, tensors: list[Any], context: Context) -> Any:
    if operator.name in ("resize", "resize_as") and operator.in_place:
        raise ShardedError("resize_ cannot give a sharded tensor other memory. Resize it before wrapping.")
    wholes = _Wholes(operator, tensors, context)
    with _torch.without_torch_function():
        given = wholes.of(tensors)
    versions = [each._version for each in wholes.weights.values()]
    args, kwargs = replaced(args, given), replaced(kwargs, given)
    if operator.name in (".data=", ".grad=") and context is not Context.FORWARD:
        return wholes.assign(operator.name, tensors[0], args[1])
    if operator.name.startswith("."):  # by name, as torch's own descriptor would pass over `Weight.data`
        result = (setattr if args[1:] else getattr)(args[0], operator.name.strip(".="), *args[1:])
    else:
        result = func(*args, **kwargs)
    with _torch.without_torch_function():
        if versions != [each._version for each in wholes.weights.values()] and context is not Context.FORWARD:
            raise ShardedError(f"{operator.name} wrote to a weight that it trains, in one step. {CURE}")
        wholes.write_back()
        return wholes.outcome(result, given, tensors)


class _Source(NamedTuple):
    """A whole tensor of which an operation may return views."""

    place: Place
    whole: torch.Tensor
    #: The stand-in that it was joined from, unless it is the weight.
    derived: Any = None


class _Wholes:
    """The whole tensors of one operation."""

    def __init__(self, operator: Operator, tensors: list[Any], context: Context) -> None:
        self._operator, self._context = operator, context
        self._written = tensors[0] if operator.in_place or operator.name in (".data=", ".grad=") else None
        with _torch.without_torch_function():
            #: The dtypes of the plain operands, by which activations ask for weights in low precision.
            self._dtypes = {each.dtype for each in tensors if not isinstance(each, Sharded)}
        #: The weights that the runtime has lent.
        self.weights: dict[Place, torch.Tensor] = {}
        #: Private copies, each with the piece that it was joined from.
        self._copies: dict[Any, tuple[Place, torch.Tensor, torch.Tensor]] = {}
        self._sources: dict[int, _Source] = {}  # by storage

    def of(self, tensors: list[Any]) -> dict[int, torch.Tensor]:
        """By id, the whole tensor for each stand-in."""
        assigned = self._written if self._operator.name.endswith("=") else None
        skipped = assigned if self._context is not Context.FORWARD else None
        return {id(e): self._whole(e) for e in tensors if isinstance(e, Sharded) and e is not skipped}

    def assign(self, name: str, param: Any, value: torch.Tensor) -> None:
        if value.shape != param.shape or value.dtype != param.dtype or param._origin.role is Role.VIEW:
            raise ShardedError(
                f"{param._origin.place.name} is sharded, and must stay {tuple(param.shape)} of "
                f"{param.dtype}. Resize it before wrapping, and cast whole units."
            )
        setattr(param, name.strip(".="), value)

    def write_back(self) -> None:
        """Keep this rank's part of what was written. A collective or a custom kernel leaves no version."""
        for place, piece, copy in self._copies.values():
            now = place.piece_of(copy.detach()).reshape(piece.shape)
            if copy._version or not torch.equal(now, piece):
                piece.detach().copy_(now)

    def outcome(self, result: Any, given: dict[int, torch.Tensor], tensors: list[Any]) -> Any:
        """What was written in place is itself again, and views of weights become stand-ins."""
        if self._operator.kind is Kind.EXPORT and hasattr(result, "setflags"):
            result.setflags(write=self._context is Context.FORWARD)  # a write to this copy would be lost
        if self._context is Context.FORWARD:
            return result
        if self._written is not None and result is given.get(id(self._written)):
            return self._written if result is not None else None
        marker, views = next(each for each in tensors if isinstance(each, Sharded)), {}
        for each in tensors_in([result], {}):
            source = self._sources.get(_torch.storage_id(each)) if _torch.has_storage(each) else None
            if source is not None and each.dtype == source.whole.dtype:
                view = each.shape, each.stride(), each.storage_offset() - source.whole.storage_offset()
                origin = Origin(source.place, Role.VIEW, acts_whole=True, recipe=view, base=source.derived)
                views[id(each)] = marker._mark(each.view_as(each), origin)
        return replaced(result, views)

    def _whole(self, tensor: Any) -> torch.Tensor:
        origin, place = tensor._origin, tensor._origin.place
        if place.index is None:
            raise _flat_refusal(place, self._context)
        records = tensor.requires_grad and torch.is_grad_enabled()
        if is_weight(tensor):
            weight = self._weight(tensor, records) if origin.base is None else self._whole(origin.base)
            if origin.role is Role.PARAMETER:
                return weight
            weight = weight if tensor.requires_grad else weight.detach()
            if origin.role is Role.ALIAS:
                return weight.view(origin.shape)
            shape, strides, offset = origin.recipe
            return weight.as_strided(shape, strides, weight.storage_offset() + offset)
        written = self._written._origin.base if isinstance(self._written, Sharded) else None
        if records and origin.recipe and tensor is not self._written and tensor is not written:
            # The graph anew from the whole weights, so that its gradient is averaged. They may have changed.
            func, args, kwargs = origin.recipe
            given = self.of(tensors_in(args, kwargs))
            whole = func(*replaced(args, given), **replaced(kwargs, given)).clone()
            whole.data = self._copy(id(tensor), place, tensor).view(origin.shape)
            return whole
        if origin.role is Role.GRADIENT and place.piece.whole:
            return tensor.as_subclass(torch.Tensor).view(origin.shape)
        if origin.role is Role.GRADIENT or records:
            what = "the gradient of" if origin.role is Role.GRADIENT else "a value computed from"
            raise ShardedError(
                f"{self._operator.name} needs all of {what} {place.name}, which is sharded. Do that inside "
                "`with FullyShardedDataParallel.summon_full_params(model, with_grads=True):` on all ranks."
            )
        return self._copy(id(tensor), place, tensor).view(origin.shape)

    def _weight(self, tensor: Any, records: bool) -> torch.Tensor:
        place, handle = tensor._origin.place, tensor._origin.place.access.handle
        if self._context is Context.FORWARD:
            if tensor is self._written and not handle.summoned:
                raise RuntimeError(
                    f"A forward modified its own parameter {place.name} in place. {WRITE_CURE}"
                )
            return place.access.weights()[place.index]
        lowered = handle.compute_dtype() in self._dtypes and tensor is not self._written
        if handle.bindings().splits_weights or (records and tensor is not self._written):
            if place not in self.weights:
                self.weights[place] = place.access.weights(full_precision=not lowered)[place.index]
                self._note(_Source(place, self.weights[place]))
            return self.weights[place]
        copy = self._copy(place, place, handle.piece(place.index))
        # An operation in place then fails, or runs under its own `no_grad`, as on the plain parameter.
        return (
            copy.requires_grad_() if records else copy.to(handle.compute_dtype() if lowered else copy.dtype)
        )

    def _copy(self, key: Any, place: Place, piece: torch.Tensor) -> torch.Tensor:
        if key not in self._copies:
            self._copies[key] = place, piece, (copy := place.join(piece))
            _torch.set_version(copy, 0)
            self._note(_Source(place, copy, None if key is place else piece))
        return self._copies[key][2]

    def _note(self, source: _Source) -> None:
        self._sources[_torch.storage_id(source.whole)] = source


def _flat_refusal(place: Place, context: Context) -> ShardedError:
    if context is Context.BETWEEN_STEPS:
        return ShardedError(
            f"{place.name} was combined with a flat parameter that holds other weights, or has other ones "
            "frozen. Wrap both models with use_orig_params=True, or go through summon_full_params."
        )
    return ShardedError(
        f"A forward or method used {place.name}, which is sharded, so it would cover this rank's shard only. "
        "Read the modules' attributes, or wrap with use_orig_params=True."
    )
