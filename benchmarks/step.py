"""Time a whole training step (forward, backward, fused AdamW, zero_grad) against FSDP1 and FSDP2.

All contenders live in the same processes and take turns. Each block is a unit, the strategy is FULL_SHARD,
and every other setting is the default. The run fails if the contenders' losses differ.
"""

import argparse
import json
import math
import statistics
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from harness import (
    CONTENDERS,
    DEFAULT_CONTENDERS,
    Role,
    able,
    best_peer,
    common_arguments,
    hardware,
    launch,
    markdown_table,
    time_interleaved,
)
from models import DEFAULT_MODELS, MODELS

# The first steps allocate optimizer state and buffers, and record the order of the units.
WARM_UP_ROUNDS = 3

# For each contender, "ms" of the timed steps and "losses" of all steps.
Results = dict[str, dict[str, list[float]]]


def measure(model: str, contenders: list[str], rounds: int) -> Results:
    """What every rank runs."""
    workload = MODELS[model]
    # One batch throughout makes the loss fall fast, so a wrong update soon shows in it.
    batch = workload.batch(torch.Generator().manual_seed(dist.get_rank()))
    trainers = {name: CONTENDERS[name].build(workload) for name in contenders}
    losses: dict[str, list[float]] = {name: [] for name in contenders}

    def step(name: str) -> None:
        losses[name].append(trainers[name].step(batch))

    times = time_interleaved({name: partial(step, name) for name in contenders}, WARM_UP_ROUNDS + rounds)
    results = {}
    for name in contenders:
        mean = torch.tensor(losses[name], dtype=torch.float64) / dist.get_world_size()
        dist.all_reduce(mean)
        results[name] = {"ms": times[name][WARM_UP_ROUNDS:], "losses": mean.tolist()}
    return results


def disagreements(model: str, results: Results) -> list[str]:
    """A line for each contender whose losses stray from the reference's, which is a peer where one ran."""
    tolerance = 1e-4 if MODELS[model].param_dtype is None else 1e-2
    preference = [Role.PEER, Role.OURS, Role.FLOOR]
    reference = min(results, key=lambda name: preference.index(CONTENDERS[name].role))
    expected = results[reference]["losses"]
    problems = []
    for name, result in results.items():
        # The floor never updates its model, so only its first loss can agree.
        losses = result["losses"][:1] if CONTENDERS[name].role is Role.FLOOR else result["losses"]
        for step, loss in enumerate(losses):
            if not math.isclose(loss, expected[step], rel_tol=tolerance, abs_tol=tolerance):
                problems.append(
                    f"{model}, step {step}: {name} has loss {loss:.6f}, {reference} {expected[step]:.6f}"
                )
                break
    return problems


def table(results: Results) -> str:
    medians = {name: statistics.median(result["ms"]) for name, result in results.items()}
    peer, floor = best_peer(medians), medians.get("floor")
    rows = [
        [
            CONTENDERS[name].label,
            f"{median:.1f}",
            f"{min(results[name]['ms']):.1f} to {max(results[name]['ms']):.1f}",
            f"{peer / median:.2f}x" if peer else "-",
            f"{median / floor:.2f}x" if floor else "-",
        ]
        for name, median in medians.items()
    ]
    return markdown_table(["Contender", "Median, ms", "Range, ms", "Speed / best peer", "Time / floor"], rows)


def parse_args() -> argparse.Namespace:
    parser = common_arguments(__doc__, DEFAULT_MODELS, DEFAULT_CONTENDERS)
    add = parser.add_argument
    add("--rounds", type=int, default=15, help="timed steps for each contender (default: %(default)s)")
    add("--json", type=Path, metavar="FILE", help="also write every step's time and loss to this file")
    args = parser.parse_args()
    if args.rounds < 1 or args.world_size < 1:
        parser.error("--rounds and --world-size must be at least 1")
    if args.json and (args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"--json {args.json} must name a file in a folder that exists")
    args.contenders = list(dict.fromkeys(args.contenders))
    return args


def main() -> None:
    args = parse_args()
    print(f"{hardware()}. {args.world_size} gloo ranks of 1 thread, {args.rounds} rounds.", flush=True)
    measured = {}
    for model in args.models:
        # Fresh ranks for each model, so that its figures do not depend on which models ran before it.
        results = launch(measure, args.world_size, model, able(args.contenders, MODELS[model]), args.rounds)
        measured[model] = results
        if args.json:
            report = {"hardware": hardware(), "world_size": args.world_size, "models": measured}
            args.json.write_text(json.dumps(report, indent=2) + "\n")
        if problems := disagreements(model, results):
            sys.exit("\n".join(["The losses differ, so the times mean nothing:", *problems]))
        print(f"\n**{MODELS[model].description}**\n\n{table(results)}", flush=True)


if __name__ == "__main__":
    main()
