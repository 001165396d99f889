"""`FlatParamHandle`: one flat parameter, its shard, and its gathered copy."""

import contextlib
import enum
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from .._base import _torch
from .._base.layout import Layout, cut_for
from .._comm import Gather, Shard
from .._comm.options import Options
from .._comm.topology import Topology
from .._params.audit import Audit
from .._params.bindings import Bindings
from .._params.place import WRITE_CURE, Place
from .._params.stand_in import make_plain, make_stand_in
from .._params.weight import Weight
from ..errors import ShardedError
from .changes import Changes
from .gradient import Gradient

_HANDLES: "weakref.WeakValueDictionary[int, FlatParamHandle]" = weakref.WeakValueDictionary()
_STEPS_IN_BACKWARD = operator.methodcaller("get", "_in_backward_optimizers")
_ADDRESS, _REQUIRES_GRAD = operator.methodcaller("data_ptr"), operator.attrgetter("requires_grad")


def handle_of(param: torch.Tensor) -> "FlatParamHandle | None":
    """The handle of a sharded parameter, a hidden one or a flat one."""
    return _HANDLES.get(id(param))


def all_handles() -> set["FlatParamHandle"]:
    return set(_HANDLES.values())


def params_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def layout_for(params: Sequence[torch.Tensor], world_size: int, param_dtype: torch.dtype | None) -> Layout:
    """The layout of parameters of one dtype, which are computed in `param_dtype` if that is set."""
    dtype = params[0].dtype
    computed = param_dtype if param_dtype and dtype.is_floating_point else dtype
    return Layout.of((param.shape for param in params), world_size, min(dtype.itemsize, computed.itemsize))


class State(enum.Enum):
    """What a handle's modules show between calls. Only a summon changes it."""

    SHARDED = enum.auto()
    #: Sharded here, while the first rank is inside a summon with `rank0_only`.
    SUMMONED_ELSEWHERE = enum.auto()
    SUMMONED = enum.auto()
    SUMMONED_WITH_GRADS = enum.auto()
    #: Summoned by `unshard()`, until `reshard()` or the next forward that trains.
    UNSHARDED = enum.auto()


_WHOLE = State.SUMMONED, State.SUMMONED_WITH_GRADS, State.UNSHARDED


class FlatParameter(nn.Parameter):
    """What the optimizer sees under `use_orig_params=False`: this rank's shard, padding and all."""


class FlatParamHandle:
    """Owns parameters of one dtype, laid end to end and cut into one shard for each rank.

    `originals` are the model's own `Parameter` objects. `params` are what the optimizer sees: the
    originals, which then hold their pieces, or else one `FlatParameter`.
    """

    def __init__(
        self, originals: list[nn.Parameter], names: list[str], options: Options, topology: Topology
    ) -> None:
        self.originals, self.options, self.topology = originals, options, topology
        self.transport = topology.shards
        self.use_orig_params = options.use_orig_params
        self.label = ""  #: the unit's, for messages
        group = self.transport.group
        self.layout = layout_for(originals, group.size, options.mixed_precision.param_dtype)
        self.cut = cut_for(self.layout, group.rank)
        self.params: list[nn.Parameter] = originals
        pieces = list[torch.Tensor](originals)  # of which only those with elements here are read
        for piece in self.cut.own.filled:
            pieces[piece.param] = piece.of(originals[piece.param].detach())
        with _torch.inference_mode(False):
            self.shard: Shard = self.transport.allocate(self.cut, pieces, options.cpu_offload.offload_params)
            if not self.use_orig_params:
                self.params = [FlatParameter(self.shard.local.data, originals[0].requires_grad)]
            self._point_at_shard()
        for param in originals:
            param.grad = None
        _HANDLES.update({id(param): self for param in (*originals, *self.params)})
        self.gradient = Gradient(self.cut, self.params, options, topology)
        #: What construction has compared between the ranks. A call that finds otherwise tells them.
        self.wrapped_dtype, self.wrapped_trainable = self.compute_dtype(), self.trainable()
        self._wrapped_shard_dtype = self.dtype

        #: How many units of this size may be gathered ahead of their turn.
        self.lookahead = self.transport.lookahead(self.cut.own.numel * self.dtype.itemsize)
        self.gather: Gather | None = None
        #: How many running calls, in forward or backward, need the gathered copy.
        self.holders = 0
        self.state = State.SHARDED
        #: Whether the last pass to open the shard was a forward without gradients.
        self.evaluated = False
        #: Whether `offload()` may have left something on the host that belongs on the device.
        self.offloaded = False
        self.changes = Changes(self.params)
        self._shown_version = 0
        # Weak, so that a graph, which holds its handles, does not keep alive a module that holds it.
        self.bindings: Callable[[], Bindings | None] = lambda: None
        self.names = names  #: of the originals, from the outermost unit
        #: One for each original, and a last one for the flat parameter if there is one.
        self.places = [Place(param, index, self.cut, group) for index, param in enumerate(originals)]
        if not self.use_orig_params:
            self.places.append(Place(self.params[0], None, self.cut, group))
        self.audit = Audit()
        self._partly_frozen = False
        #: Whether the program keeps a view of the gathered copy on any rank, as of the last backward.
        self.has_kept_view = False

    def make_stand_ins(self) -> None:
        """Have the parameters stand for the whole ones, which they are not, or no longer."""
        params = self.originals if self.use_orig_params else (*self.originals, *self.params)
        for param, place in zip(params, self.places, strict=True):
            place.key = id(param)
            make_stand_in(param, place, hidden=not self.use_orig_params and place.index is not None)

    # The shard

    @property
    def flat_param(self) -> nn.Parameter:
        """This rank's shard as one parameter. With `use_orig_params` it has no gradient."""
        return FlatParameter(self.shard.local.data, False) if self.use_orig_params else self.params[0]

    @property
    def bound(self) -> bool:
        """Whether the modules show whole weights."""
        bindings = self.bindings()
        return bindings is not None and bindings.shown is not None

    @property
    def summoned(self) -> bool:
        """Whether they show full-precision copies, for the program to read and edit."""
        return self.state in _WHOLE

    def index_of(self, original: torch.Tensor) -> int:
        return next(index for index, each in enumerate(self.originals) if each is original)

    def place_of(self, param: torch.Tensor) -> Place:
        origin = vars(param).get("_origin")  # which a summon takes off
        return origin.place if origin else self.places[self.index_of(param)]

    def compute_dtype(self, full_precision: bool = False) -> torch.dtype:
        low, dtype = self.options.mixed_precision.param_dtype, self.dtype
        return low if low and dtype.is_floating_point and not full_precision else dtype

    def await_backward(self) -> None:
        """A forward with gradients is about to use the handle."""
        if any(map(_STEPS_IN_BACKWARD, map(vars, (self.params[0], *self.originals)))):
            raise RuntimeError(
                f"_apply_optimizer_in_backward would step {self.label} before its gradients are averaged. "
                "Use fsdp_flat.optim.step_in_backward(model, optimizer) instead."
            )
        if self._partly_frozen:
            flags = zip(self.names, map(_REQUIRES_GRAD, self.originals), strict=True)
            name = next(name for name, trains in flags if trains != self.params[0].requires_grad)
            raise ShardedError(
                f"`{name}` cannot be frozen or unfrozen alone, as it is part of a flat parameter. Do that "
                "before wrapping, or to a whole unit, or wrap with use_orig_params=True."
            )
        self.changes.await_backward()

    def has_moved(self) -> bool:
        """Whether the user has put a parameter, or its `.data`, somewhere other than the shard."""
        bindings, first = self.bindings(), self.params[0]
        with _torch.without_torch_function():
            if bindings is not None and not bindings.is_intact():
                self._take_replaced_params(bindings)
                first = self.params[0]
            if bindings is not None and bindings.casts:
                bindings.check_casts(first.dtype)
            return list(map(_ADDRESS, self.params)) != self._addresses or first.dtype != self.dtype

    def pieces(self) -> list[torch.Tensor]:
        """This rank's piece of each original, wherever it lies now. Writing one changes the model."""
        with _torch.without_torch_function():
            if self.has_moved():
                self._check_moved()
            if self.use_orig_params:
                return [param.detach() for param in self.params]
            return self.cut.own.views(self.params[0].detach())

    def piece(self, index: int) -> torch.Tensor:
        """One of `pieces`, unchecked. Call it under `without_torch_function`."""
        if self.use_orig_params:
            return self.params[index].detach()
        piece = self.cut.own.pieces[index]
        return self.params[0].detach()[piece.offset : piece.offset + piece.numel].view(piece.shape)

    def assemble(
        self, pieces: Sequence[torch.Tensor | None], dtype: torch.dtype, action: str
    ) -> contextlib.AbstractContextManager[list[torch.Tensor]]:
        """Join tensors that are cut like the parameters, for the context. All ranks must enter it."""
        if (now := self.params[0].dtype) != self._wrapped_shard_dtype:  # which the ranks then compare
            self.transport.channel.note(f"had cast {self.label} to {now}")
        return self.transport.assemble(pieces, self.cut, dtype, action)

    def adopt(self) -> None:
        """Bring moved parameters back, on the ranks that `Transport.open` has told to.

        They go into a new shard, because the user may have kept the old `.data` to swap back in.
        """
        self._reallocate(self.options.cpu_offload.offload_params)
        self.changes.replace()
        if not self.use_orig_params and (bindings := self.bindings()):
            bindings.describe_as(self.params[0])

    def move(self, to_host: bool) -> None:
        """Put the parameters into a new shard, on the host or the device. All ranks must call it."""
        self._reallocate(to_host)
        self.transport.channel.agree(f"moved {self.label}")  # a backward may read the other shards next

    def _reallocate(self, to_host: bool) -> None:
        with _torch.inference_mode(False), _torch.without_torch_function():
            self.shard = self.transport.allocate(self.cut, self.pieces(), to_host)
            self._point_at_shard()

    def _point_at_shard(self) -> None:
        local = self.shard.local
        self.dtype = local.dtype
        views = self.cut.own.views(local) if self.use_orig_params else [local]
        for param, view in zip(self.params, views, strict=True):
            param.data = view
        for param in self.params if self.transport.group.size > 1 else ():
            vars(param)["_fsdp_flattened"] = True  # FSDP1's mark, on which Prodigy all-reduces its totals
        self._addresses = list(map(_ADDRESS, self.params))

    def _take_replaced_params(self, bindings: Bindings) -> None:
        if not self.use_orig_params and bindings.tidy():
            return
        current: list[Any] = bindings.current()
        for index, param in enumerate(current):
            old = self.originals[index]
            if self.use_orig_params and param is old:
                continue
            is_new = isinstance(param, nn.Parameter) and id(param) not in _HANDLES
            if not (self.use_orig_params and is_new and bindings.is_tied(index)):
                name = f"`{self.names[index]}`" if self.use_orig_params else f"A parameter of {self.label}"
                raise RuntimeError(
                    f"{name} was replaced, tied, untied or removed after wrapping. Do that before "
                    "wrapping, or set its values inside summon_full_params. With use_orig_params=True a "
                    "parameter may be replaced."
                )
            del _HANDLES[id(old)]
            self.originals[index], _HANDLES[id(param)] = param, self
            self.changes.replace(old._version)
            make_plain(old)
            self.make_stand_ins()

    def _check_moved(self) -> None:
        for param, piece in zip(self.params, self.cut.own.pieces, strict=False):
            name = (
                f"`{self.names[piece.param]}`"
                if self.use_orig_params
                else f"the flat parameter of {self.label}"
            )
            shape = piece.shape if self.use_orig_params else self.shard.local.shape
            if (
                self.use_orig_params
                and param.shape != shape
                and param.shape == self.layout.shapes[piece.param]
            ):
                param.data = piece.of(param.data)  # a whole weight was assigned
            if param.shape != shape:
                raise RuntimeError(
                    f"This rank's shard of {name} must keep its shape {tuple(shape)}: {param.shape}. Resize "
                    "parameters before wrapping."
                )
            if param.dtype != self.params[0].dtype:
                raise RuntimeError(
                    f"{name} is now {param.dtype}, while `{self.names[0]}` of the same flat parameter is "
                    f"{self.params[0].dtype}. After wrapping, cast whole units only. Cast parts before "
                    "wrapping."
                )
            if param.device.type != "cpu" and param.device != self.topology.device:
                raise RuntimeError(
                    f"{name} was moved to {param.device} after wrapping, but its unit computes on "
                    f"{self.topology.device}. Move the module before wrapping, or pass device_id."
                )

    # The gathered copy

    def unshard(self, dtype: torch.dtype) -> Gather:
        """Start to gather the flat parameter, unless that has begun."""
        if self.gather is None or self.gather.dtype != dtype:
            self.reshard()
            with _torch.profiler_label("gather", self.label):
                self.gather = self.transport.gather(self.shard, dtype, self.label)
        return self.gather

    def reshard(self) -> None:
        """Give up the gathered copy, if there is one."""
        gather, self.gather = self.gather, None
        if gather is not None:
            gather.release()

    def views(self) -> list[torch.Tensor]:
        """Wait for the gathered copy, and return each original's view of it."""
        assert self.gather is not None
        return self.gather.wait().views(self.cut.whole, self.gather.dtype)

    def leaves(self, trainable: tuple[bool, ...]) -> list[torch.Tensor]:
        """Weights that collect gradients themselves, for code that is recomputed in backward."""
        views = self.views()
        assert self.gather is not None
        bindings = self.bindings()
        # Autocast caches its cast of a leaf unless that is a view, as `as_subclass` makes it.
        return self.gather.buffer.keep(
            (self.cut, self.gather.dtype, trainable, bindings and bindings.classes),
            lambda: [
                torch.Tensor.requires_grad_(view.as_subclass(Weight), flag)
                for view, flag in zip(views, trainable, strict=True)
            ],
        )

    def trainable(self) -> tuple[bool, ...]:
        """For each original, whether it takes a gradient now."""
        if self.use_orig_params:
            with _torch.without_torch_function():
                return tuple(map(_REQUIRES_GRAD, self.params))
        return (self.params[0].requires_grad,) * len(self.originals)

    def set_trainable(self, index: int | None, trains: bool) -> None:
        """Freeze or unfreeze one hidden parameter, or all. The flat parameter follows once they agree."""
        with _torch.without_torch_function():
            for param in self.originals if index is None else [self.originals[index]]:
                param.requires_grad = trains
            self._partly_frozen = any(param.requires_grad != trains for param in self.originals)
            if not self._partly_frozen:
                self.params[0].requires_grad = trains

    def bind(self, weights: Sequence[torch.Tensor]) -> None:
        """Show weights made from the gathered copy in the modules' attributes."""
        if bindings := self.bindings():
            self._shown_version = weights[0]._version
            bindings.show(weights, to_compute=True)

    def unbind(self, check: bool = True) -> RuntimeError | None:
        """Put the attributes at rest. Returns the error to raise if the weights were changed."""
        bindings = self.bindings()
        if bindings is None or bindings.shown is None:
            return None
        changed = check and (
            self.audit.close() or bindings.shown_version() != self._shown_version or not bindings.is_intact()
        )
        bindings.rest()
        return self.write_error() if changed else None

    def write_error(self) -> RuntimeError:
        return RuntimeError(f"A forward modified its own parameters in place, in {self.label}. {WRITE_CURE}")

    def is_viewed(self) -> bool:
        """Whether a tensor of the program's points into a gathered copy that has been given up."""
        return any(find() is not None for find in self.shard.viewed.values())
