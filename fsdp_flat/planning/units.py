"""A model's units and flat parameters, found by the code that wrapping uses."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .._base.layout import Layout
from .._construction.selection import full_precision_classes, select_units
from .._construction.survey import Claim, named_modules, survey
from .._runtime.unit import wrappers_in
from .._storage.flat_param import layout_for
from ..api import BackwardPrefetch, CPUOffload, MixedPrecision, ShardingStrategy, expect


@dataclass(frozen=True)
class Settings:
    """The options of a unit that bear on memory or traffic."""

    #: Set if the policy gives the unit a strategy of its own.
    strategy: ShardingStrategy | None
    precision: MixedPrecision
    offloaded: bool
    backward_prefetch: BackwardPrefetch | None
    #: How many units more than the least are gathered ahead in forward.
    further_ahead: int

    @classmethod
    def of(cls, given: dict[str, Any]) -> "Settings":
        def get(name: str, kind: type) -> Any:
            return None if given[name] is None else expect(name, given[name], kind)

        return cls(
            get("sharding_strategy", ShardingStrategy),
            get("mixed_precision", MixedPrecision) or MixedPrecision(),
            (get("cpu_offload", CPUOffload) or CPUOffload()).offload_params,
            get("backward_prefetch", BackwardPrefetch),
            bool(given["forward_prefetch"]) + (not given["limit_all_gathers"]),
        )


@dataclass(eq=False)
class Flat:
    """A flat parameter, before it is cut for any number of ranks."""

    params: list[nn.Parameter]
    settings: Settings
    #: The elements of the largest parameter that several modules share.
    tied: int

    @classmethod
    def of(cls, claims: list[Claim], settings: Settings) -> "Flat":
        tied = max((claim.param.numel() for claim in claims if len(claim.slots) > 1), default=0)
        return cls([claim.param for claim in claims], settings, tied)

    def layout(self, world_size: int) -> Layout:
        return layout_for(self.params, world_size, self.settings.precision.param_dtype)

    def itemsize(self, *wanted: torch.dtype | None) -> int:
        """The bytes of an element in the first dtype that is set, or else in its own."""
        own = self.params[0].dtype
        return next(filter(None, wanted), own).itemsize if own.is_floating_point else own.itemsize


@dataclass(eq=False)
class Node:
    """A unit."""

    name: str
    kind: str
    settings: Settings
    own: list[Flat]
    #: What a call needs: its own flat parameters, and those that hold a weight tied to one here.
    flats: list[Flat] = field(default_factory=list)
    children: list["Node"] = field(default_factory=list)


def find_units(
    model: nn.Module,
    policy: object,
    arguments: dict[str, Any],
    ignored: tuple[set[nn.Module], set[nn.Parameter]],
) -> list[Node]:
    """The units in the order in which the model lists them, so the root first."""
    if wrappers_in(model):
        raise ValueError(
            "The model is already wrapped. Plan the plain model, which may be on the meta device."
        )
    for name, param in model.named_parameters():
        if isinstance(param, nn.parameter.UninitializedParameter):
            raise ValueError(f"`{name}` belongs to a lazy module. Run one forward before planning.")
    exempt = full_precision_classes(Settings.of(arguments).precision)
    selected = {} if policy is None else select_units(model, policy, *ignored, arguments, always=exempt)
    nodes: dict[nn.Module, Node] = {}
    flat_of: dict[int, Flat] = {}
    for unit in survey(model, selected, *ignored):
        given = arguments | selected.get(unit.module, {})
        island = unit.module is not model and isinstance(unit.module, exempt)
        settings = Settings.of(given | {"mixed_precision": None} if island else given)
        own = [Flat.of(claims, settings) for claims in unit.flat_params()]
        flat_of.update({id(param): flat for flat in own for param in flat.params})
        node = nodes[unit.module] = Node(unit.name, type(unit.module).__name__, settings, own)
        node.flats = list(dict.fromkeys([*own, *(flat_of[id(claim.param)] for claim in unit.borrowed)]))
        node.children = [nodes[parent._modules[name]] for parent, name in unit.inner]  # type: ignore[index]
    ordered = [nodes[module] for _, module in named_modules(model) if module in nodes]
    place = {node: index for index, node in enumerate(ordered)}
    for node in ordered:
        node.children.sort(key=place.__getitem__)
    return ordered
