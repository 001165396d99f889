"""Where a sharded parameter lies, and what the layers above must provide to reach the rest of it."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from .._base import _torch
from .._base.layout import Cut, Shape
from .._comm import Group
from ..errors import ShardedError

CURE = "Do that inside `with FullyShardedDataParallel.summon_full_params(model):` on all ranks."
WRITE_CURE = (
    "The change would reach only this rank's copy, and be lost. Change parameters between steps, "
    "or inside summon_full_params."
)
COPY_REFUSAL = (
    "A sharded model cannot be deep-copied or pickled, as this rank holds only its shards. Use "
    "state_dict() and load_state_dict() on the wrapper, or copy the module before you wrap it."
)
#: By id, the parameters that an optimizer's step has as plain ones, and their usual classes.
IN_STEP: dict[int, tuple[torch.Tensor, type]] = {}
#: The optimizers that have taken a step. Their state consists of plain pieces.
OPTIMIZERS: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()


class Context(Enum):
    """What the calling thread is doing, which decides what a sharded parameter stands for."""

    #: Reductions and counts cover this rank's piece, as in FSDP1.
    BETWEEN_STEPS = auto()
    #: A method that was called on the wrapper with no tensor. It reads and edits whole weights.
    METHOD = auto()
    #: A forward, a recomputation or an `autograd.Function`. It reads whole weights.
    FORWARD = auto()


class Access(Protocol):
    """The runtime's service to the parameters of one handle."""

    #: The `FlatParamHandle`.
    handle: Any

    def context(self, index: int | None) -> Context: ...

    def weights(self, full_precision: bool | None = None) -> Sequence[torch.Tensor]:
        """The whole weights, with a graph that averages their gradients. All ranks must call it."""

    def together(self, exchange: Callable[[], Any]) -> Any:
        """Run something that talks to the other ranks."""

    def average(self, index: int, grad: torch.Tensor | None) -> None:
        """In a backward, average a whole gradient that came by another way than through `weights`."""

    def expect_gradient(self) -> None:
        """The running backward is about to give a piece a gradient directly, from a penalty on it."""


class Place:
    """One parameter of a handle, or with no `index` its flat parameter."""

    def __init__(self, param: torch.Tensor, index: int | None, cut: Cut, group: Group) -> None:
        self.index, self.cut, self.group = index, cut, group
        #: The parameter's id, which is also its hash.
        self.key = id(param)
        self.piece = None if index is None else cut.own.pieces[index]
        self.shape = torch.Size((cut.own.numel,) if index is None else cut.layout.shapes[index])
        # Weak, because a graph holds the parameter, and a module may hold the graph.
        self.find_access: Callable[[], Access | None] = lambda: None
        #: Finds whatever judges the optimizer's step that is under way.
        self.watch: Callable[[], Any] = lambda: None
        #: By id, the stand-ins that share the piece's memory.
        self.aliases: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def connect(self, access: Access) -> None:
        self.find_access = weakref.ref(access)

    @property
    def access(self) -> Access:
        if (access := self.find_access()) is None:
            raise ShardedError("This is a piece of a sharded parameter whose model no longer exists.")
        return access

    @property
    def name(self) -> str:
        handle = self.access.handle
        return (
            f"the flat parameter of {handle.label}" if self.index is None else f"`{handle.names[self.index]}`"
        )

    def context(self) -> Context:
        access = self.find_access()
        return Context.BETWEEN_STEPS if access is None else access.context(self.index)

    @functools.cached_property
    def cuts(self) -> Hashable:
        """Equal for two parameters whose pieces match on every rank."""
        layout = self.cut.layout
        parts = layout if self.index is None else tuple(layout.parts(self.index).items())
        return self.group if self.group.size > 1 else None, parts

    @functools.cached_property
    def is_whole_somewhere(self) -> bool:
        return self.index is not None and len(self.cut.layout.parts(self.index)) == 1

    def piece_of(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's elements of a tensor with as many as the parameter has."""
        assert self.piece is not None
        return self.piece.of(whole.reshape(self.shape))

    def spread(self, piece: torch.Tensor, device: torch.device) -> torch.Tensor:
        """A new tensor of the parameter's shape, with zeros for the other ranks' elements."""
        with _torch.inference_mode(False):
            whole = torch.zeros(self.shape, dtype=piece.dtype, device=device)
            (mine := self.piece_of(whole)).copy_(piece.detach().reshape(mine.shape))
        return whole

    def join(self, piece: torch.Tensor) -> torch.Tensor:
        """A new whole tensor, from each rank's piece of it. All ranks must call it."""
        whole = self.spread(piece, self.group.device if self.group.size > 1 else piece.device)
        # All but one rank's bytes are zero, so their sum is exact for any dtype.
        action, data = f"needed all of {self.name} ({piece.dtype})", whole.view(-1).view(torch.uint8)
        self.access.together(lambda: self.group.run(action, dist.all_reduce, data))
        with _torch.inference_mode(False):
            return whole.to(piece.device)

    def has_as_piece(self, tensor: torch.Tensor) -> bool:
        """Whether a plain tensor is known to be cut like this parameter, as an optimizer's are."""
        param = self.access.handle.originals[self.index]
        states = [optimizer.state.get(param) for optimizer in OPTIMIZERS]
        values = [each for state in states if isinstance(state, dict) for each in state.values()]
        return self.key in IN_STEP or any(each is tensor for each in values)

    def on_any_rank(self, flag: bool) -> bool:
        action = f"combined {self.name} with a plain tensor (if that is a piece, use `to_local()`)"
        return bool(self.access.together(lambda: self.group.channel.agree(action, bits=flag).bits))


class Role(Enum):
    """How a tensor is related to a sharded parameter."""

    PARAMETER = auto()
    #: Shares the piece's memory, as `.data` does.
    ALIAS = auto()
    #: Stands for a view of the whole, such as a row. Its own memory is out of date.
    VIEW = auto()
    #: Was computed from pieces, element by element.
    DERIVED = auto()
    #: The piece's gradient, or what was computed from that. A rank with an empty piece has none, so the
    #: ranks cannot gather it together.
    GRADIENT = auto()


class Origin(NamedTuple):
    """What a stand-in stands for."""

    place: Place
    role: Role
    #: Whether it counts and reduces the whole tensor, even between steps.
    acts_whole: bool = False
    flattened: bool = False
    #: Of a view: its shape, strides and offset. Of a derived tensor in a graph: the call that made it.
    recipe: Any = None
    #: Of a view of a derived tensor: that tensor.
    base: Any = None

    @property
    def shape(self) -> Shape:
        if self.role is Role.VIEW:
            return self.recipe[0]
        return torch.Size([self.place.shape.numel()]) if self.flattened else self.place.shape


class Sharded:
    """The base of all stand-ins. The classes themselves are in `stand_in`."""

    _origin: Origin

    def _mark(self, tensor: torch.Tensor, origin: Origin) -> Any:
        """Make a stand-in of a result, in place."""
        raise NotImplementedError


def is_hidden(tensor: Any) -> bool:
    """Whether it is a parameter that a flat parameter has replaced, which has no values of its own."""
    return tensor._origin.role is Role.PARAMETER and tensor._origin.acts_whole


def local_of(tensor: Any) -> torch.Tensor:
    """The tensor that holds a stand-in's piece. Call it under `without_torch_function`."""
    if is_hidden(tensor):
        place = tensor._origin.place
        return place.access.handle.piece(place.index)
    return tensor
