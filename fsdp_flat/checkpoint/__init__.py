"""State dicts and checkpoints of sharded models. `docs/checkpoints.md` is the manual.

Entry points
    wrapper             the wrapper's methods, as FSDP1 has them; `settings` resolves their configs
    state_dict          `get_state_dict` and its family, as torch has them
    folder              `save_checkpoint` and `load_checkpoint`, and the tools for their folder
    inner_modules       `state_dict` of the plain modules inside a unit
    raw_state           an optimizer's own `state_dict` and `load_state_dict`
What all of them call
    model, loading                  a model's state, out and in
    optimizer, optimizer_loading    an optimizer's state, out and in
    scattering                      whole state from the first rank to the others
What those are built on
    values              between a rank's pieces and a state dict's values
    piece_tensor        the value in a sharded state dict; `rows` makes it look as FSDP1's does
    names, ranks        where each named parameter lies, and which ranks hold the model
"""

from typing import Any

from . import blocks  # noqa: F401  (lets torch.load read older files)
from .folder import PendingSave, load_checkpoint, save_checkpoint, save_on_signal
from .piece_tensor import PieceTensor
from .state_dict import (
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

__all__ = [
    "PendingSave",
    "PieceTensor",
    "StateDictOptions",
    "get_model_state_dict",
    "get_optimizer_state_dict",
    "get_state_dict",
    "load_checkpoint",
    "save_checkpoint",
    "save_on_signal",
    "set_model_state_dict",
    "set_optimizer_state_dict",
    "set_state_dict",
]


def __getattr__(name: str) -> Any:
    if name != "StateDictOptions":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from torch.distributed.checkpoint.state_dict import StateDictOptions  # slow to import

    return StateDictOptions
