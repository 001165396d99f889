"""What `from_pretrained` needs besides the weights, which a save records for `export`."""

import json
import sys
import warnings
from typing import Any

from torch import nn

from ..._runtime.unit import UnitModule
from ..names import Names


def describe(model: nn.Module, names: Names) -> dict[str, Any] | None:
    """For a model of transformers: the texts of its config files, and the keys that it ties by itself."""
    module: Any = model
    while isinstance(module, UnitModule) or "_orig_mod" in module._modules:  # the level of `torch.compile`
        module = module._fsdp_wrapped_module if isinstance(module, UnitModule) else module._orig_mod
    library = sys.modules.get("transformers.modeling_utils")
    if library is None or not isinstance(module, library.PreTrainedModel):
        return None
    try:
        config = json.loads(module.config.to_json_string()) | {"architectures": [type(module).__name__]}
        files = {"config.json": json.dumps(config)}
        if generation := getattr(module, "generation_config", None):
            files["generation_config.json"] = generation.to_json_string()
    except (TypeError, ValueError) as error:  # no reason to lose the checkpoint
        warnings.warn(
            f"The checkpoint will lack the model's config, which is not JSON: {error}", stacklevel=2
        )
        return None
    ties = getattr(module, "all_tied_weights_keys", {})
    tied = [key for key, source in ties.items() if names.canonical(key) == (names.canonical(source) or "")]
    return {"files": files, "tied": tied}
