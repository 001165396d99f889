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

from .._base import _torch
from .._features.clip import check_reduced
from .._params.place import COPY_REFUSAL
from .._runtime.operations import operation
from .._storage.flat_param import handle_of, params_of
from .._storage.unreduced import attach_grad
from ..errors import RankError, ShardedError
from .owners import Assignment, Owners, collect, spread
from .trial import check_independent, samples_of, with_tags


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
        self._owners = Owners()
        self._assignments: dict[torch.Tensor, Assignment] = {}
        #: What the inner optimizer takes for this rank's parameters. They have memory only while it runs.
        self._stand_ins: dict[Assignment, nn.Parameter] = {}
        self._inner: Optimizer | None = None
        super().__init__(params, {})
        with self._on_owners("built an optimizer", self._assign(self.param_groups)):
            self._inner = self._build([self._inner_group(each) for each in self.param_groups])
            _check_no_closure(self._inner)
            self._check_independent(self.param_groups)
        self.defaults = self._inner.defaults

    def owner_of(self, param: torch.Tensor) -> int:
        """The rank, in the group that shards `param`, whose `state[param]` is that of the whole tensor."""
        return self._assignments[param].owner

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As for any optimizer. All ranks must call it."""
        super().add_param_group(param_group)
        if self._inner is not None:
            try:
                with self._on_owners("added a parameter group", self._assign([param_group])):
                    self._inner.add_param_group(self._inner_group(param_group))
                    self._check_independent([param_group])
            except Exception:
                for param in self.param_groups.pop()["params"]:
                    self._stand_ins.pop(self._assignments.pop(param, None), None)  # type: ignore[arg-type]
                del self._inner.param_groups[len(self.param_groups) :]
                raise

    @operation("optimizer.step()")
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Update the parameters that have a gradient. All ranks must call it."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        inner = self._inner
        assert inner is not None
        assignments = self._with_gradients()
        # Schedulers write to our groups, and loading replaces them and the state.
        for ours, theirs in zip(self.param_groups, inner.param_groups, strict=True):
            theirs.update(_options(ours))
        for assignment, stand_in in self._stand_ins.items():
            inner.state[stand_in] = self.state.get(assignment.param, {})
        with torch.no_grad():
            with self._on_owners("stepped an optimizer", assignments):
                gradients: dict[Assignment, Any] = {
                    assignment: torch.empty_like(assignment.param)
                    if assignment.param.grad is None
                    else assignment.param.grad
                    for assignment in assignments
                }
                for assignment, gradient in collect(gradients, "sent the gradients").items():
                    attach_grad(self._stand_ins[assignment], gradient)
                inner.step()
                updated = {
                    assignment: self._stand_ins[assignment].data
                    for assignment in assignments
                    if assignment.mine
                }
            spread(
                updated,
                {assignment: assignment.param for assignment in assignments},
                "sent back the new values",
            )
        for assignment in assignments:
            # An entry on every rank: libraries tell by an empty `state` that an optimizer has yet to step.
            self.state.setdefault(assignment.param, {})
            torch.autograd.graph.increment_version(assignment.param)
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

    def _all_assignments(self) -> list[Assignment]:
        params = params_of(self)
        if len(params) != len(self._assignments) or any(
            a is not b for a, b in zip(params, self._assignments, strict=True)
        ):
            raise RuntimeError(
                "The parameters in param_groups were changed, but each has an owner by now. Use "
                "add_param_group, or build a new optimizer."
            )
        return list(self._assignments.values())

    def _with_gradients(self) -> list[Assignment]:
        """On any rank, as an empty piece has none."""
        assignments = self._all_assignments()
        bits = sum(1 << at for at, assignment in enumerate(assignments) if assignment.param.grad is not None)
        for group in dict.fromkeys(
            assignment.handle.transport.group for assignment in assignments if assignment.handle
        ):
            mine = sum(
                1 << at for at, s in enumerate(assignments) if s.handle and s.handle.transport.group is group
            )
            bits |= group.channel.agree("stepped an optimizer of whole tensors", bits=bits & mine).bits
        lacking = (
            assignment
            for at, assignment in enumerate(assignments)
            if bits >> at & 1 and assignment.param.grad is None
        )
        if assignment := next((each for each in lacking if each.param.numel()), None):
            raise RuntimeError(
                f"`{assignment.name}` has a gradient on other ranks, but not on rank {assignment.rank}."
            )
        return [assignment for at, assignment in enumerate(assignments) if bits >> at & 1]

    def _owned(self) -> list[int]:
        return [index for index, assignment in enumerate(self._all_assignments()) if assignment.mine]

    def _assign(self, groups: list[dict[str, Any]]) -> list[Assignment]:
        assignments = [assignment for group in groups for assignment in self._owners.assign(group["params"])]
        for assignment in assignments:
            self._assignments[assignment.param] = assignment
            if assignment.mine:
                self._stand_ins[assignment] = with_tags(assignment.param.new_empty(0), assignment.param)
        return assignments

    def _inner_group(self, group: dict[str, Any]) -> dict[str, Any]:
        assignments = map(self._assignments.__getitem__, group["params"])
        return _options(group) | {
            "params": [self._stand_ins[assignment] for assignment in assignments if assignment.mine]
        }

    def _check_independent(self, groups: list[dict[str, Any]]) -> None:
        samples = samples_of(groups)
        if samples and any(
            assignment.handle and assignment.handle.layout.world_size > 1
            for assignment in self._assignments.values()
        ):
            check_independent(self._build, samples, type(self._inner).__name__)

    @contextlib.contextmanager
    def _on_owners(self, action: str, assignments: list[Assignment]) -> Iterator[None]:
        """Give the stand-ins their whole values for the context, and keep what the inner optimizer did."""
        for assignment in assignments:
            _check_assignment(assignment)
        wholes = collect(
            {assignment: _piece(assignment.param) for assignment in assignments},
            f"{action}, and sent the values",
        )
        for assignment, whole in wholes.items():
            self._stand_ins[assignment].data = whole
        try:
            yield
        except RankError:
            raise
        except Exception as error:
            self._compare(action, f"{type(error).__name__}: {error}")
            raise
        finally:
            for assignment, whole in wholes.items():
                stand_in = self._stand_ins[assignment]
                stand_in.grad, stand_in.data = None, whole.new_empty(()).expand(whole.shape)
        self._compare(action, None)
        assert self._inner is not None
        for ours, theirs in zip(self.param_groups, self._inner.param_groups, strict=True):
            ours.update(_options(theirs))
        for assignment in wholes:
            if state := self._inner.state.get(self._stand_ins[assignment]):
                self.state[assignment.param] = state

    def _compare(self, action: str, failure: str | None) -> None:
        """Fail on all ranks if one has failed, or if their settings have drifted apart."""
        groups = self._inner.param_groups if self._inner else []
        numbers = repr([sorted((k, v) for k, v in each.items() if isinstance(v, float)) for each in groups])
        handles = [
            assignment.handle for assignment in self._assignments.values() if assignment.handle is not None
        ]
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


def _piece(param: torch.Tensor) -> torch.Tensor:
    with _torch.without_torch_function():
        return param.detach()


def _options(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _check_assignment(assignment: Assignment) -> None:
    if handle_of(assignment.param) is not assignment.handle:
        raise RuntimeError(
            "This optimizer was built before the model was wrapped, or one of its parameters has been "
            "replaced. It needs to know where the pieces lie, so build it afterwards."
        )
    if assignment.handle is not None and assignment.handle.summoned:
        check_reduced(assignment.handle, assignment.param, "An optimizer of whole tensors")


def _check_no_closure(optimizer: Optimizer) -> None:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise ValueError(
            f"{type(optimizer).__name__} evaluates the model during its step, and moves all parameters as "
            "one vector, so its work cannot be split among ranks by parameter."
        )
