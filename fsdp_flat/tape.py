"""The record of a forward: which units it called, and how autograd reports back on each call.

Backward replays a tape in reverse. Autograd runs its nodes from the newest to the oldest, so any
sign of a call (a saved tensor is unpacked, gradients arrive) tells how far the replay has to go.
Each rank then gathers and reduces in the same order, whichever parameters it used, and nothing has
to find a unit's outputs.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from . import _torch
from .bindings import Weight
from .flat_param import FlatParamHandle
from .options import Options
from .precision import Buffers

_SERIALS = itertools.count()


class Listener(Protocol):
    def wake(self, call: "Call") -> None:
        """Backward is about to use something that the call saved."""

    def deliver(self, call: "Call", hand_over: Callable[[], None]) -> None:
        """Backward has the gradients of the call's weights, which `hand_over` gives to its handles."""


class Tape:
    def __init__(
        self, listener: Listener, opened: set[FlatParamHandle], family: list[FlatParamHandle]
    ) -> None:
        self.listener = listener
        self.serial = next(_SERIALS)
        #: Each call twice: where it began and where it ended.
        self.events: list[Call] = []
        #: The handles whose shards were made ready for this forward.
        self.opened = opened
        self.family = family
        #: The handles that a call so far has trained. The earliest call reduces for them all.
        self.trained: set[FlatParamHandle] = set()


class Use(NamedTuple):
    """A handle, as one call found it."""

    handle: FlatParamHandle
    dtype: torch.dtype
    trainable: tuple[bool, ...]
    versions: list[int]


class Call:
    """One forward of one unit, with gradients enabled. The graph keeps it, and so its tape, alive."""

    def __init__(
        self, tape: Tape, uses: list[Use], options: Options, buffers: Buffers | None, label: str
    ) -> None:
        self.tape, self.uses, self.options, self.label = tape, uses, options, label
        self.buffers = weakref.ref(buffers) if buffers else None  #: if it ran with them in low precision
        self.began = len(tape.events)
        self.ended: int | None = None
        tape.events.append(self)
        #: The handles that are reduced when the replay has passed this call.
        self.reduces = [
            use.handle for use in uses if True in use.trainable and use.handle not in tape.trained
        ]
        tape.trained.update(self.reduces)
        #: False for a frozen unit that backward will not enter.
        self.needs_weights = any(True in use.trainable for use in uses)
        #: Whether backward holds its weights now.
        self.awake = False
        self._saved = False
        self._changed: list[Use] = []
        self._by_storage: dict[int, Use] = {}
        outer = _torch.saved_tensor_hooks()
        enclosing = getattr(outer and outer[0], "__self__", None)
        #: Someone else's hooks around this call, such as a checkpoint's.
        self._outer: _torch.SavedTensorHooks | None = (
            enclosing._outer if isinstance(enclosing, Call) else outer
        )

    def weights(self) -> list[list[torch.Tensor]]:
        """For each use, the tensors that forward computes with. Their gradients come back here."""
        views = [use.handle.views() for use in self.uses]
        self._by_storage = {
            _torch.storage_id(each[0]): use for each, use in zip(views, self.uses, strict=True)
        }
        inputs = [param for use in self.uses if True in use.trainable for param in _graph_inputs(use.handle)]
        if not inputs:
            return [plain_weights(each) for each in views]
        flat = iter(_Capture.apply(self, views, *inputs))
        weights = [list(itertools.islice(flat, len(each))) for each in views]
        for use, each in zip(self.uses, weights, strict=True):
            _forward_hooks(use.handle, each)
        return weights

    def end(self, inputs_need_grad: Callable[[], bool]) -> None:
        self.ended = len(self.tape.events)
        self.tape.events.append(self)
        # The inputs count too, so that a rank whose forward returned early decides as the others.
        self.needs_weights = self.needs_weights or self._saved or (bool(self.uses) and inputs_need_grad())

    def check_versions(self) -> None:
        """Note which parameters have changed since the forward. Backward may not need those."""
        self._changed = [use for use in self.uses if use.handle.versions() != use.versions]

    def hooks(self) -> torch.autograd.graph.saved_tensors_hooks:
        if self._outer is not None:
            return torch.autograd.graph.saved_tensors_hooks(self._pack_outer, self._unpack_outer)
        pooled = any(use.handle.gather.pooled for use in self.uses)  # type: ignore[union-attr]
        return torch.autograd.graph.saved_tensors_hooks(
            self._pack_pooled if pooled else self._pack, self._unpack
        )

    def _pack(self, tensor: torch.Tensor) -> Any:
        self._saved = True
        # Detached, or an output would keep its own node alive. Hooks turn off autograd's version check.
        return tensor.detach(), tensor._version

    def _pack_pooled(self, tensor: torch.Tensor) -> Any:
        self._saved = True
        use = self._use_of(tensor)
        if use is None or tensor.is_conj() or tensor.is_neg():
            return tensor.detach(), tensor._version
        return None, (use.handle, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())

    def _unpack(self, saved: Any) -> torch.Tensor:
        if not self.awake:
            self.tape.listener.wake(self)
        tensor, detail = saved
        if tensor is None:  # a view of a gathered copy, whose memory went back to the pool
            handle, dtype, *geometry = detail
            if not self.awake:
                raise RuntimeError(
                    f"The weights that {self.label} saved are sharded until backward reaches it."
                )
            tensor = handle.gather.buffer.typed(dtype).as_strided(*geometry)
            if self._changed:
                self._refuse_if_changed(handle, tensor)
        elif tensor._version != detail:
            raise _modified(f"a {tensor.dtype} tensor of shape {list(tensor.shape)} in {self.label}")
        elif self._changed and (use := self._use_of(tensor)):
            self._refuse_if_changed(use.handle, tensor)
        return tensor

    def _pack_outer(self, tensor: torch.Tensor) -> Any:
        self._saved = True
        return self._outer[0](tensor)  # type: ignore[index]

    def _unpack_outer(self, saved: Any) -> torch.Tensor:
        if not self.awake:
            self.tape.listener.wake(self)
        return self._outer[1](saved)  # type: ignore[index]

    def _use_of(self, tensor: torch.Tensor) -> Use | None:
        """Whose gathered copy the tensor is a view of, if anyone's."""
        if type(tensor) in _DENSE_TYPES and tensor.layout is torch.strided:
            return self._by_storage.get(_torch.storage_id(tensor))
        return None

    def _refuse_if_changed(self, handle: FlatParamHandle, weight: torch.Tensor) -> None:
        for _, dtype, _, versions in (use for use in self._changed if use.handle is handle):
            param = handle.layout.param_at(int(weight.storage_offset()) * weight.itemsize // dtype.itemsize)
            index = param if handle.use_orig_params else 0
            if handle.versions()[index] != versions[index]:
                raise _modified(f"`{handle.names[param]}` was changed between the forward and its backward")


_DENSE_TYPES = (torch.Tensor, Weight)


def plain_weights(views: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """New tensor objects, so that the pool can tell whether the program has kept one."""
    return [_torch.alias_as(Weight, view) for view in views]


def _modified(what: str) -> RuntimeError:
    # It begins as autograd's own error does, which programs and people search for.
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace operation: "
        f"{what}."
    )


def _graph_inputs(handle: FlatParamHandle) -> list[torch.Tensor]:
    """The optimizer's parameters stand in the graph, so that `backward(inputs=...)` finds them."""
    if not any(param._backward_hooks for param in handle.params):
        return handle.params  # type: ignore[return-value]
    if not handle.use_orig_params:
        raise RuntimeError(
            f"The flat parameter of {handle.label} has a hook, but no gradient flows through it. Register "
            "the hook on the model's own parameters before wrapping, or wrap with use_orig_params=True."
        )
    # Autograd would call their hooks with None. `_forward_hooks` gives them the whole gradient.
    return [
        param.detach().requires_grad_(param.requires_grad) if param._backward_hooks else param
        for param in handle.params
    ]


def _forward_hooks(handle: FlatParamHandle, weights: list[torch.Tensor]) -> None:
    with _torch.without_torch_function():
        for original, weight in zip(handle.originals, weights, strict=True):
            if original._backward_hooks and weight.requires_grad:
                for hook in original._backward_hooks.values():
                    weight.register_hook(lambda grad, hook=hook: None if grad is None else hook(grad))


class _Capture(torch.autograd.Function):
    """One node for all weights of a call. Autograd runs it once, when all their gradients are in."""

    @staticmethod
    def forward(ctx: Any, call: Call, views: list[list[torch.Tensor]], *params: torch.Tensor) -> Any:
        ctx.call = call
        ctx.set_materialize_grads(False)
        weights: list[torch.Tensor] = []
        frozen: list[torch.Tensor] = []
        for use, each in zip(call.uses, views, strict=True):
            made = plain_weights(each)
            weights += made
            if False in use.trainable:
                frozen += [weight for weight, trains in zip(made, use.trainable, strict=True) if not trains]
        ctx.mark_non_differentiable(*frozen)
        return tuple(weights)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        call: Call = ctx.call
        try:
            wanted = [node is not None and _torch.will_run(node) for node, _ in ctx.next_functions]
        except RuntimeError:
            raise RuntimeError(
                f"torch.autograd.grad cannot return the gradients of the sharded parameters of {call.label}. "
                "Call backward(), with inputs=... if need be, and read their `.grad`."
            ) from None

        def hand_over() -> None:
            rest, flags = iter(grads), iter(wanted)
            for handle, _, trainable, _ in call.uses:
                mine = list(itertools.islice(rest, len(trainable)))
                if True in trainable:
                    asked = list(itertools.islice(flags, len(handle.params)))
                    if False in asked:
                        asked *= len(mine) // len(asked)
                        mine = [grad if flag else None for grad, flag in zip(mine, asked, strict=True)]
                    handle.gradient.add(dense(mine))

        call.tape.listener.deliver(call, hand_over)
        return (None,) * (2 + len(wanted))


def dense(grads: list[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """Gradients as plain values: not sparse, and outside the graph that `create_graph` builds."""
    return [
        grad if grad is None or not (grad.is_sparse or grad.requires_grad) else grad.detach().to_dense()
        for grad in grads
    ]
