"""Which flat parameters hold blocks of tensor-parallel `DTensor`s, and which ranks have the other blocks."""

import weakref

from .._comm import Group, group_for
from .._params.tensor_parallel import Block
from .flat_param import FlatParamHandle

#: Wrapping enters each handle for which `blocks_of` has an answer.
SPLIT: "weakref.WeakKeyDictionary[FlatParamHandle, list[Block]]" = weakref.WeakKeyDictionary()


def blocks_of(handle: FlatParamHandle) -> list[Block] | None:
    """One for each original, if the tensor-parallel ranks have different parts of them."""
    return SPLIT.get(handle)


def split_groups(handle: FlatParamHandle) -> list[Group]:
    """The tensor-parallel groups whose ranks have the other blocks of the handle's parameters."""
    blocks = blocks_of(handle)
    return [group_for(each, handle.topology.device) for each in blocks[0].split_over] if blocks else []
