"""How a patch takes hold of torch, and says so if torch has changed under it."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def require(patch: str, holds: object, expectation: str) -> None:
    if not holds:
        raise RuntimeError(
            f"fsdp_flat's patch `{patch}` does not fit torch {torch.__version__}: it expects that "
            f"{expectation}. Upgrade fsdp_flat, or use an older torch."
        )


def intercept(patch: str, decorated: Any, replacement: Callable[..., Any]) -> None:
    """Have a decorated function call `replacement(original, ...)`.

    The function itself stays, so this reaches code that has imported it already, under any name, and
    torch.compile still knows it.
    """
    cells: Any = decorated.__closure__ or ()
    wrapped = len(cells) == 1 and cells[0].cell_contents is getattr(decorated, "__wrapped__", None)
    require(patch, wrapped, f"{decorated.__name__} has one decorator, which holds only the function")
    cells[0].cell_contents = functools.wraps(decorated)(functools.partial(replacement, decorated.__wrapped__))
