"""Starts and loads PEFT's adapters in a sharded model. PEFT is imported only for a model that has some."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .plain_view import PlainView


def without_adapter_levels(name: str) -> str:
    """The name that a weight had before PEFT put its layers around the model's."""
    return re.sub(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)", "", name)


def reset_adapters(model: Any, fresh: Iterable[torch.Tensor]) -> None:
    """Initialise the adapters among the `fresh` tensors, whose values PEFT lost on the meta device."""
    ids = set(map(id, fresh))
    for adapter, config in getattr(model, "peft_config", {}).items():
        named = model.named_parameters()
        lost = [n for n, p in named if id(p) in ids and adapter in without_adapter_levels(n).split(".")]
        if not lost:
            continue
        # These do not depend on the base's weights, which are not here yet.
        simple = config.peft_type == "LORA" and config.init_lora_weights in (True, "gaussian")
        if not simple or not all(
            re.search(rf"\.lora_(embedding_)?[AB]\.{re.escape(adapter)}\b", n) for n in lost
        ):
            raise ValueError(
                f"The adapter `{adapter}` cannot start on the meta device: only plain LoRA with the default "
                "or gaussian initialisation can. Load the base with from_pretrained, add it, and then wrap."
            )
        for module in model.modules():
            if hasattr(type(module), "reset_lora_parameters"):
                module.reset_lora_parameters(adapter, config.init_lora_weights)


def load_adapters(model: nn.Module, folder: Path) -> None:
    """Load each of the model's adapters that `folder` holds. All ranks must call it."""
    from peft import load_peft_weights, set_peft_model_state_dict

    # PEFT copies into stand-ins, whose memory costs nothing until it is written.
    with PlainView(model, "load_pretrained", device="cpu") as view:
        peft_model: Any = view.module
        with view.together("read the adapters"):
            homes = {name: folder if name == "default" else folder / name for name in peft_model.peft_config}
            homes = {name: home for name, home in homes.items() if (home / "adapter_config.json").is_file()}
            if not homes:
                raise FileNotFoundError(
                    f"{folder} holds none of the adapters {list(peft_model.peft_config)}."
                )
            for adapter, home in homes.items():
                result: Any = set_peft_model_state_dict(
                    peft_model, load_peft_weights(str(home), "cpu"), adapter
                )
                missing = [key for key in result.missing_keys if adapter in key.split(".")]
                wrong = (
                    []
                    if peft_model.peft_config[adapter].is_prompt_learning
                    else missing + result.unexpected_keys
                )
                if wrong:
                    raise ValueError(
                        f"Only one of the model and {home} has `{wrong[0]}`. Build the adapter from the "
                        "saved adapter_config.json."
                    )
        for handle, shown in view.shown.items():
            for piece in handle.cut.own.filled:
                if shown[piece.param]._version:
                    view.pieces[handle][piece.param].copy_(piece.of(shown[piece.param].detach()))
