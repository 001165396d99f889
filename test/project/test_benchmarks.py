"""The CPU benchmarks run, at a size that says nothing about speed."""

import subprocess
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def printed_by(script, *args):
    command = [sys.executable, str(BENCHMARKS / script), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_step_benchmark_finds_equal_losses_and_is_drawn(tmp_path):
    table = printed_by("step.py", "--models", "gpt-tiny", "--rounds", 1, "--json", tmp_path / "step.json")
    assert all(name in table for name in ("`shm`", "`p2p`", "FSDP1", "FSDP2", "floor"))
    printed_by("chart.py", tmp_path / "step.json", tmp_path / "step.svg")
    assert "fsdp_flat, shm" in (tmp_path / "step.svg").read_text()


def test_every_operation_runs():
    table = printed_by("operations.py", "--models", "gpt-tiny", "--rounds", 1, "--contenders", "shm", "fsdp2")
    assert "sharded_load" in table
    assert " - |" not in table


def test_operations_on_images_leave_out_generation():
    chosen = "--operations", "generation", "clipping"
    table = printed_by("operations.py", "--models", "convnet", "--rounds", 1, "--contenders", "shm", *chosen)
    assert "clipping" in table
    assert "generation" not in table


def test_memory_counts_at_least_the_state():
    table = printed_by("memory.py", "--models", "gpt-12x160", "--contenders", "shm")
    beyond_the_state = table.splitlines()[-1].split("|")[3]
    assert float(beyond_the_state) > 0
