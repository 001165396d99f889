"""What the methods of transformers and PEFT models do when they are called on the wrapper.

The wrapper imports this module, so it imports neither library until one of their models is in use.
"""

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._runtime.access import as_unit_call
from .._runtime.unit import UnitModule, modules_in
from .._storage.flat_param import State
from ..checkpoint import ranks
from ..errors import ShardedError
from .plain_view import PlainView, overriding

Method = Callable[..., Any]
_VOTE = "_has_unfinished_sequences"


def adapt(wrapper: UnitModule, name: str, method: Method) -> Method:
    """The wrapper's version of a bound method of its module."""
    if name not in _ADAPTED:
        return as_unit_call(wrapper._unit, method)
    return functools.wraps(method)(functools.partial(_ADAPTED[name], wrapper, method))


def _generate(wrapper: UnitModule, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A rank that has finished its text keeps running forwards, as the others need its shards."""
    run = as_unit_call(wrapper._unit, method)
    if not hasattr(method.__self__, _VOTE):  # not a model of transformers
        return run(*args, **kwargs)
    voter = next(each for each in modules_in(method.__self__) if hasattr(type(each), _VOTE))  # within PEFT's
    groups = dict.fromkeys(handle.transport.group for handle in wrapper._unit.family if not handle.summoned)

    # In place of the vote of transformers, which is among all ranks of the job.
    def unfinished(finished: bool, *_: Any, **__: Any) -> bool:
        bits = int(not finished)
        for group in groups:
            bits = group.channel.agree("generated a token", bits=bits).bits
        return bool(bits)

    with torch.no_grad(), overriding(voter, _VOTE, unfinished):
        return run(*args, **kwargs | {"synced_gpus": any(group.size > 1 for group in groups)})


def _save_pretrained(
    wrapper: UnitModule, method: Any, /, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any
) -> Any:
    """All ranks call, the first writes, and all return when the folder is whole."""
    model = method.__self__

    def write() -> Any:
        os.makedirs(save_directory, exist_ok=True)  # given a file, transformers only logs an error
        # By itself transformers writes on rank 0 of the job, which need not be one of this model's.
        with overriding(model, "should_save_on_this_rank", bool):
            return method(save_directory, *args, **kwargs)

    if any(handle.state is State.SUMMONED_ELSEWHERE for handle in wrapper._unit.family):
        return None  # the first rank has the weights, and writes without waiting for this one
    with PlainView(wrapper, "save_pretrained") as view:
        given = kwargs.get("state_dict")
        if given is not None or not view.shown:
            # The weights are here already, so a rank may call alone. With `rank0_only` the others have {}.
            return None if given == {} else method(save_directory, *args, **kwargs)
        writes = kwargs.get("is_main_process", ranks.is_first(view.groups))
        if saves_adapters(model):
            _gather_adapters(view, model, writes, kwargs)
        else:
            view.gather(writes)
        with view.together("wrote the files"):
            return write() if writes else None


def saves_adapters(model: Any) -> bool:
    is_peft_model = any(cls.__module__.startswith("peft.") for cls in type(model).__mro__)
    return is_peft_model or getattr(model, "_hf_peft_config_loaded", False)


def _gather_adapters(view: PlainView, model: Any, writes: bool, options: dict[str, Any]) -> None:
    from peft import get_peft_model_state_dict

    adapters = set(options.get("selected_adapters") or model.peft_config)
    view.gather(writes, {name for name in view.sharded_names() if not adapters.isdisjoint(name.split("."))})

    def saved_from_the_base() -> list[str]:
        """Such as trained biases, or an embedding that was resized."""
        state, embeddings = model.state_dict(keep_vars=True), options.get("save_embedding_layers", "auto")
        saved = {
            id(value)
            for adapter in adapters
            for value in get_peft_model_state_dict(
                model, state, adapter, save_embedding_layers=embeddings
            ).values()
        }
        return [name for name, param in model.named_parameters() if param.is_meta and id(param) in saved]

    # One rank chooses, as PEFT may ask the Hub and get different answers.
    with view.together("chose the weights"):
        more = saved_from_the_base() if ranks.is_first(view.groups) else None
    view.gather(writes, set(ranks.from_first(view.groups, "shared the weights to save", more)))


def _count(wrapper: UnitModule, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Counts are those of the whole model, and need no other rank."""
    with PlainView(wrapper, method.__name__):
        return method(*args, **kwargs)


def guarding_names(wrapper: UnitModule, children: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """The wrapper's `named_children`, which refuses code that builds the parameters' names from them.

    transformers' `get_parameter_names`, which is widely copied, chooses weights to decay so. It cannot be
    given the right names: it puts a dot after each child's, and activation checkpointing must find the
    wrapped module as a child. It is known by formatting that name and then listing `_parameters`.
    """
    for name, child in children:
        yield (level := _Level(name)), child
        if level.was_formatted:
            vars(wrapper)["_parameters"] = refusal = _NamesRefused(wrapper._parameters.items())
            refusal.wrapper = wrapper


class _Level(str):
    was_formatted = False

    def __format__(self, spec: str) -> str:
        self.was_formatted = True
        return super().__format__(spec)


class _NamesRefused(dict[str, Any]):
    """Stands for a wrapper's `_parameters` until they are next read."""

    wrapper: UnitModule

    def items(self) -> Any:
        vars(self.wrapper)["_parameters"] = dict(super().items())
        return super().items()

    def keys(self) -> Any:
        self.items()
        raise ShardedError(
            "get_parameter_names would give names that no parameter of a wrapped model has, and so none "
            "would get weight decay. Call it before wrapping: the names stay the same."
        )

    __iter__ = keys


_ADAPTED: dict[str, Method] = {
    "generate": _generate,
    "save_pretrained": _save_pretrained,
    "num_parameters": _count,
    "get_nb_trainable_parameters": _count,
    "print_trainable_parameters": _count,
}
