"""What a user gets who installs the package, and what it needs."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from fsdp_flat import integrations

ROOT = Path(__file__).resolve().parents[2]
OPTIONAL = {"transformers", "peft", "accelerate", "lightning", "safetensors", "huggingface_hub"}


def python(*args, cwd):
    result = subprocess.run([sys.executable, *args], cwd=cwd, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_wheel_holds_every_module_and_needs_only_torch(tmp_path):
    source = tmp_path / "source"  # a copy, as building leaves files behind
    shutil.copytree(ROOT / "fsdp_flat", source / "fsdp_flat", ignore=shutil.ignore_patterns("__pycache__"))
    for name in "setup.py", "pyproject.toml", "LICENSE":
        shutil.copy(ROOT / name, source)
    python("-c", "import setuptools.build_meta as backend; backend.build_wheel('..')", cwd=source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "installed")

    def files(folder):
        return {path.relative_to(folder) for path in folder.glob("fsdp_flat/**/*") if path.is_file()}

    assert files(tmp_path / "installed") == files(source) >= {Path("fsdp_flat/py.typed")}
    metadata = next(tmp_path.glob("installed/*.dist-info/METADATA")).read_text().splitlines()
    required = [line for line in metadata if line.startswith("Requires-Dist") and "extra ==" not in line]
    assert required == ["Requires-Dist: torch>=2.11"]

    script = (
        "import sys, fsdp_flat, fsdp_flat.integrations; print(fsdp_flat.__file__, *sys.modules, sep='\\n')"
    )
    location, *modules = python("-c", script, cwd=tmp_path / "installed").splitlines()
    assert Path(location).is_relative_to((tmp_path / "installed").resolve())
    assert OPTIONAL.isdisjoint(modules)


def test_an_integration_whose_library_is_missing_names_its_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "fsdp_flat.integrations.accelerator", raising=False)
    monkeypatch.setitem(sys.modules, "accelerate", None)
    with pytest.raises(ModuleNotFoundError, match="Install fsdp_flat with its `accelerate` extra"):
        _ = integrations.ShardedAccelerator
