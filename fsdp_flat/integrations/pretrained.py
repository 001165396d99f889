"""Loads the checkpoints of transformers and PEFT into shards, so that no rank holds the whole model."""

import copy
import math
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from .._runtime.unit import wrappers_in
from ..fully_sharded_data_parallel import FullyShardedDataParallel
from .adapters import load_adapters, reset_adapters, without_adapter_levels
from .model_methods import saves_adapters
from .plain_view import PlainView
from .tensor_files import Source, Stored, check_fit, load_pieces, read_headers, same_values, tied_names

_WEIGHTS = "model.safetensors"
_SAMPLE = 4096  # elements by which two saved tensors are told apart before the model is cut


def shard_pretrained(
    model: nn.Module, source: str | os.PathLike[str], *, strict: bool = True, **options: Any
) -> FullyShardedDataParallel:
    """Wrap a model that is on the meta device, and load its weights. All ranks must call it.

    Args:
        model: A model of transformers, or a PEFT LoRA model around one. Its adapters start afresh.
        source: A folder with safetensors files, or the name of a model on the Hugging Face Hub.
        strict: Refuse a checkpoint that lacks a weight. With False such weights, as of a new head,
            are initialised as transformers would.
        options: Those of `FullyShardedDataParallel`. `auto_wrap_policy` is `"auto"` unless given.
    """
    if wrappers_in(model):
        raise ValueError("The model is wrapped already. Load into it with load_pretrained.")
    folder, base = _folder(source), _base_model(model)
    with PlainView(model, "shard_pretrained") as view:  # torch.compile adds a level to names
        sources, optional = _sources(view.module, read_headers(folder / _WEIGHTS), strict)
        check_fit(view.module.state_dict(keep_vars=True), sources, optional)
        _untie_what_differs(view.module, sources)
        _initialise_the_rest(view.module, sources)
    if base.can_generate() and (folder / "generation_config.json").is_file():
        base.generation_config = GenerationConfig.from_pretrained(folder)
    defaults: dict[str, Any] = {"auto_wrap_policy": "auto"}
    wrapper = FullyShardedDataParallel(model, param_init_fn=_give_zeros, **defaults | options)
    for tensor in *wrapper.parameters(), *wrapper.buffers():
        if tensor.is_meta:  # wrapping has ignored it
            _give_memory(tensor, torch.empty_like(tensor, device=wrapper.compute_device))
    with PlainView(wrapper, "shard_pretrained") as view:
        load_pieces(view, sources, optional)
    return wrapper


def load_pretrained(model: nn.Module, source: str | os.PathLike[str], *, strict: bool = True) -> None:
    """Load what `save_pretrained` wrote, a model or its adapters, into a wrapper. All ranks must call it.

    `source` is as for `shard_pretrained`. With `strict=False`, weights that it lacks stay as they are.
    """
    with PlainView(model, "load_pretrained") as view:
        with view.together("found the files"):
            folder = _folder(source)
            adapters = saves_adapters(view.module) and not any(folder.glob(f"{_WEIGHTS}*"))
            found = None if adapters else _sources(view.module, read_headers(folder / _WEIGHTS), strict)
        if found is not None:
            load_pieces(view, *found)
    if adapters:
        load_adapters(model, folder)


def _folder(source: str | os.PathLike[str]) -> Path:
    if Path(source).is_dir():
        return Path(source)
    if not isinstance(source, str) or source.startswith(("/", ".", "~")):
        raise FileNotFoundError(f"There is no folder {source}.")
    return Path(snapshot_download(source, allow_patterns=["*.json", "model*.safetensors", "adapter_model*"]))


def _base_model(model: nn.Module) -> Any:
    base = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if base is None:
        raise TypeError(f"model must be or hold a model of transformers, but is a {type(model).__name__}.")
    return base


@dataclass
class _Converted:
    """A weight that transformers makes from others, such as stacked experts. It is read whole."""

    name: str
    first_name: str
    converter: Any
    parts: list[tuple[str, str, Stored]]
    model: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._make(lambda stored: torch.empty(stored.shape, device="meta")).shape)

    def chunks(self, start: int, stop: int) -> Iterator[torch.Tensor]:
        yield self._make(Stored.whole).reshape(-1)[start:stop]

    def _make(self, read: Any) -> torch.Tensor:
        converter = copy.deepcopy(self.converter)
        for key, pattern, stored in self.parts:
            converter.add_tensor(self.first_name, key, pattern, read(stored))
        made = converter.convert(self.first_name, model=self.model, config=self.model.config)[self.name]
        return made[0] if isinstance(made, list) else made


def _sources(model: nn.Module, stored: dict[str, Stored], strict: bool) -> tuple[dict[str, Source], set[str]]:
    """What the checkpoint has for each key of the model's state dict, and the keys that may have nothing."""
    base = _base_model(model)
    inside = {id(tensor) for tensor in base.state_dict(keep_vars=True).values()}
    prefix = next(f"{name}." if name else "" for name, module in model.named_modules() if module is base)
    state, adapters = model.state_dict(keep_vars=True), set(getattr(model, "peft_config", ()))
    plain = {
        name: without_adapter_levels(name.removeprefix(prefix))
        for name, tensor in state.items()
        if id(tensor) in inside
    }
    renamed = _renamed(base, stored, dict.fromkeys(plain.values(), True))
    expected = [*(base._keys_to_ignore_on_load_missing or ()), *(base._keys_to_ignore_on_save or ())]
    optional = {
        name
        for name in state
        if not strict
        or not adapters.isdisjoint(plain.get(name, name).split("."))
        or any(re.search(pattern, name) for pattern in expected)
    }
    return {name: renamed[key] for name, key in plain.items() if key in renamed}, optional


def _renamed(base: Any, stored: dict[str, Stored], names: dict[str, bool]) -> dict[str, Source]:
    """The checkpoint's tensors under today's names, by the rules of transformers."""
    rules = get_model_conversion_mapping(base)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    ignored = [r"rotary_emb\.inv_freq$", "position_ids$", *(base._keys_to_ignore_on_load_unexpected or ())]
    found: dict[str, Any] = {}
    unused = []
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, base.base_model_prefix, names)
        if name not in names and key in names:
            name, pattern = key, None
        if name not in names:
            unused += [] if any(re.search(each, name) for each in ignored) else [key]
        elif pattern is None:
            found[name] = stored[key]
        else:
            converter = next(each for each in converters if pattern in each.source_patterns)
            for target in converter.target_patterns:
                made = name.replace(converter.target_patterns[0], target)
                found.setdefault(made, _Converted(made, name, converter, [], base))
                found[made].parts.append((key, pattern, stored[key]))
    if unused:
        message = (
            f"The model has no place for {len(unused)} tensors of the checkpoint, such as `{unused[0]}`."
        )
        warnings.warn(message, stacklevel=4)
    return found


def _untie_what_differs(model: nn.Module, sources: dict[str, Source]) -> None:
    """As transformers does. Some configs, such as FLAN-T5's, tie weights that were trained apart."""
    state = model.state_dict(keep_vars=True)
    for names in tied_names(state):
        found, tensor = [name for name in names if name in sources], state[names[0]]
        for name in found[1:]:
            if not same_values(sources[found[0]], sources[name], 0, min(_SAMPLE, tensor.numel())):
                owner, _, attribute = name.rpartition(".")
                own = nn.Parameter(torch.empty_like(tensor), tensor.requires_grad)
                setattr(model.get_submodule(owner), attribute, own)


def _initialise_the_rest(model: nn.Module, sources: dict[str, Source]) -> None:
    """Give values to the meta tensors that the checkpoint lacks, such as rotary frequencies."""
    tensors: dict[str, Any] = dict(model.named_parameters(remove_duplicate=False))
    tensors |= model.named_buffers(remove_duplicate=False)
    fresh = {}
    for names in tied_names(tensors):
        tensor = tensors[names[0]]
        if tensor.is_meta and sources.keys().isdisjoint(names):
            _give_memory(tensor, torch.full_like(tensor, _unset(tensor.dtype), device="cpu"))
            fresh[names[0]] = tensor
        else:
            tensor._is_hf_initialized = True  # transformers leaves these alone
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    _base_model(model).initialize_weights()
    reset_adapters(model, fresh.values())
    for name, tensor in fresh.items():
        unset = tensor.isnan() if tensor.is_floating_point() else tensor == _unset(tensor.dtype)
        if tensor.dtype != torch.bool and unset.any():
            raise ValueError(
                f"`{name}` is not in the checkpoint, and the model's _init_weights gives it no values. Set "
                "it before shard_pretrained."
            )


def _give_memory(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """The tensor keeps its identity, and so its ties."""
    is_param = isinstance(tensor, nn.Parameter)
    torch.utils.swap_tensors(tensor, nn.Parameter(values, tensor.requires_grad) if is_param else values)


def _unset(dtype: torch.dtype) -> float:
    """A value that no initialisation leaves."""
    if dtype.is_floating_point or dtype.is_complex:
        return math.nan
    return False if dtype == torch.bool else torch.iinfo(dtype).max


def _give_zeros(module: nn.Module) -> None:
    # Zeros are the same on all ranks, so wrapping has nothing to broadcast.
    for name, param in module._parameters.items():
        if param is not None and param.is_meta:
            module._parameters[name] = nn.Parameter(
                torch.zeros_like(param, device="cpu"), param.requires_grad
            )
    for name, buffer in module._buffers.items():
        if buffer is not None and buffer.is_meta:
            module._buffers[name] = torch.zeros_like(buffer, device="cpu")
