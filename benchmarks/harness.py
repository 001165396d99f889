"""What the benchmarks share: the contenders, starting ranks, timing, and tables."""

import argparse
import json
import math
import os
import platform
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from models import MODELS, Batch, Workload
from torch import nn
from torch.distributed import fsdp as torch_fsdp
from torch.distributed.device_mesh import init_device_mesh

import fsdp_flat
from fsdp_flat.optim import step_in_backward
from fsdp_flat.wrap import ModuleWrapPolicy


class Trainer:
    """A model with its optimizer."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.optimizer = torch.optim.AdamW(self.optimized_params(), lr=1e-4, fused=True)

    def optimized_params(self) -> list[nn.Parameter]:
        return [param for param in self.model.parameters() if param.requires_grad]

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()

    def step(self, batch: Batch) -> float:
        loss = self.model(*batch)
        loss.backward()
        self.optimizer.step()
        self.zero_grad()
        return loss.item()


class FloorTrainer(Trainer):
    """The work that sharding cannot remove: all of the compute, and one rank's share of the update.

    The share is a separate fp32 tensor with a fixed gradient, so nothing is copied or cast on the way to
    the optimizer, and the model itself never changes.
    """

    def optimized_params(self) -> list[nn.Parameter]:
        params = super().optimized_params()
        numel = math.ceil(sum(param.numel() for param in params) / dist.get_world_size())
        share = nn.Parameter(torch.randn(numel, device=params[0].device))
        share.grad = torch.randn_like(share)
        return [share]

    def zero_grad(self) -> None:
        self.model.zero_grad()

    def step(self, batch: Batch) -> float:
        dtype = next(self.model.parameters()).dtype
        return super().step(tuple(x.to(dtype) if x.is_floating_point() else x for x in batch))


def ours(model: nn.Module, workload: Workload, transport: str, use_orig_params: bool) -> Trainer:
    dtype = workload.param_dtype
    sharded = fsdp_flat.FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy(workload.unit_classes(model)),
        mixed_precision=fsdp_flat.MixedPrecision(param_dtype=dtype) if dtype else None,
        use_orig_params=use_orig_params,
        transport=transport,
    )
    return Trainer(sharded)


def ours_in_backward(model: nn.Module, workload: Workload) -> Trainer:
    trainer = ours(model, workload, "shm", use_orig_params=False)
    step_in_backward(trainer.model, trainer.optimizer)
    return trainer


def fsdp1(model: nn.Module, workload: Workload, use_orig_params: bool) -> Trainer:
    dtype = workload.param_dtype
    sharded = torch_fsdp.FullyShardedDataParallel(
        model,
        auto_wrap_policy=torch_fsdp.wrap.ModuleWrapPolicy(workload.unit_classes(model)),
        mixed_precision=torch_fsdp.MixedPrecision(param_dtype=dtype) if dtype else None,
        use_orig_params=use_orig_params,
        device_id=torch.device("cpu"),  # Without it FSDP1 looks for an accelerator.
    )
    return Trainer(sharded)


def fsdp2(model: nn.Module, workload: Workload) -> Trainer:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    precision = torch_fsdp.MixedPrecisionPolicy(param_dtype=workload.param_dtype)
    classes = workload.unit_classes(model)
    for module in reversed(list(model.modules())):  # Inner units go first.
        if module is model or isinstance(module, classes):
            torch_fsdp.fully_shard(module, mesh=mesh, mp_policy=precision)
    return Trainer(model)


def floor(model: nn.Module, workload: Workload) -> Trainer:
    return FloorTrainer(model.to(workload.param_dtype or torch.float32))


class Role(Enum):
    OURS = auto()
    PEER = auto()
    FLOOR = auto()


@dataclass(frozen=True)
class Contender:
    label: str
    role: Role
    shard: Callable[[nn.Module, Workload], Trainer]

    def build(self, workload: Workload) -> Trainer:
        """Set up the workload with the weights that every contender and rank starts from."""
        torch.manual_seed(0)
        return self.shard(workload.build(), workload)


def _both_modes(name: str, label: str, role: Role, shard: Callable[..., Trainer]) -> dict[str, Contender]:
    return {
        name: Contender(label, role, partial(shard, use_orig_params=False)),
        f"{name}-orig": Contender(f"{label}, `use_orig_params`", role, partial(shard, use_orig_params=True)),
    }


CONTENDERS: dict[str, Contender] = {
    **_both_modes("shm", "fsdp_flat `shm`", Role.OURS, partial(ours, transport="shm")),
    "shm-in-backward": Contender("fsdp_flat `shm`, `step_in_backward`", Role.OURS, ours_in_backward),
    **_both_modes("p2p", "fsdp_flat `p2p`", Role.OURS, partial(ours, transport="p2p")),
    **_both_modes("collective", "fsdp_flat `collective`", Role.OURS, partial(ours, transport="collective")),
    **_both_modes("fsdp1", "FSDP1", Role.PEER, fsdp1),
    "fsdp2": Contender("FSDP2", Role.PEER, fsdp2),
    "floor": Contender("floor (no communication)", Role.FLOOR, floor),
}
DEFAULT_CONTENDERS = ["shm", "shm-orig", "p2p", "collective", "fsdp1", "fsdp1-orig", "fsdp2", "floor"]


def able(contenders: Sequence[str], workload: Workload) -> list[str]:
    """Those of the contenders that can train the workload."""
    return [name for name in contenders if not (name == "fsdp1" and workload.partly_frozen)]


def best_peer(figures: Mapping[str, float]) -> float | None:
    return min((value for name, value in figures.items() if CONTENDERS[name].role is Role.PEER), default=None)


def common_arguments(
    description: str | None, models: list[str], contenders: list[str]
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=models, help="default: %(default)s")
    add("--contenders", nargs="+", choices=CONTENDERS, default=contenders, help="default: %(default)s")
    add("--world-size", type=int, default=2, help="gloo ranks, of one thread each (default: %(default)s)")
    return parser


def launch(function: Callable[..., Any], world_size: int, *args: Any) -> Any:
    """Run ``function(*args)`` on fresh gloo ranks of one thread, and return rank 0's result through JSON."""
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(_run_rank, (world_size, Path(folder), function, args), nprocs=world_size)
        return json.loads(Path(folder, "result").read_text())


def _run_rank(
    rank: int, world_size: int, folder: Path, function: Callable[..., Any], args: tuple[Any, ...]
) -> None:
    warnings.filterwarnings("ignore", module="torch.distributed")  # The peers warn in every unit.
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=world_size)
    result = function(*args)
    if rank == 0:
        (folder / "result").write_text(json.dumps(result))
    dist.barrier()
    # The peers' caches keep the group alive past destroy_process_group, and a gloo thread that drops a
    # tensor while the interpreter shuts down aborts the process. So skip the shutdown.
    sys.stdout.flush()
    os._exit(0)


def time_interleaved(actions: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Each action's milliseconds in each round, on the slowest rank. All ranks must call it.

    The actions take turns, so a slow spell of the machine falls on all of them. Their order is shuffled,
    so that none always inherits the same predecessor's caches and heap.
    """
    names = list(actions)
    generator = torch.Generator().manual_seed(0)
    seconds = torch.zeros(len(names), rounds, dtype=torch.float64)
    for turn in range(rounds):
        for index in torch.randperm(len(names), generator=generator).tolist():
            dist.barrier()
            start = time.perf_counter()
            actions[names[index]]()
            seconds[index, turn] = time.perf_counter() - start
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return dict(zip(names, (1000 * seconds).tolist(), strict=True))


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A table with labels in its first column and figures in the rest, aligned for a terminal too."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]

    def line(cells: Sequence[str]) -> str:
        figures = (cell.rjust(width) for cell, width in zip(cells[1:], widths[1:], strict=True))
        return f"| {' | '.join([cells[0].ljust(widths[0]), *figures])} |"

    return "\n".join(map(line, [header, rule, *rows]))


def hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    processor = names[0] if names else platform.processor() or platform.machine()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (
        f"{processor}, {cores} cores, {torch.backends.cpu.get_cpu_capability()}, {platform.system()}, "
        f"Python {platform.python_version()}, torch {torch.__version__}"
    )
