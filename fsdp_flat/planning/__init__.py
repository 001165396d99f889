"""`plan`: what sharding a model would cost, worked out with no process group and no memory."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from .._comm.options import resolve_ignored
from ..api import BackwardPrefetch, CPUOffload, MixedPrecision, ShardingStrategy
from .estimate import Cluster, Estimate, estimate
from .report import Plan, PlannedUnit
from .units import find_units

__all__ = ["Estimate", "Plan", "PlannedUnit", "plan"]

_MOST_RANKS_PER_HOST = 8


def plan(
    model: nn.Module,
    world_size: int,
    *,
    auto_wrap_policy: Any = "auto",
    mixed_precision: MixedPrecision | None = None,
    cpu_offload: CPUOffload | None = None,
    backward_prefetch: BackwardPrefetch | None = BackwardPrefetch.BACKWARD_PRE,
    forward_prefetch: bool = False,
    limit_all_gathers: bool = True,
    ignored_modules: Iterable[nn.Module] | None = None,
    ignored_states: Iterable[nn.Parameter] | Iterable[nn.Module] | None = None,
    transport: str = "auto",
    device: str | torch.device = "cuda",
    ranks_per_host: int | None = None,
    optimizer: Callable[..., torch.optim.Optimizer] | None = torch.optim.AdamW,
) -> Plan:
    """Predict the units, each rank's memory and the traffic of a step, for each strategy. Print the result.

    The model is not changed, and may be on the meta device. Activations are not counted. Units are taken
    to run once a step, in the order in which the model lists them.

    Args:
        model: The plain module, before wrapping.
        world_size: The number of ranks.
        device: The type of device that the ranks compute on. This machine need not have one.
        ranks_per_host: Also the size of a shard group in hybrid sharding. By default, the largest
            number up to 8 that divides `world_size`.
        optimizer: Builds an optimizer from a list of parameters. None counts no optimizer state.

    The other arguments are the wrapper's, except that `auto_wrap_policy` is `"auto"` by default.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}.")
    _check_count("world_size", world_size)
    if ranks_per_host is None:
        ranks_per_host = max(n for n in range(1, _MOST_RANKS_PER_HOST + 1) if not world_size % n)
    _check_count("ranks_per_host", ranks_per_host)
    if world_size % ranks_per_host:
        raise ValueError(f"ranks_per_host={ranks_per_host} does not divide world_size={world_size}.")
    arguments: dict[str, Any] = {
        **dict.fromkeys(("process_group", "device_mesh", "device_id", "param_init_fn")),
        **dict.fromkeys(("sharding_strategy", "sync_module_states", "use_orig_params")),
        "mixed_precision": mixed_precision,
        "cpu_offload": cpu_offload,
        "backward_prefetch": backward_prefetch,
        "forward_prefetch": forward_prefetch,
        "limit_all_gathers": limit_all_gathers,
        "transport": transport,
    }
    units = find_units(model, auto_wrap_policy, arguments, resolve_ignored(ignored_modules, ignored_states))
    cluster = Cluster(world_size, ranks_per_host, torch.device(device).type)
    copies = _state_copies(optimizer)
    # On one host, or with one rank on each, hybrid sharding is one of the other strategies.
    hybrid = 1 < ranks_per_host < world_size
    strategies = [each for each in ShardingStrategy if hybrid or "HYBRID" not in each.name]
    return Plan(
        cluster,
        tuple(PlannedUnit.of(unit, world_size) for unit in units),
        {strategy: estimate(model, units, strategy, cluster, copies) for strategy in strategies},
    )


def _check_count(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")


def _state_copies(optimizer: Callable[..., torch.optim.Optimizer] | None) -> float:
    """The optimizer's state as a multiple of its parameters' size, seen in one step on a small matrix."""
    if optimizer is None:
        return 0
    if not callable(optimizer):
        raise TypeError(f"optimizer must be a class such as torch.optim.AdamW, not {optimizer!r}.")
    with torch.device(
        "cpu"
    ):  # under the caller's meta device, the optimizer's step count would be unreadable
        param = nn.Parameter(torch.eye(16, dtype=torch.float32))
        param.grad = torch.ones_like(param)
        stepped = optimizer([param])
        stepped.step()
    # Smaller tensors, such as Adafactor's rows and columns, are next to nothing for a real matrix.
    state = [value for value in stepped.state[param].values() if isinstance(value, torch.Tensor)]
    return sum(value.nbytes for value in state if value.numel() >= param.numel()) / param.nbytes
