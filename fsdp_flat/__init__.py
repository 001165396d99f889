"""Fully Sharded Data Parallel training in the FlatParameter design, with FSDP1's API."""

from . import optim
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
from .errors import OutOfStepError, RankError, RankLostError, ShardedError
from .flat_param import FlatParameter, FlatParamHandle
from .fully_sharded_data_parallel import FullyShardedDataParallel
from .planning import plan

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
    "RankError",
    "RankLostError",
    "ShardedError",
    "ShardedOptimStateDictConfig",
    "ShardedStateDictConfig",
    "ShardingStrategy",
    "StateDictConfig",
    "StateDictSettings",
    "StateDictType",
    "optim",
    "plan",
]
