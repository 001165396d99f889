"""A plan, and how it is printed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..api import ShardingStrategy
from .estimate import Cluster, Estimate
from .units import Node


@dataclass(frozen=True)
class PlannedUnit:
    """A unit when all ranks shard it. Sizes are in elements, and a tied weight counts in one unit."""

    name: str  #: empty for the root
    kind: str
    numel: int
    trainable: int
    padding: int

    @classmethod
    def of(cls, node: Node, world_size: int) -> "PlannedUnit":
        params = [param for flat in node.own for param in flat.params]
        return cls(
            node.name,
            node.kind,
            sum(param.numel() for param in params),
            sum(param.numel() for param in params if param.requires_grad),
            sum(node.layout(flat, world_size).padding for flat in node.own),
        )


@dataclass(frozen=True, repr=False)
class Plan:
    cluster: Cluster
    units: tuple[PlannedUnit, ...]
    strategies: dict[ShardingStrategy, Estimate]

    def __repr__(self) -> str:
        cluster, numel = self.cluster, sum(unit.numel for unit in self.units)
        heading = (
            f"{numel:,} parameters in {len(self.units):,} unit{'s' * (len(self.units) > 1)}, on "
            f"{cluster.world_size:,} {cluster.device} rank{'s' * (cluster.world_size > 1)} "
            f"({cluster.ranks_per_host} a host)"
        )
        return "\n\n".join([heading, self._unit_table(), self._strategy_table()])

    def _unit_table(self) -> str:
        alike: dict[tuple[str, str, int, int, int], list[str]] = {}
        for unit in self.units:
            pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", unit.name)
            alike.setdefault((pattern, unit.kind, unit.numel, unit.trainable, unit.padding), []).append(
                unit.name
            )
        rows = [["unit", "count", "parameters", "trainable", "padding"]]
        for (pattern, kind, *sizes), names in alike.items():
            name = pattern if len(names) > 1 else names[0] or "root"
            rows.append([f"{name} ({kind})", *(f"{number:,}" for number in (len(names), *sizes))])
        return _table(rows)

    def _strategy_table(self) -> str:
        estimates = self.strategies.values()
        fields = {
            "parameters": "parameters",
            "gradients": "gradients",
            "optimizer state": "optimizer_state",
            "buffers": "buffers",
            **({"of these, on the host": "offloaded"} if any(each.offloaded for each in estimates) else {}),
            "held between steps": "held",
            "peak, activations aside": "peak",
            "sent in a step": "traffic",
        }
        return _table(
            [
                ["each rank", *(strategy.name for strategy in self.strategies)],
                *(
                    [label, *(_size(getattr(each, name)) for each in estimates)]
                    for label, name in fields.items()
                ),
                ["transport", *(each.transport for each in estimates)],
            ]
        )


def _size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{nbytes} B"


def _table(rows: Sequence[Sequence[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows)
