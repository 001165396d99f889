"""Sorts torch's functions by what they need of a tensor: its description, its elements, or all of it."""

import functools
import re
from enum import Enum, auto
from typing import Any, NamedTuple

import torch


class Kind(Enum):
    #: Asks for or sets something that a piece has in common with the whole, such as the dtype.
    ATTRIBUTE = auto()
    SHAPE = auto()
    COUNT = auto()
    #: Asks where and how the elements lie, or hands them to a kernel that updates each by itself.
    MEMORY = auto()
    ALIAS = auto()
    RESHAPE = auto()
    CAST = auto()
    #: Makes a tensor of the same shape, such as `zeros_like`.
    LIKE = auto()
    POINTWISE = auto()
    #: Overwrites elements by their position, with no look at the others.
    FILL = auto()
    REDUCTION = auto()
    #: Lists the elements, as `numpy` does.
    EXPORT = auto()
    OTHER = auto()


class Operator(NamedTuple):
    #: Such as "add", for `add`, `add_`, `__radd__` and `_foreach_add_`. Attributes are ".data" or ".data=".
    name: str
    kind: Kind
    in_place: bool
    #: Whether it takes lists of tensors, and treats each position of them by itself.
    foreach: bool


_NAMES = {
    Kind.ATTRIBUTE: """hash dim ndimension element_size get_device is_floating_point is_complex is_signed
        is_inference is_conj is_neg is_shared is_pinned requires_grad retain_grad result_type repr dir
        register_hook register_post_accumulate_grad_hook _has_compatible_shallow_copy_type _is_view grad
        backward setstate share_memory record_stream _use_count""",
    Kind.SHAPE: ".shape size len",
    Kind.COUNT: "numel nelement .nbytes",
    Kind.MEMORY: """data_ptr untyped_storage storage _typed_storage storage_offset stride is_contiguous
        is_set_to _fused_adam _fused_adamw _fused_sgd _fused_adagrad""",
    Kind.ALIAS: ".data detach",
    Kind.RESHAPE: "view reshape flatten ravel view_as reshape_as expand_as",
    Kind.CAST: """to type type_as cpu cuda xpu float double half bfloat16 int long bool cfloat cdouble
        contiguous pin_memory resolve_conj resolve_neg to_dense""",
    Kind.POINTWISE: """clone copy zero zeros ones constant fill masked_fill isclose invert truediv floordiv
        floor_divide mod pos and or xor absolute subtract multiply divide negative .real .imag""",
    Kind.FILL: """setitem index_fill index_put index_copy index_add scatter scatter_add fill_diagonal tril
        triu normal uniform bernoulli exponential random cauchy log_normal geometric""",
    Kind.REDUCTION: """norm vector_norm linalg_norm sum nansum mean nanmean prod max min amax amin aminmax std
        var std_mean var_mean median any all count_nonzero dot vdot dist equal allclose histc
        histogram masked_select""",
    Kind.EXPORT: "numpy array tolist dlpack",
    Kind.OTHER: ".T .mT .H .mH .data= .grad= scalar",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_TO_A_NUMBER = ("item", "__float__", "__int__", "__bool__", "__index__", "__complex__", "is_nonzero")
_BINARY = "add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|matmul|lshift|rshift"


@functools.lru_cache(4096)
def operator_of(func: Any) -> Operator:
    """For a function that `__torch_function__` was called with."""
    name = getattr(getattr(func, "overloadpacket", func), "__name__", "")
    if name in ("__get__", "__set__"):
        name = f".{getattr(func.__self__, '__name__', '')}{'=' * (name == '__set__')}"
        return Operator(name, _KINDS.get(name, Kind.ATTRIBUTE), False, False)
    foreach = name.startswith("_foreach_")
    name = (
        "scalar"
        if name in _TO_A_NUMBER
        else name.removeprefix("_foreach_").replace("linalg_vector", "vector")
    )
    if special := re.fullmatch(rf"__(?:([ir])({_BINARY})|(.*))__", name):
        name = special[2] or special[3]
        in_place = special[1] == "i" or name == "setitem"
    else:
        name, in_place = name.removesuffix("_"), name.endswith("_")
    return Operator(name, _kind_of(name, in_place), in_place, foreach)


def _kind_of(name: str, in_place: bool) -> Kind:
    if kind := _KINDS.get(name):
        return Kind.OTHER if kind is Kind.FILL and not in_place else kind
    if name == "new" or name.startswith("new_"):
        return Kind.ATTRIBUTE
    if name.endswith("_like"):
        return Kind.LIKE
    overloads = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    tags = [getattr(overloads, each).tags for each in overloads.overloads()] if callable(overloads) else []
    return Kind.POINTWISE if any(torch.Tag.pointwise in each for each in tags) else Kind.OTHER


def tensors_in(args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors among a call's arguments, and in the lists and tuples there."""
    found = []
    for each in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(each, torch.Tensor):
            found.append(each)
        elif type(each) in (list, tuple):
            found += tensors_in(each, {})
    return found


def replaced(value: Any, replacements: dict[int, Any]) -> Any:
    """Arguments or results, with other tensors in place of those whose ids are given."""
    if type(value) in (list, tuple):
        return type(value)([replaced(each, replacements) for each in value])
    if type(value) is dict:
        return {key: replaced(each, replacements) for key, each in value.items()}
    return replacements.get(id(value), value)
