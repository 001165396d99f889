"""`Weight`: what a forward gets in place of a parameter. It lasts for one call, and the parameter longer."""

import itertools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from .._base import _torch

WRITE_CURE = (
    "The change would reach only this rank's copy, and be lost. Change parameters between steps, "
    "or inside summon_full_params."
)
#: Reads `.grad` at the speed of a plain tensor.
grad_of: Callable[[torch.Tensor], torch.Tensor | None] = torch.Tensor.grad.__get__  # type: ignore[union-attr]


def source_of(tensor: Any) -> tuple[Any, int] | None:
    """The handle of a trained weight that a call has bound, and the weight's number in it."""
    capture: Any = getattr(getattr(tensor, "grad_fn", None), "capture", None)
    if not type(capture).__module__.startswith("fsdp_flat."):
        return None
    places = ((use.handle, index) for use in capture.call.uses for index in range(len(use.trainable)))
    return next(itertools.islice(places, tensor.output_nr, None))


class Weight(torch.Tensor):
    """A whole parameter, as forward sees it. Even a write through `.data` changes its version."""

    __torch_function__ = _torch.no_torch_function
    # Makes it an instance of `nn.Parameter`, the one kind of subclass that a compiled graph accepts.
    _is_param = True

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value.device != self.device or value.dtype != self.dtype or not self.is_set_to(value):
            raise RuntimeError(f"A forward assigned to the `.data` of its own parameter. {WRITE_CURE}")

    @property
    def grad(self) -> torch.Tensor | None:
        if (source := source_of(self)) is None:
            return grad_of(self)
        handle, index = source
        caller = sys._getframe(1)
        # The compiler, and a `to()` that changes nothing, look at it too.
        meant = caller.f_code.co_name == "zero_grad" or not caller.f_globals.get("__name__", "").startswith(
            "torch."
        )
        if meant and handle.params[index if handle.use_orig_params else 0].grad is not None:
            raise RuntimeError(
                f"A forward or method read or zeroed the gradient of `{handle.names[index]}`, which is "
                "sharded. Do that on the wrapper or the optimizer, outside the call."
            )
        return None

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        torch.Tensor.grad.__set__(self, value)  # type: ignore[union-attr]

    def requires_grad_(self, requires_grad: bool = True) -> "Weight":
        # Under inference mode it has no graph, so its flag does not say whether the parameter trains.
        if requires_grad != self.requires_grad and not torch.is_inference_mode_enabled():
            raise RuntimeError(
                "A forward froze or unfroze its own parameter, which would not outlast the call. Set "
                "requires_grad between steps, or use detach() or torch.no_grad() in forward."
            )
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)

    def register_hook(self, hook: Callable[[torch.Tensor], Any]) -> Any:
        """As in a plain model, the hook stays for later steps."""
        if (source := source_of(self)) is None:
            return super().register_hook(hook)
        handle, index = source
        return _Both(hook_gradient(self, hook), hook_gradient(handle.originals[index], hook))


class _UnlessNone(NamedTuple):
    hook: Callable[[torch.Tensor], Any]

    def __call__(self, grad: torch.Tensor | None) -> Any:
        return None if grad is None else self.hook(grad)


def hook_gradient(tensor: torch.Tensor, hook: Callable[[torch.Tensor], Any]) -> RemovableHandle:
    """The weights of a call share a node, which hands None to the hooks of those without a gradient."""
    return torch.Tensor.register_hook(tensor, _UnlessNone(hook))


def spare_hooks(param: torch.Tensor) -> None:
    """The weights' node hands None to the parameters behind it, which their hooks do not expect."""
    hooks: dict[Any, Any] = param._backward_hooks or {}
    hooks.update({key: _UnlessNone(hook) for key, hook in hooks.items() if type(hook) is not _UnlessNone})


class _Both(RemovableHandle):
    def __init__(self, *handles: RemovableHandle) -> None:
        self._handles = handles

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
