"""A unit: a wrapped module, and the handles that are gathered and released with it."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .._comm.options import Options
from .._comm.topology import Topology
from .._storage.flat_param import FlatParamHandle
from .._storage.gradient import Gradient
from .additions import Additions
from .precision import Buffers
from .schedule import forward_lookahead

#: The wrapper's name for its module, which other libraries look for.
WRAPPED = "_fsdp_wrapped_module"
#: A handle is audited at most once in this many forwards, as that reads its weights twice.
_AUDIT_PERIOD = 8


class Unit:
    def __init__(
        self,
        module: nn.Module,
        options: Options,
        topology: Topology,
        own: list[FlatParamHandle],
        borrowed: list[FlatParamHandle],
        children: list["Unit"],
        buffers: Buffers,
        ignored: tuple[set[nn.Module], set[nn.Parameter]],
    ) -> None:
        self.module, self.options, self.topology, self.buffers = module, options, topology, buffers
        self.ignored = ignored
        self.is_root = True
        self.label = ""
        self._successors: dict[bool, tuple[weakref.ref[Unit], int]] = {}
        self.own: list[FlatParamHandle] = []
        #: What a call needs: its own handles, and other units' that hold a weight tied to one here.
        self.handles: list[FlatParamHandle] = []
        self.extend(own, borrowed, children)

    def extend(
        self, own: list[FlatParamHandle], borrowed: list[FlatParamHandle], children: list["Unit"]
    ) -> None:
        """Take more handles, as for parameters that were added after wrapping. `children` are all of them."""
        module, options = self.module, self.options
        self.own, self.children = self.own + own, children
        self.handles = self.handles + own + borrowed
        #: The handles of this unit and of all units inside it.
        self.family: list[FlatParamHandle] = list(
            dict.fromkeys([*self.handles, *(h for child in children for h in child.family)])
        )
        Gradient.choose_releasing([handle.gradient for handle in self.family])
        #: How many units' gathers may run ahead of a forward.
        self.lookahead = forward_lookahead(options, self.handles)
        #: Handles hold their bindings weakly.
        self.bindings: list[Any] = [handle.bindings() for handle in self.handles]
        self.additions = Additions(module)
        self.last_lent: object = None
        self._units: list[Unit] = [each for child in children for each in (child, *child._units)]
        self._forwards = 0
        for child in children:
            child.is_root = False

    def begin_forward(self) -> FlatParamHandle | None:
        """Before an outermost call. Returns the handle to audit: each in turn, for ever."""
        for unit in self, *self._units:
            unit.last_lent = None
            if torch.is_grad_enabled() and not any(handle.summoned for handle in unit.handles):
                unit.additions.look(unit.label)
        turn, self._forwards = self._forwards % max(len(self.family), _AUDIT_PERIOD), self._forwards + 1
        return self.family[turn] if turn < len(self.family) else None

    def successor(self, recomputing: bool) -> "Unit | None":
        """The unit that ran after this one last time."""
        unit, epoch = self._successors.get(recomputing, (None, None))
        # Ranks that were out of step have learnt different orders, and must prefetch alike.
        return unit() if unit and epoch == self.topology.shards.channel.epoch else None

    def learn_successor(self, recomputing: bool, unit: "Unit | None") -> None:
        if unit is None:
            self._successors.pop(recomputing, None)
        else:
            self._successors[recomputing] = weakref.ref(unit), self.topology.shards.channel.epoch

    @property
    def full_precision(self) -> bool:
        """Whether mixed precision is off for now."""
        return self.options.full_precision_in_eval and not self.module.training


class UnitModule(nn.Module):
    """The base of the wrapper, by which the layers below it find units in a model."""

    _unit: Unit
    _fsdp_wrapped_module: nn.Module


def modules_in(module: nn.Module) -> Iterable[nn.Module]:
    """As `module.modules()`, in a third of the time, because it builds no names."""
    found: dict[nn.Module, None] = {}
    stack: list[nn.Module | None] = [module]
    while stack:
        if (each := stack.pop()) is not None and each not in found:
            found[each] = None
            if each._modules:
                stack += reversed(each._modules.values())
    return found


def wrappers_in(module: nn.Module) -> list[UnitModule]:
    """All wrappers under `module`, itself included, outer ones first."""
    return [each for each in modules_in(module) if isinstance(each, UnitModule)]


def units_in(module: nn.Module) -> list[Unit]:
    return [wrapper._unit for wrapper in wrappers_in(module)]


def handles_of(units: list[Unit]) -> list[FlatParamHandle]:
    """Each handle that these units use, once."""
    return list(dict.fromkeys(handle for unit in units for handle in unit.handles))
