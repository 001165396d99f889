"""The examples, run as a user runs them."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from fsdp_flat.testing import run

ROOT = Path(__file__).resolve().parents[2]
SMALL = ["--steps=40", "--layers=2", "--width=32", "--context=16", "--batch-size=8", "--lr=0.01", "--cpu"]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def train_gpt(folder, *flags, launcher=()):
    return example("train_gpt.py", folder, *SMALL, *flags, launcher=launcher)


def example(name, folder, *flags, launcher=()):
    command = [sys.executable, *launcher, str(ROOT / "examples" / name), *flags]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=180)


def loss_of_checkpoint(path, text):
    gpt = runpy.run_path(str(ROOT / "examples" / "gpt.py"))
    checkpoint = torch.load(path, weights_only=True)
    model = gpt["GPT"](gpt["Config"](**checkpoint["config"]))
    model.load_state_dict(checkpoint["model"])
    tokens = torch.tensor(list(text[: model.config.context + 1]))
    return F.cross_entropy(model(tokens[None, :-1])[0], tokens[1:]).item()


def test_train_gpt_starts_its_own_ranks_and_resumes(tmp_path):
    result = train_gpt(tmp_path, "--save-every=25", "--resume")
    assert result.returncode == 0, result.stderr
    assert "on 2 cpu rank(s)" in result.stdout
    assert "tokens/s" in result.stderr
    first, last = map(float, re.search(r"went from (\S+) to (\S+)\.", result.stdout).groups())
    assert last < first - 1
    assert re.search(r"blocks\.0\.qkv\.weight +\(96, 32\)", result.stdout)
    assert loss_of_checkpoint(tmp_path / "out" / "gpt.pt", b"the value of the object") < 4

    assert "starts afresh" in result.stdout
    straight = torch.load(tmp_path / "out" / "gpt.pt")["model"]
    (tmp_path / "out" / "gpt.pt").unlink()
    result = train_gpt(tmp_path, "--resume")
    assert "Resuming after step 25." in result.stdout, result.stderr
    torch.testing.assert_close(torch.load(tmp_path / "out" / "gpt.pt")["model"], straight, rtol=0, atol=0)


def plain_prediction():
    net = torch.nn.Sequential(torch.nn.Linear(8, 33), torch.nn.Tanh(), torch.nn.Linear(33, 1))
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
    for step in range(40):
        x = torch.randn(12, 8, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        F.mse_loss(net(x), x.sum(1, keepdim=True)).backward()
        optimizer.step()
    return net(torch.full([8], 0.25)).item()


def test_resume_elsewhere(tmp_path):
    result = example("resume_elsewhere.py", tmp_path)
    assert result.returncode == 0, result.stderr
    straight, resumed = map(float, re.findall(r"predict (\S+)\.", result.stdout))
    assert resumed == pytest.approx(straight, abs=1e-4)
    assert straight == pytest.approx(run(plain_prediction, world_size=1)[0], abs=1e-4)


def test_train_gpt_under_torchrun_learns_a_file_from_windows(tmp_path):
    text = "déjà vu\n" * 50
    data = text.encode()
    (tmp_path / "data.txt").write_text(text, encoding="utf-16", newline="\r\n")
    result = train_gpt(tmp_path, "--data=data.txt", "--encoding=utf-16", "--out=runs/one", launcher=TORCHRUN)
    assert f"on {len(data)} bytes" in result.stdout
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Saved") == 1
    assert loss_of_checkpoint(tmp_path / "runs" / "one" / "gpt.pt", data) < 1


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing.txt", "Cannot read --data missing.txt"),
        ("short.txt", "is too short"),
        ("old.txt", "--encoding cp1252"),
    ],
)
def test_train_gpt_explains_bad_data(tmp_path, name, message):
    (tmp_path / "short.txt").write_bytes(b"x" * 16)
    (tmp_path / "old.txt").write_text("déjà vu " * 9, encoding="cp1252")
    result = train_gpt(tmp_path, "--data", name)
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr
