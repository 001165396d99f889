"""Has `nn.Module.load_state_dict` load all or nothing into any module that holds sharded parameters.

No hook can do that. A module may get a wrapper as a grandchild without any sign of it, and torch loads
that module's own tensors before it runs a hook of the wrapper.
"""

import functools
import inspect
from typing import Any

from torch import nn

from ..checkpoint import loading
from .patch import require


def install() -> None:
    original = nn.Module.load_state_dict
    expected = ["self", "state_dict", "strict", "assign"]
    fits = list(inspect.signature(original).parameters) == expected
    require("module_loading", fits, f"nn.Module.load_state_dict takes {expected}")

    @functools.wraps(original)
    def load_state_dict(self: nn.Module, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        load = loading.load_as_set if loading.is_needed(self) else original
        return load(self, state_dict, strict, assign)

    nn.Module.load_state_dict = load_state_dict  # type: ignore[method-assign]
