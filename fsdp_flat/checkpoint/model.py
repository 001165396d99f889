"""A model's state dict, with the plain model's keys.

The modules' own `state_dict` and `load_state_dict` code runs, hooks and all, while their attributes
show whole tensors.
"""

import contextlib
from collections.abc import Iterator

from ..summon import check_at_rest, whole_tensors
from ..unit import Unit, handles_of


@contextlib.contextmanager
def saving(units: list[Unit]) -> Iterator[None]:
    """Show what the state dict should hold, in the units that do not show whole weights already."""
    handles = [handle for handle in handles_of(units) if not handle.bound or handle.holders]
    check_at_rest(handles, "state_dict()")
    for unit in units:
        unit.buffers.restore()
    with contextlib.ExitStack() as stack:
        for handle in handles:
            pieces, bindings = handle.pieces(), handle.bindings()
            assert bindings is not None
            action = f"gathered {handle.label} for state_dict()"
            bindings.show(whole_tensors(handle, pieces, pieces[0].dtype, action, handle.topology.device))  # type: ignore[arg-type]
            stack.callback(bindings.rest)
        yield
