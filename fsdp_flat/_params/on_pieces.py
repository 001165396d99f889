"""Runs an operation on this rank's pieces, if that gives its part of the plain model's result.

Whether it does must come out the same on all ranks, or some would gather and others not. So the choice goes
by whole shapes and by the layout, and never by the size of this rank's piece alone.
"""

from typing import Any

import torch

from ..errors import ShardedError
from .graph import OnPiece
from .operators import Kind, Operator, replaced, tensors_in
from .place import CURE, IN_STEP, Context, Origin, Role, Sharded, is_hidden, local_of

_ASSIGNMENTS = (".data=", ".grad=")
_BY_RANK_OF_VALUE = ("sort", "argsort", "topk", "kthvalue")
_COUNTS_PIECE = "Between steps, `numel()` counts this rank's piece."


def run(operator: Operator, func: Any, args: Any, kwargs: Any, tensors: list[Any], context: Context) -> Any:
    """The result, or NotImplemented if the operation needs whole tensors."""
    if operator.foreach:
        return _foreach(operator, func, args, kwargs, context)
    sharded = [each for each in tensors if isinstance(each, Sharded)]
    if operator.kind is Kind.MEMORY or (operator.name == "format" and not args[1]):
        return func(*args, **kwargs)
    if operator.name == "_amp_foreach_non_finite_check_and_unscale":
        if any(each._origin.place.group.size > 1 for each in sharded):
            raise RuntimeError(
                "GradScaler looks for overflows in this rank's shards only, so some ranks would skip a "
                "step that others take. Use fsdp_flat.sharded_grad_scaler.ShardedGradScaler."
            )
        return func(*args, **kwargs)
    if any(each._origin.role is Role.VIEW for each in sharded):
        return NotImplemented
    call = _Call(operator, func, args, kwargs, tensors, context)
    if call.place.key in IN_STEP and call.kind() is Kind.REDUCTION and (watch := call.place.watch()):
        watch.note(operator.name, call.place)
    may_write = call.target is call.first or operator.kind is Kind.EXPORT
    if call.origin.role is Role.ALIAS and may_write and (access := call.place.find_access()):
        access.handle.changes.before_write(call.place.index or 0)
    return call.on_flat() if call.place.index is None else call.on_pieces()


class _Call:
    """One operation. `first` is the stand-in that it writes, or else its first: the result is cut alike."""

    def __init__(
        self, operator: Operator, func: Any, args: Any, kwargs: Any, tensors: list[Any], context: Context
    ) -> None:
        self.operator, self.func, self.args, self.kwargs = operator, func, args, kwargs
        self.tensors, self.context = tensors, context
        self.sharded: list[Any] = [each for each in tensors if isinstance(each, Sharded)]
        writes = operator.in_place or operator.name in _ASSIGNMENTS
        self.target = kwargs.get("out", tensors[0] if writes else None)
        self.first: Any = self.target if isinstance(self.target, Sharded) else self.sharded[0]
        self.origin: Origin = self.first._origin
        self.place = self.origin.place
        #: Whether reductions, and results that leave as plain tensors, must cover the whole.
        self.acts_whole = context is not Context.BETWEEN_STEPS or any(
            each._origin.acts_whole for each in self.sharded
        )
        #: By id, what takes the place of an argument.
        self.local = {id(each): local_of(each) for each in self.sharded}
        self.mine = self.local[id(self.first)]
        self.matching = all(_match(each._origin, self.origin) for each in self.sharded)

    def on_pieces(self) -> Any:
        kind, name, first = self.kind(), self.operator.name, self.first
        if name in _ASSIGNMENTS:
            return _assign(name, first, self.args[1]) if self.matching else NotImplemented
        if kind is Kind.RESHAPE:
            return self._reshape()
        if kind is Kind.FILL and self.target is first and len(self.sharded) == 1 and not _records(first):
            return self._fill()
        if name in _BY_RANK_OF_VALUE and self.origin.flattened and not self.acts_whole:
            raise ShardedError(
                f"{name} of the flattened {self.place.name} could mean this rank's elements or all. "
                f"{_COUNTS_PIECE} Use `to_local()` for those. For all: {CURE}"
            )
        if kind is Kind.EXPORT and not self.acts_whole:
            return self._run()
        if kind is Kind.REDUCTION and not self.acts_whole and self.matching and self._is_over_all():
            return self._run() if self._fit_operands() else NotImplemented
        if kind is Kind.LIKE and self.acts_whole:
            return self.func(self.mine.new_empty(self.origin.shape), *self.args[1:], **self.kwargs)
        if kind is Kind.LIKE and name.startswith("rand"):  # or ranks with one seed would repeat each other
            drawn = self.func(self.mine.new_empty(self.origin.shape), *self.args[1:], **self.kwargs)
            return self._as_stand_in(self.place.piece_of(drawn).reshape(self.mine.shape).clone())
        if kind is Kind.ALIAS:
            return self._as_stand_in(self.mine.detach(), aliases=True)
        if kind in (Kind.CAST, Kind.LIKE) and not (self.acts_whole and _records(first)):
            return self._as_stand_in(self._run())
        stays_local = self.target is not None or not self.acts_whole or self.origin.role is Role.GRADIENT
        if kind is Kind.POINTWISE and self.matching and stays_local and self._fit_operands():
            return self._as_stand_in(self._run())
        return NotImplemented

    def on_flat(self) -> Any:
        """A flat parameter is no tensor of the plain model, so between steps it is simply the shard."""
        kind, context = self.operator.kind, self.context
        # A method without gradients may well update the shards, as an average does.
        computes = context is Context.FORWARD or (context is Context.METHOD and torch.is_grad_enabled())
        if computes and self.target is None and kind not in (Kind.ALIAS, Kind.CAST, Kind.LIKE):
            return NotImplemented
        if kind is Kind.POINTWISE and not self.matching:
            return NotImplemented
        if kind is Kind.ALIAS:
            return self.first._mark(self.mine.detach(), Origin(self.place, _role(self.sharded, aliases=True)))
        return self._run()

    def kind(self) -> Kind:
        """The operator's, or another where that depends on the arguments."""
        name, args, count = self.operator.name, self.args, len(self.tensors)
        if name in ("getitem", "setitem") and isinstance(args[1], Sharded) and args[0] is self.first:
            if self.tensors[1].dtype is torch.bool and len(self.sharded) == 2 and self.matching:
                # A mask picks from each rank's piece, and what it has picked can be put back.
                return Kind.POINTWISE if name == "setitem" and count == 2 else Kind.EXPORT
        elif name == "matmul" and all(len(each._origin.shape) == 1 for each in self.sharded):
            return Kind.REDUCTION if self.origin.flattened and len(self.sharded) == count else Kind.OTHER
        elif name in ("max", "min") and count == 2:
            return Kind.POINTWISE
        elif name == "where" and len(args) + len(self.kwargs) == 1:
            return Kind.OTHER
        elif name in ("cat", "concat", "concatenate") and all(e._origin.flattened for e in self.sharded):
            return Kind.EXPORT  # as in `parameters_to_vector`
        return self.operator.kind

    def _is_over_all(self) -> bool:
        """Whether a reduction takes all elements, whatever their arrangement."""
        name, args, kwargs = self.operator.name, self.args, self.kwargs
        is_list = self.origin.flattened or (self.origin.role is Role.GRADIENT and len(self.origin.shape) <= 1)
        if name in ("dist", "histc", "histogram") or is_list:
            return True
        if name == "linalg_norm" and len(self.origin.shape) > 1:  # with an order, it is that of a matrix
            return len(args) == 1 and kwargs.get("ord") is None and kwargs.get("dim") is None
        positional = args[2:3] if name.endswith("norm") else args[1:2]
        dimensions = [*positional, kwargs.get("dim"), kwargs.get("axis")]
        return kwargs.get("p") != "nuc" and not any(type(each) in (int, list, tuple) for each in dimensions)

    def _fit_operands(self) -> bool:
        """Whether the plain operands go with the piece, if need be by cutting them to it."""
        shape, place = self.origin.shape, self.place
        plain = [each for each in self.tensors if id(each) not in self.local]
        plain = [each for each in plain if each.ndim or not shape or each is self.target or _records(each)]
        whole = [each for each in plain if each.shape != self.mine.shape]
        if plain and self.target is not self.first and self.origin.role is not Role.GRADIENT:
            # They may differ between ranks, as activations do, so each rank needs the whole weight.
            if place.group.size == 1:  # a gradient must still be averaged over the replicas
                return not whole and not any(map(_records, self.tensors))
            # A rank that has the whole tensor cannot tell by the shapes.
            asks = place.is_whole_somewhere and not all(map(place.has_as_piece, plain))
            return not (place.on_any_rank(bool(whole)) if asks else whole)
        for each in whole:
            if each is self.target or torch.broadcast_shapes(each.shape, shape) != shape:
                return False
            self.local[id(each)] = place.piece_of(each.expand(shape)).reshape(self.mine.shape)
        return True

    def _run(self) -> Any:
        result = self.func(*replaced(self.args, self.local), **replaced(self.kwargs, self.local))
        self._note_in_graph(result)
        return result

    def _note_in_graph(self, result: Any) -> None:
        result = result[0] if isinstance(result, tuple) else result
        if not torch.is_grad_enabled() or (node := getattr(result, "grad_fn", None)) is None:
            return
        for each in self.sharded:  # a penalty on a piece may reach its hooks before backward has met the unit
            if each._post_accumulate_grad_hooks and each._origin.role is Role.PARAMETER:
                node.register_prehook(lambda _, at=each._origin.place: at.access.expect_gradient())
        if not self.mine.numel() and self.place.shape.numel():  # an empty piece gets no gradient
            node.register_hook(lambda grads, _: tuple(g if g is None or g.numel() else None for g in grads))
        if self.place.group.size > 1 and self.origin.role is not Role.GRADIENT:
            name, power = self.operator.name, None
            if name in ("sum", "nansum", "dot", "vdot", "matmul"):
                power = 1.0
            elif name.endswith("norm") or name == "dist":
                power = getattr(node, "_saved_ord", None) or getattr(node, "_saved_p", 2.0)
            OnPiece(node, self.place, name if self.kind() is Kind.REDUCTION else None, power)

    def _as_stand_in(self, result: Any, aliases: bool = False) -> Any:
        if self.target is not None:
            if self.target is self.first and self.origin.recipe:
                self.first._origin = self.origin._replace(recipe=None)
            return None if result is None else self.target
        if result is self.mine and not is_hidden(self.first):
            return self.first
        role = _role(self.sharded, aliases or result is self.mine)
        recipe = (self.func, self.args, self.kwargs) if getattr(result, "requires_grad", False) else None
        origin = Origin(self.place, role, self.acts_whole, self.origin.flattened, recipe)
        return self.first._mark(result, origin)

    def _fill(self) -> Any:
        """On a tensor of the whole shape, in which the other ranks' elements do not matter."""
        scratch = {id(self.first): self.place.spread(self.mine, self.mine.device).view(self.origin.shape)}
        self.func(*replaced(self.args, scratch), **replaced(self.kwargs, scratch))
        with torch.no_grad():
            self.mine.copy_(self.place.piece_of(scratch[id(self.first)]).view(self.mine.shape))
        return None if self.operator.name == "setitem" else self.first

    def _reshape(self) -> Any:
        """Between the whole shape and one dimension, in which a piece stays a piece."""
        func, args, first, place, mine = self.func, self.args, self.first, self.place, self.mine
        metas = {
            id(each): torch.empty(each._origin.shape if id(each) in self.local else each.shape, device="meta")
            for each in self.tensors
        }
        if args[0] is not first:  # a plain tensor is to be shaped like this one
            as_piece = not self.acts_whole and args[0].numel() == mine.numel()
            return func(args[0], mine if as_piece and self.operator.name != "expand_as" else metas[id(first)])
        if self.acts_whole or place.piece is None:
            return NotImplemented
        flat = (place.shape.numel(),)
        sizes = args[1] if len(args) == 2 and isinstance(args[1], tuple | list) else args[1:]
        counted = len(sizes) == 1 and type(sizes[0]) is int and sizes[0] == mine.numel()  # `view(p.numel())`
        try:
            shape = flat if counted else func(*replaced(args, metas), **replaced(self.kwargs, metas)).shape
        except RuntimeError as error:  # as in `nn.init.orthogonal_`
            raise ShardedError(f"Cannot reshape {place.name}: {error}. {_COUNTS_PIECE} {CURE}") from None
        if shape not in (place.shape, flat):
            return NotImplemented
        is_itself = len(args) == 2 and args[1] is first
        if is_itself and _records(first) and self.origin.role is Role.PARAMETER:
            place.access.handle.gradient.hooks.expose_node(place.index)  # the usual way to `AccumulateGrad`
        flattened = self.origin.flattened if is_itself else shape == flat
        result = mine.view(-1 if flattened else place.piece.shape)
        self._note_in_graph(result)
        recipe = (func, args, self.kwargs) if result.requires_grad else None
        return first._mark(result, Origin(place, _role([first], aliases=True), False, flattened, recipe))


def _match(one: Origin, other: Origin) -> bool:
    return one.flattened == other.flattened and (
        one.place is other.place or (one.place.cuts, one.place.shape) == (other.place.cuts, other.place.shape)
    )


def _records(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _role(sharded: list[Any], aliases: bool) -> Role:
    roles = [each._origin.role for each in sharded]
    if Role.GRADIENT in roles:
        return Role.GRADIENT
    return Role.ALIAS if aliases and roles[0] is not Role.DERIVED else Role.DERIVED


def _assign(name: str, param: Any, value: Any) -> Any:
    """Set `.data` or `.grad`, from a piece or from a whole tensor."""
    place, mine = param._origin.place, local_of(param)
    if isinstance(value, Sharded):
        value = local_of(value)
    elif value is not None and value.shape == param._origin.shape != mine.shape:
        value = place.piece_of(value.detach()).view(mine.shape).clone()
    if is_hidden(param) and (value.shape, value.dtype) != (mine.shape, mine.dtype):
        return NotImplemented
    if name == ".data=" and param._origin.role is Role.PARAMETER and not value.is_set_to(mine):
        while place.aliases:  # an earlier `.data` keeps the old values, to be swapped back in
            alias = place.aliases.popitem()[1]
            alias._origin = alias._origin._replace(role=Role.DERIVED)
            alias.data = alias.clone() if is_hidden(param) else alias
    if is_hidden(param):
        mine.copy_(value.detach())
    else:
        setattr(param, name.strip(".="), value)
    return None


def _foreach(operator: Operator, func: Any, args: Any, kwargs: Any, context: Context) -> Any:
    """All positions in one call, if that is plainly right. Otherwise the caller tries them one by one."""
    lists = [each for each in args if isinstance(each, list | tuple) and isinstance(each[0], torch.Tensor)]
    if operator.kind not in (Kind.POINTWISE, Kind.REDUCTION):
        return NotImplemented
    if len(lists[0]) == 1:
        return _foreach_of_one(operator, func, args, kwargs, context)
    origins: list[Origin | None] = []
    for row in zip(*lists, strict=True):
        found = [each._origin for each in row if isinstance(each, Sharded)]
        origins.append(found[0] if found else None)
        for origin in found:
            simple = origin.role is Role.GRADIENT or (
                len(found) == len(row) and origin.role is not Role.ALIAS
            )
            if not simple or origin.acts_whole or origin.role is Role.VIEW or not _match(origin, found[0]):
                return NotImplemented
    if IN_STEP and operator.kind is Kind.REDUCTION:
        return NotImplemented
    if context is not Context.BETWEEN_STEPS or any(_records(each) for tensors in lists for each in tensors):
        return NotImplemented
    results = func(*args, **kwargs)
    if operator.kind is Kind.POINTWISE and not operator.in_place:
        for result, row, like in zip(results, zip(*lists, strict=True), origins, strict=True):
            if like is not None and like.place.index is not None:
                sharded: list[Any] = [each for each in row if isinstance(each, Sharded)]
                sharded[0]._mark(result, like._replace(role=_role(sharded, aliases=False), recipe=None))
    return results


def _foreach_of_one(operator: Operator, func: Any, args: Any, kwargs: Any, context: Context) -> Any:
    listed = [isinstance(each, list | tuple) for each in args]

    def single(*given: Any, **options: Any) -> Any:
        result = func(
            *([each] if flag else each for each, flag in zip(given, listed, strict=True)), **options
        )
        return result and result[0]

    bare = tuple(each[0] if flag else each for each, flag in zip(args, listed, strict=True))
    result = run(operator._replace(foreach=False), single, bare, kwargs, tensors_in(bare, kwargs), context)
    return result if result is NotImplemented else args[0] if operator.in_place else (result,)
