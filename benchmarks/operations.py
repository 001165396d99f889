"""Time everything around the training step against FSDP1 and FSDP2, each through its own interface.

A contender that cannot do an operation on CPU ranks is shown as "-", with its error below the table.
Construction is timed in new processes, as a program meets it, with all that a process sets up once. Beside
other models it would depend on whose freed memory the heap happens to hold.
"""

import contextlib
import copy
import gc
import itertools
import math
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import (
    CONTENDERS,
    Trainer,
    able,
    best_peer,
    common_arguments,
    hardware,
    launch,
    markdown_table,
    time_interleaved,
)
from models import MODELS, Batch
from torch.distributed import fsdp as torch_fsdp
from torch.distributed.checkpoint import state_dict as torch_state

import fsdp_flat
import fsdp_flat.testing

FULL = torch_state.StateDictOptions(full_state_dict=True)


class Wrapped:
    """The operations of FSDP1's interface, which is also ours. Each returns the call to time."""

    def __init__(self, trainer: Trainer, batch: Batch, folder: str) -> None:
        self.trainer, self.batch, self.folder = trainer, batch, folder
        self.model: Any = trainer.model
        self.optimizer = trainer.optimizer
        self.is_ours = isinstance(self.model, fsdp_flat.FullyShardedDataParallel)

    def no_grad_forward(self) -> Callable[[], object]:
        return torch.no_grad()(lambda: self.model(*self.batch))

    def generation(self) -> Callable[[], object]:
        """Eight forwards of a growing prefix."""
        return torch.no_grad()(lambda: [self.model(*(x[:, :n] for x in self.batch)) for n in range(1, 9)])

    def accumulation(self) -> Callable[[], object]:
        """Three batches without reducing, and a fourth with the step."""

        def run() -> None:
            with self.no_sync():
                for _ in range(3):
                    self.model(*self.batch).backward()
            self.trainer.step(self.batch)

        return run

    def clipping(self) -> Callable[[], object]:
        self.model(*self.batch).backward()
        norm = float(self.clip(math.inf))
        limits = (norm * 0.9**call for call in itertools.count(1))  # so that every call has to scale
        return lambda: self.clip(next(limits))

    def summon_full_params(self) -> Callable[[], object]:
        return partial(self.summon, with_grads=False)

    def summon_with_grads(self) -> Callable[[], object]:
        self.model(*self.batch).backward()
        return partial(self.summon, with_grads=True)

    def state_dict(self) -> Callable[[], Any]:
        return self.model.state_dict

    def load_state_dict(self) -> Callable[[], object]:
        return partial(self.model.load_state_dict, self.state_dict()())

    def optim_state_dict(self) -> Callable[[], Any]:
        return partial(self.model.optim_state_dict, self.model, self.optimizer)

    def load_optim_state(self) -> Callable[[], object]:
        state = self.optim_state_dict()()
        convert = partial(self.model.optim_state_dict_to_load, self.model, self.optimizer)
        return lambda: self.optimizer.load_state_dict(convert(copy.copy(state)))

    def sharded_save(self) -> Callable[[], object]:
        return lambda: dcp.save(self.sharded_state(), checkpoint_id=self.folder)

    def sharded_load(self) -> Callable[[], object]:
        self.sharded_save()()

        def run() -> None:
            state = self.sharded_state()
            dcp.load(state, checkpoint_id=self.folder)
            self.state_functions().set_state_dict(
                self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"]
            )

        return run

    def save_checkpoint(self) -> Callable[[], object]:
        """A save that keeps the last one until it is complete. The peers need a new folder for that."""
        if self.is_ours:
            return partial(fsdp_flat.save_checkpoint, f"{self.folder}-own", self.model, self.optimizer)
        numbers = itertools.count()

        def run() -> None:
            number = next(numbers)
            dcp.save(self.sharded_state(), checkpoint_id=f"{self.folder}-{number}")
            if number and dist.get_rank() == 0:
                shutil.rmtree(f"{self.folder}-{number - 1}")

        return run

    def load_checkpoint(self) -> Callable[[], object]:
        if not self.is_ours:
            return self.sharded_load()
        self.save_checkpoint()()
        return partial(fsdp_flat.load_checkpoint, f"{self.folder}-own", self.model, self.optimizer)

    def sharded_state(self) -> dict[str, Any]:
        found = self.state_functions().get_state_dict(self.model, self.optimizer)
        return dict(zip(["model", "optim"], found, strict=True))

    def state_functions(self) -> Any:
        return fsdp_flat if self.is_ours else torch_state

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return self.model.no_sync()

    def clip(self, max_norm: float) -> torch.Tensor:
        return self.model.clip_grad_norm_(max_norm)

    def summon(self, with_grads: bool) -> None:
        with self.model.summon_full_params(self.model, with_grads=with_grads):
            pass


class Composable(Wrapped):
    """The same with FSDP2."""

    def state_dict(self) -> Callable[[], Any]:
        return partial(torch_state.get_model_state_dict, self.model, options=FULL)

    def load_state_dict(self) -> Callable[[], object]:
        state = self.state_dict()()
        return lambda: torch_state.set_model_state_dict(self.model, dict(state), options=FULL)

    def optim_state_dict(self) -> Callable[[], Any]:
        return partial(torch_state.get_optimizer_state_dict, self.model, self.optimizer, options=FULL)

    def load_optim_state(self) -> Callable[[], object]:
        state = self.optim_state_dict()()

        def run() -> None:  # It replaces the tensors in what it is given.
            given = {**state, "state": {name: dict(each) for name, each in state["state"].items()}}
            torch_state.set_optimizer_state_dict(self.model, self.optimizer, given, options=FULL)

        return run

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        self.model.set_requires_gradient_sync(False)
        yield
        self.model.set_requires_gradient_sync(True)

    def clip(self, max_norm: float) -> torch.Tensor:
        return torch.nn.utils.clip_grad_norm_(self.model.parameters(), max_norm)

    def summon(self, with_grads: bool) -> None:
        grads = [p.grad.full_tensor() for p in self.model.parameters() if with_grads and p.grad is not None]
        units = [module for module in self.model.modules() if isinstance(module, torch_fsdp.FSDPModule)]
        for unit in units:
            unit.unshard()
        for unit in units:
            unit.reshard()
        del grads


OPERATIONS = [
    *("construction", "no_grad_forward", "generation", "accumulation", "clipping", "summon_full_params"),
    *("summon_with_grads", "state_dict", "load_state_dict", "optim_state_dict", "load_optim_state"),
    *("sharded_save", "sharded_load", "save_checkpoint", "load_checkpoint"),
]


def construct(model: str, contender: str) -> float:
    """What every rank runs. Returns the milliseconds to wrap a model and to build its optimizer."""
    warnings.filterwarnings("ignore", module="torch.distributed")
    torch.manual_seed(0)
    module = MODELS[model].build()
    gc.collect()
    dist.barrier()
    start = time.perf_counter()
    CONTENDERS[contender].shard(module, MODELS[model])
    return 1000 * (time.perf_counter() - start)


def time_construction(model: str, contenders: list[str], world_size: int, rounds: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for name in contenders * rounds:
        times[name].append(max(fsdp_flat.testing.run(construct, world_size, args=(model, name))))
    return {name: statistics.median(each) for name, each in times.items()}


def measure(model: str, contenders: list[str], operations: list[str], rounds: int, folder: str) -> Any:
    """What every rank runs. Returns each operation's median for each contender, and the errors."""
    workload = MODELS[model]
    batch = workload.batch(torch.Generator().manual_seed(dist.get_rank()))
    subjects = {}
    for name in contenders:
        kind = Composable if name == "fsdp2" else Wrapped
        subjects[name] = kind(CONTENDERS[name].build(workload), batch, f"{folder}/{name}")
        subjects[name].trainer.step(batch)

    medians, errors = {}, []
    for operation in operations:
        if operation == "generation" and batch[0].is_floating_point():  # only tokens have prefixes
            continue
        calls = {}
        for name, subject in subjects.items():
            try:
                call = getattr(subject, operation)()
                call()  # To warm up, and to see whether it works.
                calls[name] = call
            except Exception as error:
                if name.startswith("fsdp"):
                    errors.append(f"{name}, {operation}: {type(error).__name__}: {str(error)[:100]!r}")
                    subjects[name] = type(subject)(CONTENDERS[name].build(workload), batch, subject.folder)
                    subjects[name].trainer.step(batch)
                else:
                    raise
        gc.collect()
        gc.freeze()  # or one contender would pay for a walk over all the others' objects
        times = time_interleaved(calls, rounds)
        medians[operation] = {name: statistics.median(each) for name, each in times.items()}
        for subject in subjects.values():
            subject.trainer.zero_grad()
    return medians, errors


def main() -> None:
    parser = common_arguments(
        __doc__, ["gpt-48x64", "gpt-12x512"], ["shm", "shm-orig", "fsdp1", "fsdp1-orig", "fsdp2"]
    )
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    args = parser.parse_args()
    print(f"{hardware()}. {args.world_size} gloo ranks of 1 thread, {args.rounds} rounds.", flush=True)
    for model in args.models:
        contenders = able(args.contenders, MODELS[model])
        medians, errors = {}, []
        if "construction" in args.operations:
            medians["construction"] = time_construction(model, contenders, args.world_size, args.rounds)
        if others := [operation for operation in args.operations if operation != "construction"]:
            with tempfile.TemporaryDirectory() as folder:
                found, errors = launch(
                    measure, args.world_size, model, contenders, others, args.rounds, folder
                )
            medians |= found
        rows = []
        for operation, found in medians.items():
            peer = best_peer(found)
            cells = [f"{found[name]:.1f}" if name in found else "-" for name in contenders]
            ratios = [
                f"{peer / ms:.1f}x" for name, ms in found.items() if peer and not name.startswith("fsdp")
            ]
            rows.append([operation, *cells, ", ".join(ratios)])
        table = markdown_table(["Median, ms", *contenders, "Ours / best peer"], rows)
        print(f"\n**{MODELS[model].description}**\n\n{table}", *errors, sep="\n", flush=True)


if __name__ == "__main__":
    main()
