"""Turn an ``auto_wrap_policy`` into the list of units, without touching the model."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from ..api import MixedPrecision

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)


def full_precision_classes(precision: MixedPrecision) -> tuple[type[nn.Module], ...]:
    """The classes that mixed precision leaves out. Under any policy their modules are units of their own."""
    return (
        tuple(precision._module_classes_to_ignore) if precision.param_dtype or precision.buffer_dtype else ()
    )


def select_units(
    root: nn.Module,
    policy: object,
    ignored_modules: set[nn.Module],
    ignored_params: set[nn.Parameter],
    options: dict[str, Any],
    always: tuple[type[nn.Module], ...] = (),
) -> dict[nn.Module, dict[str, Any]]:
    """Return the modules under ``root`` that ``policy`` makes units, each with its constructor options.

    Children come before their parents, a module with several parents appears once, and ``root`` never
    does. A unit is gathered when it is called, so a module whose weights are used without a call is left
    to the unit around it, whatever the policy says. Modules of the classes in ``always`` are units too.
    """
    tree = _Tree(root, ignored_modules, ignored_params)
    chosen: Mapping[nn.Module, Mapping[str, Any]]
    if isinstance(policy, str):
        if policy != "auto":
            raise ValueError(f"auto_wrap_policy={policy!r} is unknown. The only named policy is 'auto'.")
        chosen = dict.fromkeys(_repeated_blocks(tree), options)
    elif isinstance(policy, type):
        raise TypeError(
            f"auto_wrap_policy got the class {policy.__name__}, not a policy. To make a unit of every "
            "module of a class, pass ModuleWrapPolicy({ThatClass})."
        )
    elif hasattr(policy, "_run_policy"):
        chosen = policy._run_policy(root, ignored_modules, dict(options))
        if not isinstance(chosen, Mapping):
            raise TypeError(
                f"auto_wrap_policy._run_policy must return a dict from modules to options, not {chosen!r}."
            )
    elif callable(policy):
        _check_signature(policy)
        chosen = dict.fromkeys(_ask_function(tree, policy), options)
    else:
        raise TypeError(
            "auto_wrap_policy must be 'auto', a policy object such as ModuleWrapPolicy({Block}), or a "
            f"function of (module, recurse, nonwrapped_numel), not {policy!r}."
        )
    return {
        module: dict(chosen.get(module, options))
        for module in tree.bottom_up
        if (module in chosen or isinstance(module, always)) and tree.fits(module)
    }


class _Tree:
    """A model less its ignored parts, and which of its modules can be units."""

    def __init__(
        self, root: nn.Module, ignored_modules: set[nn.Module], ignored_params: set[nn.Parameter]
    ) -> None:
        self.root = root
        self.bottom_up: list[nn.Module] = []
        self.children: dict[nn.Module, list[nn.Module]] = {}
        self._ignored_modules = ignored_modules
        self._ignored_params = ignored_params
        self._bypassed: set[nn.Module] = set()
        self._add(root)

    def _add(self, module: nn.Module) -> None:
        self.children[module] = [child for child in module.children() if child not in self._ignored_modules]
        for child in self.children[module]:
            if child not in self.children:
                self._add(child)
        for child in _bypassed_children(module) if self.children[module] else ():
            self._bypassed.update(child.modules())
        self.bottom_up.append(module)

    def numel(self, module: nn.Module) -> int:
        return sum(param.numel() for param in module.parameters() if param not in self._ignored_params)

    def has_params(self, module: nn.Module) -> bool:
        return any(param not in self._ignored_params for param in module.parameters())

    def fits(self, module: nn.Module) -> bool:
        """Whether ``module`` can be a unit below the root."""
        return module is not self.root and module not in self._bypassed and _has_forward(module)


def _has_forward(module: nn.Module) -> bool:
    # Not a test of the class: a subclass of ModuleList or ModuleDict may well define a forward.
    forward = getattr(module, "forward", None)
    return forward is not None and getattr(forward, "__func__", None) is not nn.Module.forward


def _bypassed_children(module: nn.Module) -> Iterator[nn.Module]:
    """The children whose weights ``module`` uses outside of any call to them."""
    if isinstance(module, nn.MultiheadAttention):
        yield module.out_proj
    if isinstance(module, nn.TransformerEncoderLayer) and getattr(module.self_attn, "batch_first", False):
        # In inference such a layer hands all of its children's weights to one fused kernel.
        yield from module.children()
    if isinstance(module, getattr(nn, "LinearCrossEntropyLoss", ())):  # Older torch lacks the class.
        yield from module.children()
    yield from (child for child in module.children() if _is_parametrizations(module, child))


def _is_parametrizations(module: nn.Module, child: nn.Module) -> bool:
    return isinstance(child, nn.ModuleDict) and child is getattr(module, "parametrizations", None)


def _check_signature(policy: Callable[..., object]) -> None:
    try:
        signature = inspect.signature(policy, follow_wrapped=False)
    except ValueError:  # Some built-in callables have no signature to check.
        return
    try:
        signature.bind(module=None, recurse=True, nonwrapped_numel=0)
    except TypeError as error:
        raise TypeError(
            f"auto_wrap_policy is called with the keywords module, recurse and nonwrapped_numel, which "
            f"{policy!r} does not accept: {error}. Bind any other argument with functools.partial, or use "
            "CustomPolicy for a function of the module alone."
        ) from None


def _ask_function(tree: _Tree, policy: Callable[..., object]) -> list[nn.Module]:
    """Put the two questions that ``fsdp_flat.wrap`` describes to a policy function."""
    chosen = []
    taken_under: dict[nn.Module, dict[nn.Module, int]] = {}

    def visit(module: nn.Module) -> dict[nn.Module, int]:
        """The outermost units in ``module`` and their sizes: a dict, so that a shared one counts once."""
        if module in taken_under:
            return taken_under[module]
        taken: dict[nn.Module, int] = {}
        numel = tree.numel(module)
        if policy(module=module, recurse=True, nonwrapped_numel=numel):
            for child in tree.children[module]:
                taken.update(visit(child))
            left = numel - sum(taken.values())
            if tree.fits(module) and policy(module=module, recurse=False, nonwrapped_numel=left):
                chosen.append(module)
                taken = {module: numel}
        taken_under[module] = taken
        return taken

    visit(tree.root)
    return chosen


def _repeated_blocks(tree: _Tree) -> list[nn.Module]:
    """The outermost modules with parameters that share a container with another of their class."""
    blocks = _blocks_under(tree, tree.root, set())
    # A stack of one, such as a short stage of a ResNet, is recognised by the class of the other stacks'
    # blocks. The generic classes say nothing about a module's role.
    known = {_kind(block) for block in blocks if not _is_layer(block) and type(block) is not nn.Sequential}
    return _blocks_under(tree, tree.root, known)


def _blocks_under(tree: _Tree, module: nn.Module, known: set[type]) -> list[nn.Module]:
    members = [child for child in tree.children[module] if tree.has_params(child)]
    counts = Counter(map(_kind, members))
    blocks, layers = [], []
    for member in members:
        kind = _kind(member)
        if not (isinstance(module, _CONTAINERS) and (counts[kind] > 1 or kind in known)):
            blocks += _blocks_under(tree, member, known)
        elif _is_layer(member):
            layers += _called_parts(tree, member)
        else:
            blocks += _called_parts(tree, member)
    # Single layers beside real blocks are the model's two ends, such as token and position embeddings.
    return blocks or layers


def _called_parts(tree: _Tree, block: nn.Module) -> list[nn.Module]:
    """``block``, or what is inside it if it is only a holder, like ``ModuleList([attention, mlp])``."""
    if tree.fits(block):
        return [block]
    members = filter(tree.has_params, tree.children[block])
    return [part for member in members for part in _called_parts(tree, member)]


def _kind(module: nn.Module) -> type:
    # A parametrization gives each module a class of its own.
    return parametrize.type_before_parametrizations(module)


def _is_layer(module: nn.Module) -> bool:
    return all(_is_parametrizations(module, child) for child in module.children())
