"""The enums and configuration objects that a script passes to ``FullyShardedDataParallel``.

Names, fields, defaults and member order match FSDP1's, and the dataclasses are mutable because
scripts assign to their fields.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import Enum, auto
from typing import Any, TypeVar

import torch
from torch.nn.modules.batchnorm import _BatchNorm

__all__ = [
    "BackwardPrefetch",
    "CPUOffload",
    "FullOptimStateDictConfig",
    "FullStateDictConfig",
    "LocalOptimStateDictConfig",
    "LocalStateDictConfig",
    "MixedPrecision",
    "OptimStateDictConfig",
    "OptimStateKeyType",
    "ShardedOptimStateDictConfig",
    "ShardedStateDictConfig",
    "ShardingStrategy",
    "StateDictConfig",
    "StateDictSettings",
    "StateDictType",
]


class ShardingStrategy(Enum):
    """What a unit splits among ranks, and how long it stays gathered.

    Attributes:
        FULL_SHARD: Parameters, gradients and optimizer state are split. A unit is gathered for its
            forward, released, and gathered again for its backward. Uses the least memory.
        SHARD_GRAD_OP: The same split, but a unit stays gathered from its forward to its backward,
            which trades memory for one gather a step.
        NO_SHARD: Every rank holds everything and only gradients are averaged, as in DDP.
        HYBRID_SHARD: ``FULL_SHARD`` inside each group of ranks (usually a host), with a copy of the
            model in every group.
        _HYBRID_SHARD_ZERO2: The same groups, with ``SHARD_GRAD_OP`` inside each.
    """

    FULL_SHARD = auto()
    SHARD_GRAD_OP = auto()
    NO_SHARD = auto()
    HYBRID_SHARD = auto()
    _HYBRID_SHARD_ZERO2 = auto()


class BackwardPrefetch(Enum):
    """When backward starts gathering the unit that it will need next.

    Attributes:
        BACKWARD_PRE: Before the current unit's backward, so the gather hides behind it. Two units
            are gathered at once.
        BACKWARD_POST: After the current unit's backward, once it is released. Hides less and holds less.
    """

    BACKWARD_PRE = auto()
    BACKWARD_POST = auto()


@dataclass
class MixedPrecision:
    """The dtypes in which a unit computes and communicates.

    The shards that the optimizer updates keep the model's own dtype. Only floating-point tensors are
    cast, and ``None`` means no cast unless said otherwise.

    Attributes:
        param_dtype: The dtype of the parameters that forward and backward see.
        reduce_dtype: The dtype in which gradients are averaged. ``None`` follows ``param_dtype``.
        buffer_dtype: The dtype of buffers from the first forward on.
        keep_low_precision_grads: Hand the optimizer low-precision gradients, rather than casting them
            back to the shard's dtype.
        cast_forward_inputs: Cast this unit's inputs to ``param_dtype``. Needed where neighbouring
            units compute in different dtypes.
        cast_root_forward_inputs: The same switch for the outermost unit. Inner units ignore it.
        _module_classes_to_ignore: An ``auto_wrap_policy`` makes each module of these classes a unit of
            its own that computes in full precision.
    """

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    buffer_dtype: torch.dtype | None = None
    keep_low_precision_grads: bool = False
    cast_forward_inputs: bool = False
    cast_root_forward_inputs: bool = True
    _module_classes_to_ignore: Sequence[type[torch.nn.Module]] = (_BatchNorm,)


@dataclass
class CPUOffload:
    """Where shards rest between uses.

    Attributes:
        offload_params: Keep shards and their gradients in host memory, so the optimizer runs there too.
    """

    offload_params: bool = False


class StateDictType(Enum):
    """The form that ``state_dict`` returns and ``load_state_dict`` expects.

    Attributes:
        FULL_STATE_DICT: Whole tensors under the plain model's keys.
        LOCAL_STATE_DICT: This rank's shard of each flat parameter. Tied to the wrapping that made it.
        SHARDED_STATE_DICT: The plain model's keys, each with this rank's part of the tensor.
    """

    FULL_STATE_DICT = auto()
    LOCAL_STATE_DICT = auto()
    SHARDED_STATE_DICT = auto()


class OptimStateKeyType(Enum):
    """Whether an optimizer state dict refers to a parameter by its name or by its position."""

    PARAM_NAME = auto()
    PARAM_ID = auto()


@dataclass
class StateDictConfig:
    """Options common to every form of a model's state dict. Pass one of the subclasses.

    Attributes:
        offload_to_cpu: Return tensors in host memory rather than on the compute device.
    """

    offload_to_cpu: bool = False


@dataclass
class FullStateDictConfig(StateDictConfig):
    """Options for a model's ``FULL_STATE_DICT``.

    Attributes:
        rank0_only: Only rank 0 keeps the result. The others still make the call, and get ``{}``.
    """

    rank0_only: bool = False


@dataclass
class LocalStateDictConfig(StateDictConfig):
    """Options for a model's ``LOCAL_STATE_DICT``."""


@dataclass
class ShardedStateDictConfig(StateDictConfig):
    """Options for a model's ``SHARDED_STATE_DICT``.

    Attributes:
        _use_dtensor: Ask for ``DTensor`` values.
    """

    _use_dtensor: bool = False


@dataclass
class OptimStateDictConfig:
    """Options common to every form of an optimizer's state dict. Pass one of the subclasses.

    Attributes:
        offload_to_cpu: Return tensors in host memory rather than where the optimizer keeps them.
    """

    offload_to_cpu: bool = True


@dataclass
class FullOptimStateDictConfig(OptimStateDictConfig):
    """Options for an optimizer's ``FULL_STATE_DICT``.

    Attributes:
        rank0_only: Only rank 0 keeps the result. The others still make the call, and get ``{}``.
    """

    rank0_only: bool = False


@dataclass
class LocalOptimStateDictConfig(OptimStateDictConfig):
    """Options for an optimizer's ``LOCAL_STATE_DICT``, whose tensors stay in place by default."""

    offload_to_cpu: bool = False


@dataclass
class ShardedOptimStateDictConfig(OptimStateDictConfig):
    """Options for an optimizer's ``SHARDED_STATE_DICT``.

    Attributes:
        _use_dtensor: Ask for ``DTensor`` values.
    """

    _use_dtensor: bool = False


@dataclass
class StateDictSettings:
    """A state-dict form together with its options for the model and for the optimizer."""

    state_dict_type: StateDictType
    state_dict_config: StateDictConfig
    optim_state_dict_config: OptimStateDictConfig


_Kind = TypeVar("_Kind")


def expect(argument: str, value: Any, kind: type[_Kind]) -> _Kind:
    """`value` as one of this module's types. torch's own class of the same name is converted."""
    if isinstance(value, kind):
        return value
    if type(value).__name__ == kind.__name__ and type(value).__module__.startswith("torch.distributed."):
        ours: Any = kind
        if issubclass(kind, Enum):
            return ours[value.name]
        return ours(**{field.name: getattr(value, field.name) for field in fields(ours)})
    raise TypeError(f"{argument} must be a {kind.__name__}, not {value!r}.")
