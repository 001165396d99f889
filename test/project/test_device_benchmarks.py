"""The benchmarks that are meant for other hardware still run."""

import re
import subprocess
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def output_of(script, *arguments):
    done = subprocess.run([sys.executable, BENCHMARKS / script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_gpu_benchmark_rehearses_on_the_cpu():
    output = output_of("gpu.py", "--rehearse", "--rounds=1")
    assert "8 fake ranks" in output
    # Two tables of times. The CPU has no figures for those of memory.
    assert len(re.findall(r"^\| fsdp_flat.* (met|missed) \|$", output, re.MULTILINE)) == 2 * 2
    assert len(re.findall(r"^\| FSDP[12].*\| +\d+\.\d \|", output, re.MULTILINE)) == 2 * 3


def test_scale_benchmark_reaches_4096_ranks():
    output = output_of("scale.py", "--model=gpt-tiny", "--steps=1")
    rows = re.findall(r"^\| (\w+), (\d+) ", output, re.MULTILINE)
    assert rows == [(name, size) for name in ("FULL_SHARD", "HYBRID_SHARD") for size in ("8", "512", "4096")]
