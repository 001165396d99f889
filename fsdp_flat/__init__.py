"""Fully Sharded Data Parallel training in the FlatParameter design, with FSDP1's API."""

from . import checkpoint, optim
from ._base import compiling
from ._storage.flat_param import FlatParameter, FlatParamHandle
from .api import (
    BackwardPrefetch,
    CPUOffload,
    FullOptimStateDictConfig,
    FullStateDictConfig,
    LocalOptimStateDictConfig,
    LocalStateDictConfig,
    MixedPrecision,
    OptimStateDictConfig,
    OptimStateKeyType,
    ShardedOptimStateDictConfig,
    ShardedStateDictConfig,
    ShardingStrategy,
    StateDictConfig,
    StateDictSettings,
    StateDictType,
)
from .checkpoint import (
    PieceTensor,
    get_model_state_dict,
    get_optimizer_state_dict,
    get_state_dict,
    load_checkpoint,
    save_checkpoint,
    save_on_signal,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from .errors import OutOfStepError, RankError, RankLostError, ShardedError
from .fully_sharded_data_parallel import FullyShardedDataParallel
from .planning import plan

compiling.install()

__all__ = [
    "BackwardPrefetch",
    "CPUOffload",
    "FlatParamHandle",
    "FlatParameter",
    "FullOptimStateDictConfig",
    "FullStateDictConfig",
    "FullyShardedDataParallel",
    "LocalOptimStateDictConfig",
    "LocalStateDictConfig",
    "MixedPrecision",
    "OptimStateDictConfig",
    "OptimStateKeyType",
    "OutOfStepError",
    "PieceTensor",
    "RankError",
    "RankLostError",
    "ShardedError",
    "ShardedOptimStateDictConfig",
    "ShardedStateDictConfig",
    "ShardingStrategy",
    "StateDictConfig",
    "StateDictSettings",
    "StateDictType",
    "checkpoint",
    "get_model_state_dict",
    "get_optimizer_state_dict",
    "get_state_dict",
    "load_checkpoint",
    "optim",
    "plan",
    "save_checkpoint",
    "save_on_signal",
    "set_model_state_dict",
    "set_optimizer_state_dict",
    "set_state_dict",
]
