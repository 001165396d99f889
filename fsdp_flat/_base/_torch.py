"""Every private torch function that the package needs. `test/patches/test_torch_names.py` checks each.

The dictionaries of `nn.Module` (`_parameters`, `_buffers`, `_modules`, the hooks) and
`Tensor._version` are used where they are needed.
"""

import contextlib
import datetime
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import _foreach_utils, _python_dispatch

SavedTensorHooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]

# torch 2.13 renamed these two, and warns about the names that 2.11 has.
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

#: `alias_as(cls, tensor)`: the same memory and version counter, but no view to autograd.
alias_as: Callable[..., Any] = torch.Tensor._make_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
without_torch_function: Any = torch._C.DisableTorchFunctionSubclass
#: `torch.inference_mode` without its Python part. If Ctrl-C cuts that short, the thread's grad mode is
#: put back at some later time, when the traceback is freed.
inference_mode: Any = torch._C._InferenceMode
with_torch_function: Any = torch._C._EnableTorchFunction
without_dispatch_modes: Any = _python_dispatch._disable_current_modes
#: False for a sparse tensor, and for one that a `torch.func` transform has wrapped.
has_storage: Callable[[torch.Tensor], bool] = torch._C._has_storage
#: Whether the running backward reaches a node. Raises for a leaf that `autograd.grad` asks for.
will_run: Callable[[Any], bool] = torch._C._will_engine_execute_node
#: Tells the running backward from those around it, as under a reentrant checkpoint.
backward_id: Callable[[], int] = torch._C._current_graph_task_id
running_node: Callable[[], Any] = torch._C._current_autograd_node
#: Autograd numbers the nodes that a thread makes.
next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr
in_func_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active
#: `saved_tensors_hooks`, without an object and its three calls.
push_saved_tensor_hooks: Callable[..., None] = torch._C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks: Callable[[], None] = torch._C._autograd._pop_saved_tensors_default_hooks
storage_id: Callable[[torch.Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]

_NO_LABEL = contextlib.nullcontext()


def in_backward() -> bool:
    return backward_id() != -1


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without the walk over its arguments that only `torch.func` needs."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def in_function_forward() -> bool:
    """Whether the forward of an `autograd.Function` is running. A mere `no_grad` leaves this mode on."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def set_version(tensor: torch.Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the running backward succeeds. If it fails, autograd drops the callback."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def allow_foreach(*kinds: type) -> None:
    """List tensor classes among those that torch's clipping gives to `_foreach_` kernels, as DTensor does."""
    _foreach_utils._foreach_supported_types.extend(kinds)  # type: ignore[arg-type]


def collectives_launched() -> int:
    """Grows with each collective of this process, on any group."""
    groups = [group for group, (kind, _) in dist.distributed_c10d._world.pg_map.items() if kind != "fake"]
    return sum(group._get_sequence_number_for_group() for group in groups)  # type: ignore[attr-defined]


def saved_tensor_hooks() -> SavedTensorHooks | None:
    """The innermost `torch.autograd.graph.saved_tensors_hooks` in force."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def node_number(node: Any) -> int:
    return node._sequence_nr()


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors use the storage, plus a constant."""
    return torch._C._storage_Use_Count(storage._cdata)


def group_timeout(group: dist.ProcessGroup, device: torch.device) -> datetime.timedelta:
    return group._get_backend(device).options._timeout


def backend_names(group: dist.ProcessGroup) -> dict[str, str]:
    """By type of device, for a group that torch's registry does not know."""
    return {device.type: group._get_backend(device).name() for device in group._device_types}


def launch_count(group: Any, device: torch.device) -> int:
    """Grows with each collective that this rank hands to the group's backend for the device."""
    return group._get_backend(device)._get_sequence_number_for_group()


def group_exists(group: dist.ProcessGroup) -> bool:
    return group in dist.distributed_c10d._world.pg_map


def profiler_label(action: str, unit: str) -> contextlib.AbstractContextManager[Any]:
    """A range in a `torch.profiler` trace, which costs next to nothing while none is recorded."""
    if torch.autograd.profiler._is_profiler_enabled:
        return torch.profiler.record_function(f"fsdp_flat.{action} {unit}")
    return _NO_LABEL


def innermost_step_hooks(optimizer: Any, before: Callable[..., Any], after: Callable[..., Any]) -> None:
    """Make these the last of an optimizer's pre-hooks and the first of its post-hooks."""
    for hooks, hook, last in (
        (optimizer._optimizer_step_pre_hooks, before, True),
        (optimizer._optimizer_step_post_hooks, after, False),
    ):
        hooks[hook] = hook
        hooks.move_to_end(hook, last)
