"""The wrapper's methods for state dicts."""

from typing import Any

from ..unit import UnitModule, units_in
from . import model


class CheckpointMethods(UnitModule):
    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The state dict under the plain model's keys. All ranks must call it."""
        with model.saving(units_in(self)):
            return self._fsdp_wrapped_module.state_dict(*args, **kwargs)
