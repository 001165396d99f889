"""A model's units and flat parameters, found by the code that wrapping uses."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .._base.layout import Layout
from .._comm.options import Options
from .._construction.selection import full_precision_classes, select_units
from .._construction.survey import Claim, named_modules, survey
from .._runtime.unit import wrappers_in
from .._storage.flat_param import layout_for


@dataclass(eq=False)
class Flat:
    """A flat parameter, before it is cut for any number of ranks."""

    params: list[nn.Parameter]
    #: The elements of the largest parameter that several modules share.
    tied: int

    @classmethod
    def of(cls, claims: list[Claim]) -> "Flat":
        tied = max((claim.param.numel() for claim in claims if len(claim.slots) > 1), default=0)
        return cls([claim.param for claim in claims], tied)

    def itemsize(self, *wanted: torch.dtype | None) -> int:
        """The bytes of an element in the first dtype that is set, or else in its own."""
        own = self.params[0].dtype
        return next(filter(None, wanted), own).itemsize if own.is_floating_point else own.itemsize


@dataclass(eq=False)
class Node:
    """A unit."""

    name: str
    kind: str
    options: Options
    #: Whether the policy has given it a strategy, which then holds whatever the model's is.
    own_strategy: bool
    own: list[Flat]
    #: What a call needs: its own flat parameters, and those that hold a weight tied to one here.
    flats: list[Flat] = field(default_factory=list)
    children: list["Node"] = field(default_factory=list)

    def layout(self, flat: Flat, world_size: int) -> Layout:
        return layout_for(flat.params, world_size, self.options.mixed_precision.param_dtype)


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
    root = Options.resolve(arguments)
    exempt = full_precision_classes(root.mixed_precision)
    selected = {} if policy is None else select_units(model, policy, *ignored, arguments, always=exempt)
    nodes: dict[nn.Module, Node] = {}
    flat_of: dict[int, Flat] = {}
    for unit in survey(model, selected, *ignored):
        given = selected.get(unit.module, arguments)
        options = root.for_unit(
            arguments, given, unit.module is not model and isinstance(unit.module, exempt)
        )
        own = list(map(Flat.of, unit.flat_params()))
        flat_of.update({id(param): flat for flat in own for param in flat.params})
        node = nodes[unit.module] = Node(
            unit.name, type(unit.module).__name__, options, given["sharding_strategy"] is not None, own
        )
        node.flats = list(dict.fromkeys([*own, *(flat_of[id(claim.param)] for claim in unit.borrowed)]))
        node.children = [nodes[parent._modules[name]] for parent, name in unit.inner]  # type: ignore[index]
    ordered = [nodes[module] for _, module in named_modules(model) if module in nodes]
    place = {node: index for index, node in enumerate(ordered)}
    for node in ordered:
        node.children.sort(key=place.__getitem__)
    return ordered
