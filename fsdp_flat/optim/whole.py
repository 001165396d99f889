"""Runs an optimizer that needs whole tensors: each parameter's update once, on the rank that owns it."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from .._features.clip import check_reduced
from .._params.placeholder import COPY_REFUSAL
from .._runtime.operations import operation
from .._storage.flat_param import handle_of, params_of
from .._storage.unreduced import attach_grad
from ..errors import RankError, ShardedError
from .owners import Seat, Seating, collect, spread
from .trial import check_independent


class WholeOptimizer(Optimizer):
    """`optimizer_class(params, **defaults)` on a sharded model, with the results of the plain one.

    Each parameter has an owner, one of the ranks that hold a piece of it. The owner keeps its state and
    computes its update. A parameter that lies whole on one rank is updated where it lies. One that
    straddles ranks travels to its owner with its gradient, and its new pieces travel back.

    Build it after wrapping with `use_orig_params=True`. All ranks must construct it, add groups and
    step together. The class must update each parameter by that parameter's values, gradient and state
    alone, which a trial on small tensors checks.
    """

    accepts_shards = True

    def __init__(self, optimizer_class: Callable[..., Optimizer], params: ParamsT, **defaults: Any) -> None:
        if not callable(optimizer_class):
            raise TypeError(
                "WholeOptimizer takes an optimizer's class and then the parameters, as in "
                f"WholeOptimizer(torch.optim.Muon, params, lr=0.02), not a {type(optimizer_class).__name__}."
            )
        self._build = functools.partial(optimizer_class, **defaults)
        self._seating = Seating()
        self._seats: dict[torch.Tensor, Seat] = {}
        #: What the inner optimizer takes for this rank's parameters. They have memory only while it runs.
        self._stand_ins: dict[Seat, nn.Parameter] = {}
        self._inner: Optimizer | None = None
        super().__init__(params, {})
        with self._on_owners("built an optimizer", self._seat(self.param_groups)):
            self._inner = self._build([self._inner_group(each) for each in self.param_groups])
            _check_no_closure(self._inner)
            self._check_independent(self.param_groups)
        self.defaults = self._inner.defaults

    def owner_of(self, param: torch.Tensor) -> int:
        """The rank, in the group that shards `param`, whose `state[param]` is that of the whole tensor."""
        return self._seats[param].owner

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As for any optimizer. All ranks must call it."""
        super().add_param_group(param_group)
        if self._inner is not None:
            try:
                with self._on_owners("added a parameter group", self._seat([param_group])):
                    self._inner.add_param_group(self._inner_group(param_group))
                    self._check_independent([param_group])
            except Exception:
                for param in self.param_groups.pop()["params"]:
                    self._stand_ins.pop(self._seats.pop(param, None), None)  # type: ignore[arg-type]
                del self._inner.param_groups[len(self.param_groups) :]
                raise

    @operation("optimizer.step()")
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Update the parameters that have a gradient. All ranks must call it."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        inner = self._inner
        assert inner is not None
        seats = [seat for seat in self._all_seats() if seat.param.grad is not None]
        # Schedulers write to our groups, and loading replaces them and the state.
        for ours, theirs in zip(self.param_groups, inner.param_groups, strict=True):
            theirs.update(_options(ours))
        for seat, stand_in in self._stand_ins.items():
            inner.state[stand_in] = self.state.get(seat.param, {})
        with torch.no_grad():
            with self._on_owners("stepped an optimizer", seats):
                gradients: dict[Seat, Any] = {seat: seat.param.grad for seat in seats}
                for seat, gradient in collect(gradients, "sent the gradients").items():
                    attach_grad(self._stand_ins[seat], gradient)
                inner.step()
                updated = {seat: self._stand_ins[seat].data for seat in seats if seat.mine}
            spread(updated, {seat: seat.param for seat in seats}, "sent back the new values")
        for seat in seats:
            # An entry on every rank: libraries tell by an empty `state` that an optimizer has yet to step.
            self.state.setdefault(seat.param, {})
            torch.autograd.graph.increment_version(seat.param)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """This rank's part of the state. `optim_state_dict` on the wrapper gives the whole."""
        return super().state_dict() | {"owned": self._owned()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take this rank's own `state_dict()`, or the result of `optim_state_dict_to_load`."""
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        owned = self._owned()
        filled = {index for index, key in enumerate(keys) if state_dict["state"].get(key)}
        if state_dict.get("owned", owned) != owned or not filled <= set(owned):
            raise ValueError(
                "This state dict is not of the parameters that this rank updates: it comes from another "
                "rank, another number of ranks or an unsharded model. Save with optim_state_dict, and load "
                "through optim_state_dict_to_load."
            )
        super().load_state_dict(state_dict)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise ShardedError(COPY_REFUSAL)

    def _all_seats(self) -> list[Seat]:
        params = params_of(self)
        if len(params) != len(self._seats) or any(
            a is not b for a, b in zip(params, self._seats, strict=True)
        ):
            raise RuntimeError(
                "The parameters in param_groups were changed, but each has an owner by now. Use "
                "add_param_group, or build a new optimizer."
            )
        return list(self._seats.values())

    def _owned(self) -> list[int]:
        return [index for index, seat in enumerate(self._all_seats()) if seat.mine]

    def _seat(self, groups: list[dict[str, Any]]) -> list[Seat]:
        seats = [seat for group in groups for seat in self._seating.seat(group["params"])]
        for seat in seats:
            self._seats[seat.param] = seat
            if seat.mine:
                self._stand_ins[seat] = nn.Parameter(seat.param.new_empty(0), seat.param.requires_grad)
                vars(self._stand_ins[seat]).update(vars(seat.param))  # tags that an optimizer may read
        return seats

    def _inner_group(self, group: dict[str, Any]) -> dict[str, Any]:
        seats = map(self._seats.__getitem__, group["params"])
        return _options(group) | {"params": [self._stand_ins[seat] for seat in seats if seat.mine]}

    def _check_independent(self, groups: list[dict[str, Any]]) -> None:
        samples = []
        for group in groups:
            seats = [self._seats[param] for param in group["params"] if param.is_floating_point()]
            samples += [(_options(group), seat) for seat in seats if all(seat.shape)][:1]
        if samples and any(
            seat.handle and seat.handle.layout.world_size > 1 for seat in self._seats.values()
        ):
            check_independent(self._build, samples, type(self._inner).__name__)

    @contextlib.contextmanager
    def _on_owners(self, action: str, seats: list[Seat]) -> Iterator[None]:
        """Give the stand-ins their whole values for the context, and keep what the inner optimizer did."""
        for seat in seats:
            _check_seat(seat)
        wholes = collect({seat: seat.param.detach() for seat in seats}, f"{action}, and sent the values")
        for seat, whole in wholes.items():
            self._stand_ins[seat].data = whole
        try:
            yield
        except RankError:
            raise
        except Exception as error:
            self._compare(action, f"{type(error).__name__}: {error}")
            raise
        finally:
            for seat, whole in wholes.items():
                stand_in = self._stand_ins[seat]
                stand_in.grad, stand_in.data = None, whole.new_empty(()).expand(whole.shape)
        self._compare(action, None)
        assert self._inner is not None
        for ours, theirs in zip(self.param_groups, self._inner.param_groups, strict=True):
            ours.update(_options(theirs))
        for seat in wholes:
            if state := self._inner.state.get(self._stand_ins[seat]):
                self.state[seat.param] = state

    def _compare(self, action: str, failure: str | None) -> None:
        """Fail on all ranks if one has failed, or if their settings have drifted apart."""
        groups = self._inner.param_groups if self._inner else []
        numbers = repr([sorted((k, v) for k, v in each.items() if isinstance(v, float)) for each in groups])
        handles = [seat.handle for seat in self._seats.values() if seat.handle is not None]
        for group in dict.fromkeys(handle.transport.group for handle in handles):
            said = group.channel.agree(action, value=(failure, numbers)).values
            for (theirs, _), ranks in said.items():
                if theirs is not None and failure is None:
                    raise RuntimeError(f"The optimizer failed on {group.channel.name_ranks(ranks)}: {theirs}")
            if len(said) > 1 and failure is None:
                raise RuntimeError(
                    f"The numbers in param_groups differ between ranks: {' and '.join(n for _, n in said)}. "
                    "Give all ranks the same settings, and a scheduler the same metric. An optimizer that "
                    "derives them from all parameters together cannot be split among ranks."
                )


class Muon(WholeOptimizer):
    """`torch.optim.Muon`, with its arguments, for a sharded model."""

    def __init__(self, params: ParamsT, lr: float = 1e-3, **defaults: Any) -> None:
        super().__init__(torch.optim.Muon, params, lr=lr, **defaults)


class Adafactor(WholeOptimizer):
    """`torch.optim.Adafactor`, with its arguments, for a sharded model."""

    def __init__(self, params: ParamsT, lr: float = 1e-2, **defaults: Any) -> None:
        super().__init__(torch.optim.Adafactor, params, lr=lr, **defaults)


def _options(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _check_seat(seat: Seat) -> None:
    if handle_of(seat.param) is not seat.handle:
        raise RuntimeError(
            "This optimizer was built before the model was wrapped, or one of its parameters has been "
            "replaced. It needs to know where the pieces lie, so build it afterwards."
        )
    if seat.handle is not None and seat.handle.summoned:
        check_reduced(seat.handle, seat.param, "An optimizer of whole tensors")


def _check_no_closure(optimizer: Optimizer) -> None:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ValueError(
            f"{type(optimizer).__name__} evaluates the model during its step, and moves all parameters as "
            "one vector, so its work cannot be split among ranks by parameter."
        )
