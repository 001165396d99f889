"""Every change that wrapping the first model makes to torch. None changes what another model computes.

Each patch checks what it assumes of torch, and names itself if that no longer holds. A patched function
ends a compiled graph: one that was traced past it could be reused for shards.

- `norms`: `get_total_norm` covers all ranks.
- `backward`: what happens where autograd's engine starts.
- `module_loading`: `load_state_dict` of a plain module that holds sharded parameters.
- `transforms`: `torch.func` works inside a unit.
- `fsdp1`: the static methods of torch's own FSDP class call ours.

The rest are hooks that torch offers.
"""

import functools

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .._base import _torch
from .._params.stand_in import ShardedParameter, ShardedValue
from .._storage.flat_param import handle_of
from ..errors import ShardedError
from ..optim import steps
from . import backward, fsdp1, module_loading, norms, transforms


@functools.cache
def install() -> None:
    norms.install()
    backward.install()
    transforms.install()
    fsdp1.redirect()
    module_loading.install()
    register_optimizer_step_pre_hook(steps.before_step)
    register_optimizer_step_post_hook(steps.after_step)
    register_module_module_registration_hook(_refuse_ddp)
    _torch.allow_foreach(ShardedParameter, ShardedValue)


def _refuse_ddp(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    if module is not None and isinstance(parent, nn.parallel.DistributedDataParallel):
        ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
        if any(handle_of(param) and name not in ignored for name, param in module.named_parameters()):
            raise ShardedError(
                "DistributedDataParallel would overwrite every rank's shards with the first rank's. A "
                "sharded model averages its own gradients, so use it as it is."
            )
