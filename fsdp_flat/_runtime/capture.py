"""How autograd reports on a call: hooks on what it saves, and one node for its weights' gradients."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from .._base import _torch
from .._params.weight import Weight, hook_gradient, spare_hooks
from .._storage.flat_param import FlatParamHandle
from .tape import Call, Tape, Use

_detach = torch.Tensor.detach  # `Weight.detach` would begin an audit
_HOOKS_OF = operator.attrgetter("_backward_hooks")


class Listener(Protocol):
    def wake(self, tape: Tape, call: Call) -> None:
        """Backward is about to use something that the call saved."""

    def deliver(self, tape: Tape, call: Call, grads: list[tuple[FlatParamHandle, Any]]) -> None:
        """Backward has the gradients of the call's weights."""


class Capture:
    """Watches one call. The graph keeps it alive, and with it the tape."""

    def __init__(self, listener: Listener, tape: Tape, call: Call) -> None:
        self.listener, self.tape, self.call = listener, tape, call
        #: Whether the call has saved anything for backward.
        self.saved = False
        self._by_storage: dict[int, Use] = {}
        outer = _torch.saved_tensor_hooks()
        enclosing = getattr(outer and outer[0], "__self__", None)
        #: Someone else's hooks around this call, such as a checkpoint's.
        self._outer: Any = enclosing._outer if isinstance(enclosing, Capture) else outer
        call.saved_elsewhere = self._outer is not None

    def weights(self) -> list[Sequence[torch.Tensor]]:
        """For each use, the tensors that forward computes with. Their gradients come back here."""
        weights: list[Sequence[torch.Tensor]] = []
        inputs: list[torch.Tensor] = []
        hooked = False
        for use in self.call.uses:
            handle = use.handle
            weights.append(plain_weights(handle.views()))
            assert handle.gather is not None
            self._by_storage[handle.gather.buffer.id] = use
            if True in use.trainable:
                inputs += handle.params
                hooked |= _has_hooks(handle)
        if inputs:
            _join_graph(self, weights, *inputs)
        for use, each in zip(self.call.uses, weights, strict=True) if hooked else ():
            _forward_hooks(use.handle, each)
        return weights

    def source_of_weight(self, number: int) -> tuple[FlatParamHandle, int]:
        """The handle and the index behind an output of the weights' node."""
        places = ((use.handle, index) for use in self.call.uses for index in range(len(use.trainable)))
        return next(itertools.islice(places, number, None))

    def hooks(self) -> _torch.SavedTensorHooks:
        if self._outer is not None:
            return self._pack_outer, self._unpack_outer
        pooled = any(use.handle.gather and use.handle.gather.pooled for use in self.call.uses)
        if any(torch.is_autocast_enabled(use.handle.topology.device.type) for use in self.call.uses[:1]):
            return self._pack_cast, self._unpack
        return self._pack_pooled if pooled else self._pack, self._unpack

    def watch_output(self, output: Any) -> None:
        """One more sign of the call, for a checkpoint whose inputs are keywords or in a closure."""
        for each in output if type(output) is tuple else (output,):
            node = each.grad_fn if isinstance(each, torch.Tensor) else None
            if node is not None and _torch.node_number(node) >= self.call.first_node:
                node.register_prehook(self._wake)

    def _wake(self, _: Any) -> None:
        if not self.call.awake:
            self.listener.wake(self.tape, self.call)

    def _pack(self, tensor: torch.Tensor) -> Any:
        self.saved = True
        # Detached, or an output would keep its own node alive. Hooks turn off autograd's version check.
        return (tensor := _detach(tensor)), tensor._version

    def _pack_pooled(self, tensor: torch.Tensor) -> Any:
        """Save a weight without its memory, which goes back to the pool."""
        self.saved = True
        use = self._use_of(tensor)
        if use is None or tensor.is_conj() or tensor.is_neg():
            return (tensor := _detach(tensor)), tensor._version
        return None, (use, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())

    def _pack_cast(self, tensor: torch.Tensor) -> Any:
        """Save autocast's copy of a trained weight as the way to make it, or a rank would hold them all."""
        cast = tensor if tensor._base is None else tensor._base
        node: Any = cast.grad_fn
        if type(node).__name__ == "ToCopyBackward0" and type(tensor) is torch.Tensor and not cast._version:
            source, number = node.next_functions[0]
            if getattr(source, "capture", None) is self and cast.is_contiguous() and not tensor.is_conj():
                handle, index = self.source_of_weight(number)
                use = next(each for each in self.call.uses if each.handle is handle)
                if (cast.device, cast.dtype) == (handle.topology.device, tensor.dtype):
                    self.saved = True
                    return index, (use, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())
        return self._pack_pooled(tensor)

    def _unpack(self, saved: Any) -> torch.Tensor:
        call = self.call
        if not call.awake:
            self.listener.wake(self.tape, call)
        tensor, detail = saved
        if type(detail) is not int:
            return self._weight_for(tensor, *detail)
        if tensor._version != detail:
            raise _modified(f"a {tensor.dtype} tensor of shape {list(tensor.shape)} in {call.label}")
        if call.weights_changed and (use := self._use_of(tensor)):
            _refuse_if_changed(use, tensor)
        return tensor

    def _weight_for(self, cast: int | None, use: Any, dtype: torch.dtype, *view: Any) -> torch.Tensor:
        """A weight that was saved without its memory. `cast` is its number, if autocast had copied it."""
        if not self.call.awake:
            raise RuntimeError(
                f"The weights that {self.call.label} saved are sharded until backward reaches it."
            )
        handle = use.handle
        weight = handle.gather.buffer.typed(dtype).as_strided(*view) if cast is None else handle.views()[cast]
        if self.call.weights_changed:
            _refuse_if_changed(use, weight)
        if cast is None:
            return weight
        with _torch.without_dispatch_modes():
            return weight.to(dtype, copy=True).as_strided(*view)

    def _pack_outer(self, tensor: torch.Tensor) -> Any:
        self.saved = True
        return self._outer[0](tensor)

    def _unpack_outer(self, saved: Any) -> torch.Tensor:
        if not self.call.awake:
            self.listener.wake(self.tape, self.call)
        return self._outer[1](saved)

    def _use_of(self, tensor: torch.Tensor) -> Use | None:
        """Whose gathered copy the tensor is a view of, if anyone's."""
        if (type(tensor) is torch.Tensor or isinstance(tensor, Weight)) and tensor.layout is torch.strided:
            return self._by_storage.get(_torch.storage_id(tensor))
        return None


class _Weights(torch.autograd.Function):
    """One node for all weights of a call. Autograd runs it once, when all their gradients are in.

    Its inputs are the optimizer's parameters, so that `backward(inputs=...)` finds it.
    """

    @staticmethod
    def forward(ctx: Any, capture: Capture, weights: list[list[torch.Tensor]], *params: torch.Tensor) -> Any:
        """Autograd makes the very objects that are returned into this node's outputs."""
        ctx.capture, ctx.source_of_weight = capture, capture.source_of_weight
        ctx.set_materialize_grads(False)
        outputs: list[torch.Tensor] = []
        frozen: list[torch.Tensor] = []
        for use, each in zip(capture.call.uses, weights, strict=True):
            outputs += each
            if False in use.trainable:
                frozen += itertools.compress(each, map(operator.not_, use.trainable))
        if frozen:
            ctx.mark_non_differentiable(*frozen)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        capture: Capture = ctx.capture
        try:
            wanted = [node is not None and _torch.will_run(node) for node, _ in ctx.next_functions]
        except RuntimeError:
            raise RuntimeError(
                "torch.autograd.grad cannot return the gradients of the sharded parameters of "
                f"{capture.call.label}. Call backward(), with inputs=... if need be, and read their `.grad`."
            ) from None
        found, rest, flags = [], iter(grads), iter(wanted)
        for handle, _, trainable, _ in capture.call.uses:
            mine = list(itertools.islice(rest, len(trainable)))
            if True in trainable:
                asked = list(itertools.islice(flags, len(handle.params)))
                if (now := handle.trainable()) != trainable:  # autograd skips what was frozen since
                    asked = list(map(operator.and_, asked, now))
                if False in asked:
                    asked *= len(mine) // len(asked)
                    mine = [grad if flag else None for grad, flag in zip(mine, asked, strict=True)]
                found.append((handle, mine))
        capture.listener.deliver(capture.tape, capture.call, found)
        return (None,) * (2 + len(wanted))


_join_graph = _torch.direct_apply(_Weights)


def plain_weights(views: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """New tensor objects, so that the pool can tell whether the program has kept one."""
    return list(map(_torch.alias_as, itertools.repeat(Weight), views))


def _refuse_if_changed(use: Use, weight: torch.Tensor) -> None:
    """As in a plain model, a change matters only to a backward that needs the old values."""
    handle = use.handle
    param = handle.layout.param_at(int(weight.storage_offset()) * weight.itemsize // use.dtype.itemsize)
    index = param if handle.use_orig_params else 0
    if handle.changes.versions()[index] != use.versions[index]:
        raise _modified(f"`{handle.names[param]}` was changed between the forward and its backward")


def _modified(what: str) -> RuntimeError:
    # It begins as autograd's own error does, which programs and people search for.
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: {what}."
    )


def _has_hooks(handle: FlatParamHandle) -> bool:
    return any(map(_HOOKS_OF, handle.originals)) or bool(handle.params[0]._backward_hooks)


def _forward_hooks(handle: FlatParamHandle, weights: Sequence[torch.Tensor]) -> None:
    """Give the parameters' hooks the whole gradient, as in a plain model."""
    for param in handle.params:
        spare_hooks(param)
    for original, weight in zip(handle.originals, weights, strict=True):
        if original._backward_hooks and weight.requires_grad:
            for hook in original._backward_hooks.values():
                hook_gradient(weight, hook)
