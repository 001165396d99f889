"""Step time and memory on a GPU, against FSDP1 and FSDP2.

Run alone, it is one rank of eight in torch's fake process group: all the host's work and all the memory
are real, but nothing travels. Under torchrun it uses every rank's GPU and NCCL.
"""

import argparse
import copy
import gc
import math
import os
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from harness import Trainer, floor, markdown_table
from models import Batch, Workload, gpt
from torch import nn
from torch.distributed import fsdp as torch_fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import fsdp_flat
from fsdp_flat.wrap import ModuleWrapPolicy

FAKE_WORLD_SIZE = 8
WARM_UP_ROUNDS = 3
MIB = 2**20
#: For each parameter, the fp32 shard and AdamW's two moments. Its gradient need not exist at the peak.
BYTES_AT_REST = 12

DEEP = gpt(layers=96, width=128, vocabulary=256, tokens=64)
LARGE = gpt(layers=18, width=2048, vocabulary=32768, tokens=4096, param_dtype=torch.bfloat16)
SMALL_DEEP = gpt(layers=4, width=32, vocabulary=64, tokens=8)
SMALL_LARGE = gpt(layers=2, width=64, vocabulary=64, tokens=16, param_dtype=torch.bfloat16)


def ours(model: nn.Module, workload: Workload, device: torch.device, use_orig_params: bool) -> nn.Module:
    return fsdp_flat.FullyShardedDataParallel(
        model,
        auto_wrap_policy=ModuleWrapPolicy(workload.unit_classes(model)),
        mixed_precision=fsdp_flat.MixedPrecision(param_dtype=workload.param_dtype),
        device_id=device,
        use_orig_params=use_orig_params,
        transport="collective",
    )


def fsdp1(model: nn.Module, workload: Workload, device: torch.device, use_orig_params: bool) -> nn.Module:
    return torch_fsdp.FullyShardedDataParallel(
        model,
        auto_wrap_policy=torch_fsdp.wrap.ModuleWrapPolicy(workload.unit_classes(model)),
        mixed_precision=torch_fsdp.MixedPrecision(param_dtype=workload.param_dtype),
        device_id=device,
        use_orig_params=use_orig_params,
    )


def fsdp2(model: nn.Module, workload: Workload, device: torch.device) -> nn.Module:
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    precision = torch_fsdp.MixedPrecisionPolicy(param_dtype=workload.param_dtype)
    classes = workload.unit_classes(model)
    units = [module for module in model.modules() if isinstance(module, classes)]
    for unit in *units, model:
        torch_fsdp.fully_shard(unit, mesh=mesh, mp_policy=precision)
    return model


OURS = {
    "fsdp_flat": partial(ours, use_orig_params=False),
    "fsdp_flat, `use_orig_params`": partial(ours, use_orig_params=True),
}
PEERS = {
    "FSDP1": partial(fsdp1, use_orig_params=False),
    "FSDP1, `use_orig_params`": partial(fsdp1, use_orig_params=True),
    "FSDP2": fsdp2,
}
CONTENDERS = OURS | PEERS
FLOOR = "floor (no sharding)"


class Bench:
    """A workload on one device. Every contender starts from the same weights and sees the same batch."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        torch.manual_seed(0)
        self.workload, self.device, self.template = workload, device, workload.build()
        generator = torch.Generator().manual_seed(dist.get_rank())
        self.batch: Batch = tuple(tensor.to(device) for tensor in workload.batch(generator))

    def trainer(self, name: str) -> Trainer:
        return Trainer(CONTENDERS[name](copy.deepcopy(self.template), self.workload, self.device))

    def milliseconds(self, rounds: int) -> dict[str, float]:
        """Each contender's median step. They take turns, and each step starts from the first weights.

        The fake group's gradients are garbage, and a GPU's speed depends on the values that it multiplies.
        """
        trainers = {name: self.trainer(name) for name in CONTENDERS}
        trainers[FLOOR] = floor(copy.deepcopy(self.template).to(self.device), self.workload)
        first = {name: [p.detach().clone() for p in t.optimized_params()] for name, t in trainers.items()}
        times: dict[str, list[float]] = {name: [] for name in trainers}
        synchronize = torch.get_device_module(self.device).synchronize
        for _ in range(WARM_UP_ROUNDS + rounds):
            for name, trainer in trainers.items():
                for param, value in zip(trainer.optimized_params(), first[name], strict=True):
                    param.detach().copy_(value)
                synchronize()
                dist.barrier()
                start = time.perf_counter()
                trainer.step(self.batch)
                synchronize()
                times[name].append(1000 * (time.perf_counter() - start))
        return {name: statistics.median(each[WARM_UP_ROUNDS:]) for name, each in times.items()}

    def peaks(self) -> tuple[dict[str, tuple[float, float]], float]:
        """Each one's peak of reserved and of live bytes, and how many are shards, state and activations."""
        numel = sum(param.numel() for param in self.template.parameters())
        needed = BYTES_AT_REST * numel / dist.get_world_size() + self._activation_bytes()
        return {name: self._peak(partial(self._steps, name)) for name in CONTENDERS}, needed

    def _activation_bytes(self) -> float:
        """The plain model's peak of live tensors in a step, less weights and their gradients."""
        model = copy.deepcopy(self.template).to(self.device, self.workload.param_dtype)
        for param in model.parameters():
            param.register_post_accumulate_grad_hook(lambda param: setattr(param, "grad", None))
        model(*self.batch).backward()  # libraries allocate their workspaces once
        return self._peak(lambda: lambda: model(*self.batch).backward())[1]

    def _steps(self, name: str) -> Callable[[], object]:
        trainer = self.trainer(name)
        return lambda: [trainer.step(self.batch) for _ in range(WARM_UP_ROUNDS + 2)]

    def _peak(self, build: Callable[[], Callable[[], object]]) -> tuple[float, float]:
        """Reserved and live bytes at the peak of the work that `build` returns, and of what it has built."""
        if self.device.type == "cpu":  # it has no caching allocator to ask
            build()()
            return math.nan, math.nan
        reserved, live = self._reset_peak()
        work = build()
        self._reset_peak()
        work()
        return (
            torch.accelerator.max_memory_reserved() - reserved,
            torch.accelerator.max_memory_allocated() - live,
        )

    def _reset_peak(self) -> tuple[int, int]:
        gc.collect()
        torch.accelerator.synchronize()
        torch.accelerator.empty_cache()
        torch.accelerator.reset_peak_memory_stats()
        return torch.accelerator.memory_reserved(), torch.accelerator.memory_allocated()


def report(title: str, unit: str, figures: dict[str, float], target: float) -> None:
    """Smaller figures are better, and `target` is the factor by which ours should be."""
    best = min(figures[name] for name in PEERS)
    rows = [
        [
            name,
            f"{figure:.1f}",
            f"{best / figure:.2f}x" if figure > 0 else "-",
            ("met" if figure * target <= best else "missed")
            if name in OURS and not math.isnan(figure)
            else "",
        ]
        for name, figure in figures.items()
    ]
    if dist.get_rank() == 0:
        header = ["Contender", unit, "Best peer / this", f"Target of {target:g}x"]
        print(f"\n**{title}**\n\n{markdown_table(header, rows)}", flush=True)


def start(device_type: str) -> tuple[torch.device, str]:
    """Make the process group. Returns this rank's device, and a line on what is measured."""
    device, name = torch.device("cpu"), "CPU, as a rehearsal"
    if device_type == "cpu":
        torch.set_num_threads(1)
    else:
        device = torch.device(device_type, int(os.environ.get("LOCAL_RANK", 0)))
        torch.accelerator.set_device_index(device)
        name = torch.get_device_module(device).get_device_name(device)
    if dist.is_torchelastic_launched():
        dist.init_process_group(dist.get_default_backend_for_device(device))
    else:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=FAKE_WORLD_SIZE)
    return device, f"{name}, torch {torch.__version__}. {dist.get_world_size()} {dist.get_backend()} ranks."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="timed steps (default: %(default)s)")
    parser.add_argument(
        "--rehearse", action="store_true", help="run tiny models on the CPU, to check this script"
    )
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None and not args.rehearse:
        parser.error("this torch finds no GPU. Run it with a Python that has one, or pass --rehearse.")
    device, setting = start("cpu" if args.rehearse else accelerator.type)
    if dist.get_rank() == 0:
        print(setting, flush=True)
    deep, large = (Bench(w, device) for w in ((SMALL_DEEP, SMALL_LARGE) if args.rehearse else (DEEP, LARGE)))
    # Memory goes first, while nothing else is on the device.
    peaks, needed = large.peaks()
    for index, kind in enumerate(["Reserved", "Live"]):
        title = f"{kind} memory beyond {needed / MIB:.0f} MiB of shards, optimizer state and activations"
        beyond = {name: (peak[index] - needed) / MIB for name, peak in peaks.items()}
        report(f"{title}: {large.workload.description}", "MiB", beyond, 2)
    report(f"Bound by the host: {deep.workload.description}", "ms", deep.milliseconds(args.rounds), 2)
    report(f"Bound by compute: {large.workload.description}", "ms", large.milliseconds(args.rounds), 1.05)
    dist.barrier()
    os._exit(0)  # as in `harness`: the peers' caches keep the group alive into the interpreter's shutdown


if __name__ == "__main__":
    main()
