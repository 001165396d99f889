"""Loss scaling for gradients that are split among ranks."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.amp.grad_scaler import GradScaler, OptState

from fsdp_flat._comm import any_rank
from fsdp_flat._storage.flat_param import all_handles, handle_of

from ._base import _torch
from ._runtime.operations import operation

__all__ = ["ShardedGradScaler"]


def _steps_in_backward(output: torch.Tensor) -> bool:
    """Whether a backward from this would update a model under `step_in_backward`."""
    stepping = {handle for handle in all_handles() if handle.gradient.after_reduce}
    nodes: list[Any] = [output.grad_fn] if stepping else []
    seen = {None}
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            if hasattr(node, "variable") and handle_of(node.variable) in stepping:
                return True
            nodes += (following for following, _ in node.next_functions)
    return False


class ShardedGradScaler(GradScaler):
    """A ``torch.amp.GradScaler`` whose ranks skip a step together.

    An overflow shows only in the shard that holds it, so the ranks of ``process_group`` (by default all)
    compare notes. All of them must call ``unscale_`` and ``step``, for the same optimizers in the same
    order. Gradients may be fp16, may lie on the CPU while the loss is on an accelerator, and may be
    missing on a rank altogether.

    The other arguments are ``GradScaler``'s. As there, ``device="cuda"`` turns scaling off with a
    warning on a machine without CUDA, so CPU ranks pass ``device="cpu"``.
    """

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        backoff_factor: float = 0.5,
        growth_factor: float = 2.0,
        growth_interval: int = 2000,
        enabled: bool = True,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(
            device=device,
            init_scale=init_scale,
            growth_factor=growth_factor,
            backoff_factor=backoff_factor,
            growth_interval=growth_interval,
            enabled=enabled,
        )
        self.process_group = process_group

    def scale(self, outputs: Any) -> Any:
        """Multiply a tensor, or each of several, by the scale. The result has the tensor's dtype."""
        if not self._enabled or not isinstance(outputs, torch.Tensor | Iterable):
            return super().scale(outputs)
        if not isinstance(outputs, torch.Tensor):
            scaled = map(self.scale, outputs)
            return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled
        if _steps_in_backward(outputs):
            raise RuntimeError(
                "step_in_backward would apply gradients before they are unscaled. Use the usual step with a "
                "gradient scaler, or train in bfloat16, which needs none."
            )
        return super().scale(outputs).to(outputs.dtype)

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> float | None:
        """Unscale if that is still to do, then step unless any rank overflowed. All ranks must call it."""
        # GradScaler lets a fused optimizer skip inside its kernel, to spare the host a wait. Here the host
        # knows the verdict anyway, and a kernel on the CPU would read the accelerator's scale and flag
        # before their copies have arrived. So every optimizer takes the same path.
        if not self._enabled:
            return super().step(optimizer, *args, **kwargs)
        if "closure" in kwargs:
            raise RuntimeError("ShardedGradScaler.step takes no closure: its gradients would go unchecked.")
        state = self._per_optimizer_states[id(optimizer)]
        if state["stage"] is OptState.STEPPED:
            raise RuntimeError("This optimizer has stepped already. Call update() before the next step().")
        if state["stage"] is OptState.READY:
            self.unscale_(optimizer)
        result = self._maybe_opt_step(optimizer, state, *args, **kwargs)
        state["stage"] = OptState.STEPPED
        return result

    @operation("unscale_()")
    def _unscale_grads_(
        self,
        optimizer: torch.optim.Optimizer,
        inv_scale: torch.Tensor,
        found_inf: torch.Tensor,
        allow_fp16: bool = True,
    ) -> dict[torch.device, torch.Tensor]:
        # GradScaler copies these two to each gradient's device without waiting, which is safe only when
        # they start on the host.
        with _torch.without_torch_function():
            flags = super()._unscale_grads_(optimizer, inv_scale.cpu(), found_inf.cpu(), allow_fp16=True)
        overflowed_here = any(flag.item() for flag in flags.values())
        overflowed = any_rank(self.process_group, "checking gradients for overflow", overflowed_here)
        return {found_inf.device: torch.full_like(found_inf, float(overflowed))}
