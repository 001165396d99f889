"""Train a small GPT with its parameters, gradients and optimizer state split among ranks.

python examples/train_gpt.py                        starts its own ranks
python examples/train_gpt.py --data book.txt        any text file
python examples/train_gpt.py --resume               goes on from the last checkpoint in --out
torchrun --nproc-per-node 2 examples/train_gpt.py   takes its ranks from torchrun

SIGTERM or SIGUSR1 to any rank makes all ranks save after the step, and stop.
"""

import argparse
import dataclasses
import gc
import math
import os
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from gpt import GPT, Block, Config
from tqdm import tqdm

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat import load_checkpoint, save_checkpoint, save_on_signal
from fsdp_flat.wrap import ModuleWrapPolicy


def train(args: argparse.Namespace, text: torch.Tensor, device: torch.device) -> None:
    """What every rank runs, once it has joined the process group."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    config = Config(args.layers, args.width, args.heads, args.context)
    torch.manual_seed(args.seed)  # The same weights on every rank.
    plain = GPT(config)
    size = sum(param.numel() for param in plain.parameters())
    say(f"Training {size:,} parameters on {len(text):,} bytes of text, on {ranks} {device.type} rank(s).")

    model = FSDP(plain, auto_wrap_policy=ModuleWrapPolicy({Block}), use_orig_params=True, device_id=device)
    # A rank holds only its piece of each parameter, but the piece keeps the parameter's ndim.
    groups = [
        {"params": [param for param in model.parameters() if param.ndim >= 2], "weight_decay": 0.1},
        {"params": [param for param in model.parameters() if param.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=args.lr, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: lr_factor(step, args.steps))

    folder, losses = args.out / "checkpoint", []
    if args.resume:
        try:
            progress = load_checkpoint(folder, model, optimizer)
        except FileNotFoundError:  # So a job that is restarted can always pass --resume.
            say(f"There is no checkpoint in {folder} yet, so this run starts afresh.")
        else:
            schedule.load_state_dict(progress["schedule"])
            losses = progress["losses"]
            say(f"Resuming after step {len(losses)}.")
    elif folder.exists():
        say(f"This run will replace the checkpoint in {folder}. To go on from it, stop and pass --resume.")

    first, start = len(losses), time.perf_counter()
    steps = range(first, args.steps)
    bar = tqdm(steps, initial=first, total=args.steps, unit="step", disable=rank != 0, mininterval=0.5)
    with save_on_signal(folder, model, optimizer, keep=2) as saved:
        for step in bar:
            inputs, targets = batch(text, args, step, device)
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
            loss.backward()
            model.clip_grad_norm_(1.0)  # By the norm over all ranks.
            optimizer.step()
            schedule.step()

            total = loss.detach().clone()
            dist.all_reduce(total)
            losses.append(total.item() / ranks)
            speed = (step + 1 - first) * ranks * inputs.numel() / (time.perf_counter() - start)
            bar.set_postfix_str(f"loss {losses[-1]:.3f}, {speed:,.0f} tokens/s", refresh=False)

            progress = {"schedule": schedule.state_dict(), "losses": losses}
            if saved(progress):
                bar.close()
                say(f"Saved after step {step + 1}, as a signal asked. Pass --resume to go on.")
                return
            if (step + 1) % args.save_every == 0:  # Training goes on while the files are written.
                save_checkpoint(folder, model, optimizer, progress, keep=2, wait=False)
    say(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")

    if steps:  # Otherwise there are no gradients to show.
        show_first_block(model)

    weights = model.state_dict()  # Every rank takes part in gathering, though only one writes.
    if rank == 0:
        path = args.out / "gpt.pt"
        on_cpu = {name: tensor.cpu() for name, tensor in weights.items()}
        torch.save({"config": dataclasses.asdict(config), "model": on_cpu}, path.with_suffix(".tmp"))
        path.with_suffix(".tmp").replace(path)  # So a kill leaves the earlier file whole.
        say(f"\nSaved {path}. A sample from the plain, unsharded model that loads it:\n")
        say(sample(path, prompt=bytes(text[:16].tolist()), length=args.sample))


def show_first_block(model: FSDP) -> None:
    """Print whole weights and gradients, of which a rank otherwise holds only pieces."""
    held = {id(param): param.numel() for param in model.parameters()}
    say(f"\n{'parameter':<34}{'shape':<14}{'on rank 0':>10}{'weight norm':>14}{'gradient norm':>16}")
    with FSDP.summon_full_params(model, writeback=False, with_grads=True):
        for name, param in model.named_parameters():
            if name.startswith(("tokens.", "blocks.0.")) and name.endswith("weight"):
                share = held[id(param)] / param.numel()
                norms = f"{param.detach().norm():>14.3f}{param.grad.norm():>16.4f}"
                say(f"{name:<34}{tuple(param.shape)!s:<14}{share:>10.0%}{norms}")


def sample(path: Path, prompt: bytes, length: int) -> str:
    checkpoint = torch.load(path, weights_only=True)
    model = GPT(Config(**checkpoint["config"]))
    model.load_state_dict(checkpoint["model"])
    text = model.eval().generate(prompt, length).decode(errors="replace")
    # A barely trained model emits any byte, and a terminal would act on the control characters.
    return "".join(char if char.isprintable() or char in "\n\t" else "?" for char in text)


def batch(
    text: torch.Tensor, args: argparse.Namespace, step: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's windows of text, and the same a byte later. They depend only on the seed and step."""
    generator = torch.Generator().manual_seed(args.seed * 1_000_003 + step)
    shape = (dist.get_world_size(), args.batch_size, 1)
    starts = torch.randint(len(text) - args.context, shape, generator=generator)[dist.get_rank()]
    windows = text[starts + torch.arange(args.context + 1)].to(device, torch.long)
    return windows[:, :-1], windows[:, 1:]


def lr_factor(step: int, steps: int) -> float:
    warm_up = min(1.0, (step + 1) / (0.05 * steps))
    return warm_up * (0.55 + 0.45 * math.cos(math.pi * step / steps))


def say(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def run_rank(local_rank: int, args: argparse.Namespace, text: bytes, store: str | None) -> None:
    """Join the other ranks, through the file ``store`` or else torchrun's environment, and train."""
    if args.cpu:
        device = torch.device("cpu")
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // args.ranks))
    else:
        device = torch.device(torch.accelerator.current_accelerator().type, local_rank)
        torch.accelerator.set_device_index(local_rank)
    backend = dist.get_default_backend_for_device(device)
    if store is None:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, init_method=store, rank=local_rank, world_size=args.ranks)
    train(args, torch.frombuffer(bytearray(text), dtype=torch.uint8), device)
    gc.collect()  # The model refers to the group, whose threads must end before the interpreter does.
    dist.destroy_process_group()


def read_text(path: Path | None, encoding: str, context: int) -> bytes:
    """The text in UTF-8, with plain line ends."""
    try:
        data = (path.read_text(encoding) if path else "\n".join(topics.values())).encode()
    except OSError as error:
        sys.exit(f"Cannot read --data {path}: {error.strerror}.")
    except (UnicodeError, LookupError) as error:
        sys.exit(
            f"Cannot read --data {path} as text: {error}. Save it as plain UTF-8 text, or name its encoding, "
            "as in --encoding utf-16 or --encoding cp1252."
        )
    if len(data) <= context:
        sys.exit(
            f"{path or 'The text'} is too short: it has {len(data)} bytes, and --context {context} needs "
            f"{context + 1}. Pass a longer --data file or a smaller --context."
        )
    return data


def count_cards() -> int:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    # Apple's GPUs have no collectives.
    return 0 if accelerator is None or accelerator.type == "mps" else torch.accelerator.device_count()


def positive(value: str) -> int:
    if int(value) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {value}")
    return int(value)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, metavar="FILE", help="the text to learn (default: Python's own help topics)")
    add("--encoding", default="utf-8-sig", help="that of --data (default: UTF-8)")
    add("--out", type=Path, default=Path("out"), help="the checkpoint's folder (default: %(default)s)")
    add("--steps", type=positive, default=600, help="optimizer steps (default: %(default)s)")
    add("--save-every", type=positive, default=100, help="steps between checkpoints (default: %(default)s)")
    add("--resume", action="store_true", help="go on from the checkpoint in --out, on any number of ranks")
    add("--ranks", type=positive, help="ranks to start (default: one for each GPU, or 2 on the CPU)")
    add("--cpu", action="store_true", help="stay on the CPU even where there are GPUs")
    add("--layers", type=positive, default=Config.layers, help="blocks (default: %(default)s)")
    add("--width", type=positive, default=Config.width, help="embedding size (default: %(default)s)")
    add("--heads", type=positive, default=Config.heads, help="attention heads (default: %(default)s)")
    add("--context", type=positive, default=Config.context, help="bytes a window (default: %(default)s)")
    add("--batch-size", type=positive, default=16, help="windows a rank and step (default: %(default)s)")
    add("--lr", type=float, default=3e-3, help="peak learning rate (default: %(default)s)")
    add("--sample", type=positive, default=400, help="bytes to sample at the end (default: %(default)s)")
    add("--seed", type=int, default=0, help="for the weights and the batches (default: %(default)s)")
    args = parser.parse_args()
    if args.width % args.heads:
        parser.error(f"--width {args.width} must be a multiple of --heads {args.heads}")
    if not args.lr > 0:
        parser.error(f"--lr must be positive, not {args.lr}")
    return args


def main() -> None:
    args = parse_args()
    text = read_text(args.data, args.encoding, args.context)
    try:
        args.out.mkdir(parents=True, exist_ok=True)  # Better to fail now than after training.
    except OSError as error:
        sys.exit(f"Cannot create --out {args.out}: {error.strerror}.")
    cards = 0 if args.cpu else count_cards()
    args.cpu = cards == 0

    # NCCL refuses two ranks on one card, so neither way of starting may ask for that.
    if "LOCAL_RANK" in os.environ:
        args.ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if 0 < cards < args.ranks:
            sys.exit(f"{args.ranks} ranks cannot share {cards} GPU(s). Lower --nproc-per-node or pass --cpu.")
        run_rank(int(os.environ["LOCAL_RANK"]), args, text, store=None)
    else:
        args.ranks = args.ranks or cards or 2
        if 0 < cards < args.ranks:
            print(f"Starting {cards} rank(s), one for each GPU. Pass --cpu to have {args.ranks}.")
            args.ranks = cards
        with tempfile.TemporaryDirectory() as folder:
            mp.spawn(run_rank, (args, text, f"file://{folder}/store"), nprocs=args.ranks)


if __name__ == "__main__":
    main()
