"""Loads a model's state dict: all of it on all ranks, or nothing on any.

The modules' own loading code and hooks run against stand-ins, which only note what they are given.
Once every rank has found the dict sound, each copies its own pieces. Nothing is gathered.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from .._base._torch import no_torch_function
from .._comm.outcomes import together
from .._construction.survey import flat_key
from .._params.place import Sharded
from .._runtime.operations import operation
from .._runtime.unit import WRAPPED, UnitModule, wrappers_in
from .._runtime.updates import loading
from .._storage.flat_param import FlatParamHandle, handle_of
from ..api import StateDictType
from . import _torch, scattering, settings
from .model import sharded_handles, showing
from .names import Names, handles_in
from .ranks import groups_of, is_first
from .values import Extent, Form, Kind, as_value, export, is_cut, whole_shape


class Incoming(nn.Parameter):
    """Stands for a whole parameter during a load. It gets values only if a hook computes with it."""

    handle: FlatParamHandle
    number: int
    piece: torch.Tensor
    #: What the parameter is to become, if anything.
    source: torch.Tensor | None = None
    _is_private = False

    __torch_function__ = no_torch_function

    @classmethod
    def for_handle(cls, handle: FlatParamHandle, pieces: list[torch.Tensor]) -> list["Incoming"]:
        made, options = [], {"dtype": handle.params[0].dtype, "device": handle.topology.device}
        for number, (piece, flag) in enumerate(zip(pieces, handle.trainable(), strict=True)):
            made.append(_torch.shell(cls, whole_shape(handle, number), requires_grad=flag, **options))
            made[-1].handle, made[-1].number, made[-1].piece = handle, number, piece
        return made

    def copy_(self, source: Any, non_blocking: bool = False) -> torch.Tensor:
        if self._is_private or not isinstance(source, torch.Tensor) or source.shape != self.shape:
            self.whole().copy_(source)
        else:
            source = source.detach()[...].clone() if isinstance(source, Sharded) else source  # which gathers
            self.source = source.whole() if isinstance(source, Incoming) else source
        return self

    @property
    def data(self) -> torch.Tensor:
        return self.whole()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.source, self._is_private = value, True

    def whole(self) -> torch.Tensor:
        """A copy that may be edited. Unless a whole tensor has been loaded, all ranks gather it."""
        handle, number, source = self.handle, self.number, self.source
        if not self._is_private:
            if source is not None and type(source) in (torch.Tensor, nn.Parameter):
                self.source = source.detach().to(self.device, self.dtype, copy=True)
            else:
                pieces: list[torch.Tensor | None] = [None] * len(handle.originals)
                pieces[number] = self.piece if source is None else Extent.of(handle, number).take(source)
                action = f"read `{handle.names[number]}` in load_state_dict()"
                self.source = export(handle, pieces, self.dtype, Form(Kind.WHOLE), action)[number]
            self._is_private = True
        assert self.source is not None
        return self.source

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls.whole, (args, kwargs or {}))
        return func(*args, **kwargs)


class _Walk:
    """`nn.Module.load_state_dict`'s descent, but past wrappers, in linear time, and with a way back."""

    def __init__(self, metadata: Mapping[str, Any], assign: bool, flat: bool) -> None:
        self._metadata, self._assign, self._flat = metadata, assign, flat
        self.keys = _torch.IncompatibleKeys([], [])
        self.errors: list[str] = []
        self.undo: list[Callable[[], object]] = []
        #: The values that came as flat parameters.
        self.flat_sources: dict[FlatParamHandle, list[torch.Tensor]] = {}

    def load(self, module: nn.Module, state: dict[str, Any], prefix: str) -> None:
        metadata = dict(self._metadata.get(prefix[:-1], {}))
        if self._assign:
            metadata["assign_to_params_buffers"] = True
        arguments = (state, prefix, metadata, True, *self.keys, self.errors)
        if isinstance(module, UnitModule):
            for hook in module._load_state_dict_pre_hooks.values():
                hook(*arguments)
            if self._flat:
                self._take_flat_params(module._unit.own, state, prefix)
            self.load(module._modules[WRAPPED], state, prefix)  # type: ignore[arg-type]
        else:
            self._remember(module)
            module._load_from_state_dict(*arguments)
            children = dict(module._modules.items())  # TorchScript's is no dict
            parts: dict[str, dict[str, Any]] = {name: {} for name in children}
            for key, value in state.items() if parts else ():
                name, dot, _ = key[len(prefix) :].partition(".")
                if dot and name in parts and key.startswith(prefix):
                    parts[name][key] = value
            for name, child in children.items():
                if child is not None:
                    self.load(child, parts[name], f"{prefix}{name}.")
        for hook in module._load_state_dict_post_hooks.values():
            hook(module, self.keys)

    def _take_flat_params(self, handles: list[FlatParamHandle], state: dict[str, Any], prefix: str) -> None:
        for number, handle in enumerate(handles):
            key = prefix + flat_key(number)
            if handle.summoned:
                raise RuntimeError("A local state dict cannot be loaded while the parameters are whole.")
            if key not in state:
                self.keys.missing_keys.append(key)
                continue
            value, extent = state.pop(key), Extent.of(handle, None)
            extent.check(value, f'"{key}" of a local state dict, which fits one wrapping only', RuntimeError)
            pieces = handle.cut.own.views(extent.take(value))
            self.flat_sources[handle] = [as_value(handle, *each) for each in enumerate(pieces)]

    def _remember(self, module: nn.Module) -> None:
        """Note how to restore what is not sharded, which the module loads at once."""
        for tensors in module._parameters, module._buffers:
            for name, tensor in tensors.items():
                if tensor is None or isinstance(tensor, Incoming) or nn.parameter.is_lazy(tensor):
                    continue
                if name not in module._non_persistent_buffers_set:
                    self.undo.append(_restorer(tensors, name, tensor))
        if type(module).set_extra_state is not nn.Module.set_extra_state:
            extra = copy.deepcopy(module.get_extra_state())
            self.undo.append(lambda: module.set_extra_state(extra))


def _restorer(tensors: dict[str, Any], name: str, tensor: torch.Tensor) -> Callable[[], None]:
    saved = tensor.detach().clone()

    def restore() -> None:
        tensors[name] = tensor
        if tensor.shape == saved.shape:
            tensor.detach().copy_(saved)
        else:
            tensor.data = saved

    return restore


def is_needed(module: nn.Module) -> bool:
    """Whether torch's own `load_state_dict` would not do for a module."""
    return bool(wrappers_in(module)) or not all(handle.bound for handle in handles_in(module))


@operation("load_state_dict()")
def load_as_set(model: nn.Module, state: Any, strict: bool, assign: bool) -> Any:
    """`model.load_state_dict`, which follows `state_dict_type`. All ranks must call it."""
    chosen, handles = settings.of(model), set(sharded_handles(model, "load_state_dict()"))
    # torch's `set_state_dict` puts the model's own parameters in place of any that it was not given.
    if own := [k for k, v in state.items() if handle_of(v) in handles] if isinstance(state, Mapping) else []:
        state = copy.copy(state)
        for key in own:
            del state[key]
    # Its `broadcast_from_rank0` sets this option, and sends no weight that lies in a flat parameter.
    if getattr(chosen.optim_state_dict_config, "rank0_only", False) and any(map(is_cut, handles)):
        state = _from_first_if_only_there(Names(model), state)
    flat = (
        chosen.state_dict_type is StateDictType.LOCAL_STATE_DICT
        and settings.model_form(model).kind is Kind.FLAT
    )
    return load_state_dict(model, state, strict, assign, flat)


def _from_first_if_only_there(names: Names, state: Any) -> Any:
    has_weights = isinstance(state, Mapping) and any(map(names.place, state))
    bits = has_weights << (not is_first(names.groups))  # one bit for the first rank, one for the others
    for group in names.groups:
        bits = group.channel.agree("called load_state_dict()", bits=bits).bits
    return scattering.model_state(names, state) if bits == 1 else state


def load_state_dict(
    model: nn.Module, state: Mapping[str, Any], strict: bool, assign: bool, flat: bool
) -> Any:
    """Load whole or sharded values, or with `flat` a local state dict. All ranks must call it."""
    handles = sharded_handles(model, "load_state_dict()")
    walk = _Walk(getattr(state, "_metadata", {}), assign, flat)
    try:
        with together(groups_of(handles), "called load_state_dict()"):
            if not isinstance(state, Mapping):
                raise TypeError(f"state_dict must be a dict, not {type(state).__name__}.")
            targets = {handle: handle.pieces() for handle in handles}
            with showing(
                {h: [None] * len(p) if flat else Incoming.for_handle(h, p) for h, p in targets.items()}
            ):
                walk.load(model, dict(state), "")
                _raise_errors(model, walk, strict)
                sources = walk.flat_sources if flat else {h: _sources(h, assign) for h in handles}
        if not strict:
            _check_same_keys(handles, sources)
    except BaseException:
        for undo in reversed(walk.undo):
            undo()
        raise
    with loading(handles, "load_state_dict()"):
        for handle, values in sources.items():
            _write(handle, targets[handle], values)
    return walk.keys


def _raise_errors(model: nn.Module, walk: _Walk, strict: bool) -> None:
    # In torch's words, which scripts look for.
    listed = zip(("Missing", "Unexpected"), walk.keys, strict=True) if strict else ()
    errors = [
        f"{kind} key(s) in state_dict: " + ", ".join(f'"{key}"' for key in keys) + "."
        for kind, keys in listed
        if keys
    ]
    if errors := errors + walk.errors:
        heading = f"Error(s) in loading state_dict for {type(model).__name__}, so nothing was loaded:"
        raise RuntimeError("\n\t".join([heading, *errors]))


def _sources(handle: FlatParamHandle, assign: bool) -> list[Any]:
    """What each parameter was given, by a copy or by taking its stand-in's place."""
    bindings = handle.bindings()
    assert bindings is not None
    sources = [each.source if isinstance(each, Incoming) else each for each in bindings.current()]
    dtype = handle.params[0].dtype
    for number, source in enumerate(sources):
        if source is not None:
            Extent.of(handle, number).check(source, f'"{handle.names[number]}"', RuntimeError)
            if assign and source.dtype != dtype:
                raise RuntimeError(
                    f'Cannot load "{handle.names[number]}": assign=True cannot make a sharded parameter of '
                    f"{dtype} into {source.dtype}. Cast the model first, or leave out assign."
                )
    return sources


def _check_same_keys(handles: list[FlatParamHandle], sources: dict[FlatParamHandle, list[Any]]) -> None:
    """A parameter that only some ranks were given would become part new and part old."""
    problem = None
    for group in groups_of(handles):
        shared = [handle for handle in handles if group in handle.topology.groups]
        given = [each is not None for h in shared for each in sources.get(h, [None] * len(h.originals))]
        said = group.channel.agree("compared the keys for load_state_dict()", value=bytes(given)).values
        if len(said) > 1:
            names = (name for handle in shared for name in handle.names)
            problem = next(name for name, *flags in zip(names, *said, strict=True) if len(set(flags)) > 1)
    with together(groups_of(handles), "compared the keys for load_state_dict()"):
        if problem:
            raise RuntimeError(
                f'Only some ranks\' state_dict has "{problem}", so nothing was loaded. Give all ranks the '
                "same keys, or use set_model_state_dict with broadcast_from_rank0=True."
            )


def _write(handle: FlatParamHandle, targets: list[torch.Tensor], sources: list[Any]) -> None:
    for number, (target, source) in enumerate(zip(targets, sources, strict=True)):
        if source is None:
            continue
        if target.numel() or _torch.is_foreign(source):
            piece = Extent.of(handle, number).take(source)
            if piece.data_ptr() != target.data_ptr():  # else DCP has loaded it in place
                target.copy_(piece)
                continue
        torch.autograd.graph.increment_version(target)  # so that all ranks refuse a stale backward
