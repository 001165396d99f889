"""Keeps `torch.compile` out of this package's code, so that it compiles the modules in between.

The marks lie on code and function objects, where only dynamo looks. So an eager call pays nothing,
and `torch._dynamo`, which takes a second to import, is not needed.
"""

import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from torch._C._dynamo import eval_frame

#: These call the user's module. What any other function of ours calls is not compiled either.
_CALL_THE_MODULE = {
    "fully_sharded_data_parallel": {"forward"},
    "_runtime.call": {"call"},
    "_runtime.access": {"__call__", "as_unit_call", "_as_method", "_resumed"},
}
#: A compiled graph may trace into these: those that judge its optimizer, and a hook of any module.
_TRACED = {"optim.watch": {"__torch_function__", "_traced", "_refuse_if_whole"}, "_patches": {"_refuse_ddp"}}
_USER_CODE = ("testing", "integrations", "__main__")


def install() -> None:
    """Mark every function of the package's core, which must have been imported."""
    for name, module in list(sys.modules.items()):
        package, _, path = name.partition(".")
        if package == "fsdp_flat" and not path.startswith(_USER_CODE):
            for function in _functions(module, name):
                # A frame that calls it ends its graph there, instead of tracing into it.
                vars(function)["_torchdynamo_disable"] = function.__name__ not in _TRACED.get(path, ())
                _skip(function.__code__, callees=function.__name__ not in _CALL_THE_MODULE.get(path, ()))


def _functions(holder: Any, module: str) -> Iterator[FunctionType]:
    """The functions and methods that a module, or a class in it, defines."""
    for value in vars(holder).values():
        if isinstance(value, type):
            if value.__module__ == module:
                yield from _functions(value, module)
            continue
        value = value.fget if isinstance(value, property) else value
        if isinstance(value, FunctionType | staticmethod | classmethod):
            # Not a decorator's own function, whose code other packages share.
            function = inspect.unwrap(value if isinstance(value, FunctionType) else value.__func__)
            if isinstance(function, FunctionType) and function.__module__ == module:
                yield function


def _skip(code: CodeType, callees: bool) -> None:
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(action.SKIP, action.SKIP if callees else action.DEFAULT)
    eval_frame.set_code_exec_strategy(code, strategy)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _skip(constant, callees)
