"""`Weight`: what a forward gets in place of a parameter. It lasts for one call, and the parameter longer.

A weight shares its parameter's `__dict__`. So it has the parameter's attributes, and finds it by `_origin`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from .._base import _torch
from .place import WRITE_CURE, Role

#: Autograd's own `.grad` of a tensor, past any class's.
grad_of: Callable[[torch.Tensor], torch.Tensor | None] = torch.Tensor.grad.__get__  # type: ignore[union-attr]
set_grad: Callable[[torch.Tensor, Any], None] = torch.Tensor.grad.__set__  # type: ignore[union-attr]
share_attributes: Callable[[torch.Tensor, dict[str, Any]], None] = vars(torch.Tensor)["__dict__"].__set__


def source_of(tensor: Any) -> tuple[Any, int] | None:
    """The handle of a weight that a call has bound, and the weight's number in it."""
    if isinstance(tensor, Weight) and (origin := vars(tensor).get("_origin")):
        access = origin.place.find_access()
        return access and (access.handle, origin.place.index)
    # Autograd unpacks a saved weight as a new, plain tensor.
    find = getattr(getattr(tensor, "grad_fn", None), "source_of_weight", None)
    return find and find(tensor.output_nr)


class _AllTrue(torch.Tensor):
    """The result of comparing a parameter with itself, which a dict or a list takes as a match."""

    __torch_function__ = _torch.no_torch_function

    def __bool__(self) -> bool:
        return True


def same_parameter(one: Any, other: Any) -> torch.Tensor | None:
    """`one == other`, if they are two objects for one parameter."""
    origin = vars(one).get("_origin")
    if one is other or not isinstance(other, torch.Tensor) or vars(other).get("_origin") is not origin:
        return None
    if origin is None or origin.role is not Role.PARAMETER:
        return None
    true = torch.ones((), dtype=torch.bool, device=one.device)
    return _torch.alias_as(_AllTrue, true.expand(origin.shape))


class Weight(torch.Tensor):
    """A whole parameter, as forward sees it. Even a write through `.data` changes its version."""

    __torch_function__ = _torch.no_torch_function
    # Makes it an instance of `nn.Parameter`, the one kind of subclass that a compiled graph accepts.
    _is_param = True

    def __hash__(self) -> int:
        return origin.place.key if (origin := vars(self).get("_origin")) else id(self)

    def __eq__(self, other: Any) -> Any:
        return same_parameter(self, other) or super().__eq__(other)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return torch.Tensor.detach(self).clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return torch.nn.Parameter(torch.Tensor.detach(self).clone(), self.requires_grad)

    def detach(self) -> torch.Tensor:
        self._audit()
        return torch.Tensor.detach(self)

    def numpy(self, *, force: bool = False) -> Any:
        self._audit()
        return super().numpy(force=force)

    def _audit(self) -> None:
        """NumPy, collectives and custom kernels write without changing the version."""
        if not torch.compiler.is_compiling() and (source := source_of(self)):
            source[0].audit.watch(self)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """`Module.to` sets it to itself, which is no write."""
        alike = isinstance(value, torch.Tensor) and (value.device, value.dtype) == (self.device, self.dtype)
        if not (alike and self.is_set_to(value)):
            raise RuntimeError(f"A forward assigned to the `.data` of its own parameter. {WRITE_CURE}")

    def set_(self, source: Any = None, *args: Any, **kwargs: Any) -> "Weight":
        """So does a parametrization, which then registers the weight as a parameter."""
        self.data = source
        if type(self) is Weight:
            self.__class__ = _Registrable
        return self

    @property
    def grad(self) -> torch.Tensor | None:
        """The parameter's, which is sharded."""
        if torch.compiler.is_compiling() or (source := source_of(self)) is None:
            return None
        handle, index = source
        return handle.params[index if handle.use_orig_params else 0].grad

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if (source := source_of(self)) is None:
            return
        handle, index = source
        if handle.use_orig_params:
            handle.params[index].grad = value
        elif value is not None or handle.params[0].grad is not None:
            raise RuntimeError(
                f"A forward or method set or zeroed the gradient of `{handle.names[index]}`, which is part "
                "of a flat parameter. Do that on the wrapper or the optimizer, outside the call."
            )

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
        if self.grad_fn is None or (source := source_of(self)) is None:
            return super().register_hook(hook)
        handle, index = source
        with _torch.without_torch_function():
            return _Both(hook_gradient(self, hook), hook_gradient(handle.originals[index], hook))


class _Registrable(Weight):
    """`register_parameter` takes only a tensor that no operation has made."""

    grad_fn = None


@functools.cache
def weight_class(kind: type) -> type:
    """For a forward that asks for a subclass of `nn.Parameter`, or calls its methods."""
    return type(kind.__name__, (kind, Weight), {"__hash__": Weight.__hash__})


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
