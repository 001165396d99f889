"""The code in the README and in docs/ runs, and their links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fsdp_flat.testing import run

ROOT = Path(__file__).parents[2]
PAGES = sorted((ROOT / "docs").glob("*.md"))


def code_blocks(page):
    """A block that is marked `python title="sketch"` is left out."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "code",
    [pytest.param(code, id=f"{page.stem}-{n}") for page in PAGES for n, code in enumerate(code_blocks(page))],
)
def test_a_docs_block_runs_on_two_ranks(code, tmp_path):
    def rank():
        os.chdir(tmp_path)
        exec(code, {"__name__": "__main__"})

    run(rank)


def test_the_readmes_script_trains_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(code_blocks(ROOT / "README.md")[0], encoding="utf-8")
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node=2",
        "train.py",
    ]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert printed.returncode == 0, printed.stderr
    losses = [float(found) for found in re.findall(r"loss (\d+\.\d+)", printed.stdout)]
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
