"""The imports of the package keep to the table of layers in docs/architecture.md."""

import ast
import importlib.util
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "fsdp_flat"
TABLE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8").partition("## Layers")[2]
ROWS = [re.findall("`(.+?)`", row) for row in TABLE.splitlines() if row.startswith("|")]
DEPTHS = {name: depth for depth, names in enumerate(ROWS) for name in names}


def name_of(file):
    """Its entry in the table: its own, or else its folder's."""
    name = file.relative_to(PACKAGE).with_suffix("").as_posix()
    return name if name in DEPTHS or "/" not in name else f"{name.partition('/')[0]}/"


def imported_by(file):
    package = ".".join(file.parent.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("fsdp_flat")):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                path = ROOT.joinpath(*module.split("."), alias.name)
                homes = [home for at in (path, path.parent) for home in (f"{at}.py", f"{at}/__init__.py")]
                yield next(filter(Path.exists, map(Path, homes)))


def test_the_table_lists_every_module():
    assert set(map(name_of, PACKAGE.rglob("*.py"))) == DEPTHS.keys()


def test_imports_point_downwards():
    pairs = {(name_of(file), name_of(each)) for file in PACKAGE.rglob("*.py") for each in imported_by(file)}
    assert ("_runtime/", "_storage/") in pairs
    assert not {(user, used) for user, used in pairs if DEPTHS[used] < DEPTHS[user]}
