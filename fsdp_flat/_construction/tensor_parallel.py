"""Wraps a module that has tensor-parallel `DTensor` parameters, by putting their blocks in their place."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._comm import group_for
from .._comm.topology import Topology
from .._params.bindings import Bindings
from .._params.dtensor_bindings import DTensorBindings
from .._params.tensor_parallel import BLOCK, REPLACED, Block, block_of, is_dtensor, local_of, split_over
from .._storage.flat_param import FlatParamHandle, handle_of
from .._storage.tensor_parallel import SPLIT
from . import materialize


@contextlib.contextmanager
def localized(
    root: nn.Module, ignored: set[nn.Parameter], data_parallel: Iterable[dist.ProcessGroup]
) -> Iterator[list[dist.ProcessGroup]]:
    """Put blocks in the place of `DTensor`s, for good if wrapping succeeds. Gives their meshes' groups."""
    slots = [
        (module._parameters, key, f"{path}.{key}".lstrip("."), param)
        for path, module in root.named_modules()
        for key, param in module._parameters.items()
        if is_dtensor(param) and param not in ignored
    ]
    given = list(data_parallel)
    plain = {param: _plain(name, param, given) for _, _, name, param in slots}
    for parameters, key, _, param in slots:
        parameters[key] = plain[param]
    meshes = dict.fromkeys(block_of(param).mesh for param in plain.values())
    try:
        yield list(dict.fromkeys(group for mesh in meshes for group in mesh.get_all_groups()))
    finally:
        for parameters, key, _, param in slots:
            if handle_of(plain[param]) is None:
                parameters[key] = param
            else:
                REPLACED[param] = True


def _plain(name: str, param: Any, data_parallel: list[dist.ProcessGroup]) -> nn.Parameter:
    block = Block.of(param)
    if any(type(each).__name__ not in ("Shard", "Replicate") for each in block.placements):
        raise ValueError(
            f"`{name}` is a DTensor with the placements {block.placements}, but only Shard and Replicate can "
            "be flattened. Pass it in ignored_states."
        )
    others = set(block.mesh.mesh.flatten().tolist()) - {dist.get_rank()}
    if any(others.intersection(dist.get_process_group_ranks(group)) for group in data_parallel):
        raise ValueError(
            f"`{name}` is a DTensor over ranks that would also shard it. Make a 2-D mesh, parallelize the "
            'module over one dimension, and pass the other, as in device_mesh=mesh["dp"].'
        )
    # A meta tensor is initialised whole, as its shape may set its scale, and cut afterwards.
    values = torch.empty(block.shape, dtype=param.dtype, device="meta") if param.is_meta else local_of(param)
    plain = nn.Parameter(values.detach(), param.requires_grad)
    vars(plain).update(vars(param))
    contiguous = torch.empty(block.shape, device="meta").stride()
    vars(plain)[BLOCK] = dataclasses.replace(block, stride=contiguous, began_on_meta=param.is_meta)
    return plain


def spread(
    params: list[nn.Parameter], topology: Topology, groups: list[dist.ProcessGroup], inner: list[Topology]
) -> Topology:
    """Extend a unit over the tensor-parallel ranks, which all take the first one's whole parameters."""
    found = [*(group_for(each, topology.device) for each in groups), *(g for t in inner for g in t.tp_groups)]
    if not found:
        return topology
    topology = dataclasses.replace(topology, tp_groups=tuple(dict.fromkeys(found)))
    uncut = [param for param in params if not split_over(param) or block_of(param).began_on_meta]
    materialize.synchronize(uncut, [], topology, force=False)
    for param in filter(split_over, uncut):
        param.data = param.data[block_of(param).slices].clone()
    return topology


def bindings_for(originals: list[nn.Parameter], names: list[str], handle: FlatParamHandle) -> Bindings:
    blocks = [block_of(param) for param in originals]
    if split_over(originals[0]):
        SPLIT[handle] = blocks
    return (
        DTensorBindings(originals, names, handle, blocks)
        if any(blocks)
        else Bindings(originals, names, handle)
    )
