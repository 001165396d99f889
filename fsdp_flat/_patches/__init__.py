"""Hooks into torch, which refuse or correct what would go wrong on shards.

They are installed when the first model is wrapped, and change no result of other models. They do end
a compiled graph: one that was traced past them could be reused for shards, or for aliases of their gradients.

- `steps`: the checks before every optimizer step.
- `fit`: those before an optimizer's first step, with the trial in `elementwise`.
- `norms`: makes torch's own clipping cover all ranks.
- `backward`: what happens where autograd's engine starts.
- `fsdp1`: sends calls of torch's own FSDP class to ours.
- `module_loading`: `load_state_dict` of a plain module that holds sharded parameters.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .._base import _torch
from .._runtime.capture import Capture
from .._runtime.unit import units_in
from .._runtime.watching import WATCH
from .._storage.flat_param import handle_of
from ..errors import ShardedError
from . import backward, fit, fsdp1, module_loading, norms, steps


def watch(wrapper: nn.Module) -> None:
    """Guard a model that has just been wrapped."""
    install()
    fit.enrol(wrapper)
    WATCH.enrol(units_in(wrapper))


@functools.cache
def install() -> None:
    register_optimizer_step_pre_hook(steps.check_step)
    register_optimizer_step_post_hook(steps.end_step)
    ddp: Any = nn.parallel.DistributedDataParallel
    ddp.__init__ = _refusing_shards(ddp.__init__)
    _intercept(nn.utils.get_total_norm, norms.norm_over_ranks)  # which `clip_grad_norm_` calls
    _intercept(torch.autograd.graph.disable_saved_tensors_hooks, _step_aside)
    _torch.around_backward(backward.start)
    fsdp1.redirect()
    module_loading.install()


def _intercept(decorated: Any, replacement: Callable[..., Any]) -> None:
    """Have a decorated function call `replacement(original, ...)`.

    The function itself stays, so this reaches code that has imported it already, under any name, and
    torch.compile still knows it.
    """
    (cell,) = decorated.__closure__
    cell.cell_contents = functools.wraps(cell.cell_contents)(
        functools.partial(replacement, cell.cell_contents)
    )


def _refusing_shards(construct: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(construct)
    def checked(self: nn.Module, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
        if any(handle_of(param) and name not in ignored for name, param in module.named_parameters()):
            raise ShardedError(
                "DistributedDataParallel would overwrite every rank's shards with the first rank's. A "
                "sharded model averages its own gradients, so use it as it is."
            )
        construct(self, module, *args, **kwargs)

    return checked


def _step_aside(disable: Callable[..., Iterator[None]], error_message: str) -> Iterator[None]:
    """torch.func's grad, vjp and jacrev refuse saved-tensor hooks, so those of running units leave.

    What is saved meanwhile keeps its gathered copy until backward, as any tensor that points there.
    """
    with contextlib.ExitStack() as stack:
        while (top := _torch.saved_tensor_hooks()) and isinstance(getattr(top[0], "__self__", None), Capture):
            _torch.pop_saved_tensor_hooks()
            stack.callback(_torch.push_saved_tensor_hooks, *top)
        yield from disable(error_message)
