"""Policies and the choice of units. Nothing here needs a process group."""

import copy
import dataclasses
import enum
import inspect
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed import fsdp as torch_fsdp
from torch.distributed.fsdp import wrap as torch_wrap
from torch.nn.utils.parametrizations import weight_norm

from fsdp_flat import api, wrap
from fsdp_flat._construction.selection import select_units


class Block(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width))

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Model(nn.Module):
    """Any arrangement of named children."""

    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return x


def blocks(count):
    return [Block() for _ in range(count)]


def language_model():
    model = Model(embed=nn.Embedding(30, 4), layers=nn.Sequential(*blocks(3)), head=nn.Linear(4, 30))
    model.head.weight = model.embed.weight
    return model


def units(model, policy, ignored_modules=(), ignored_params=()):
    names = {module: name for name, module in model.named_modules()}
    return [
        names[unit] for unit in select_units(model, policy, set(ignored_modules), set(ignored_params), {})
    ]


def torch_units(model, policy, ignored_modules=(), ignored_params=()):
    names = {module: name for name, module in model.named_modules()}
    found = []

    def note(module):
        found.append(names[module])
        return module

    torch_wrap._recursive_wrap(
        model, policy, note, set(ignored_modules), set(ignored_params), only_wrap_children=True
    )
    return found


def arguments(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("name", [*torch_fsdp.api.__all__, "OptimStateKeyType"])
def test_api_matches_torch(name):
    ours, theirs = getattr(api, name), getattr(torch_fsdp, name)
    assert [cls.__name__ for cls in ours.__mro__] == [cls.__name__ for cls in theirs.__mro__]
    if issubclass(theirs, enum.Enum):
        assert [(m.name, m.value) for m in ours] == [(m.name, m.value) for m in theirs]
    else:
        assert dataclasses.is_dataclass(ours)
        assert arguments(ours) == arguments(theirs)


@pytest.mark.parametrize("name", [*torch_wrap.__all__, "_or_policy"])
def test_signatures_match_torch(name):
    assert arguments(getattr(wrap, name)) == arguments(getattr(torch_wrap, name))


POLICIES = {
    "always": lambda lib: lib.always_wrap_policy,
    "transformer": lambda lib: partial(lib.transformer_auto_wrap_policy, transformer_layer_cls={Block}),
    "lambda": lambda lib: partial(lib.lambda_auto_wrap_policy, lambda_fn=lambda m: hasattr(m, "bias")),
    "class": lambda lib: lib.ModuleWrapPolicy([Block, nn.LayerNorm]),
    "or": lambda lib: partial(
        lib._or_policy, policies=[lib.ModuleWrapPolicy({Block}), lib.ModuleWrapPolicy({nn.Embedding})]
    ),
    "leaf": lambda lib: partial(
        lib.size_based_auto_wrap_policy, min_num_params=50, force_leaf_modules={nn.Sequential}
    ),
    "exclude": lambda lib: partial(
        lib.size_based_auto_wrap_policy, min_num_params=50, exclude_wrap_modules={nn.Linear}
    ),
    **{
        f"size{size}": lambda lib, size=size: partial(lib.size_based_auto_wrap_policy, min_num_params=size)
        for size in (1, 70, 100, 150, 200)
    },
}


@pytest.mark.parametrize("name", POLICIES)
def test_policies_choose_what_torch_chooses(name):
    model = language_model()
    expected = torch_units(model, POLICIES[name](torch_wrap))
    assert expected
    assert units(model, POLICIES[name](wrap)) == expected
    assert units(model, POLICIES[name](torch_wrap)) == expected


def test_a_policy_function_is_asked_what_torch_asks():
    model = language_model()
    ignored = set(model.layers[1].modules()), {*model.layers[1].parameters(), model.layers[2].mlp[0].bias}

    def questions(select):
        asked = []

        def policy(module, recurse, nonwrapped_numel):
            asked.append((module, recurse, nonwrapped_numel))
            return nonwrapped_numel >= 66

        select(model, policy, *ignored)
        return asked

    assert questions(units) == questions(torch_units)


@pytest.mark.parametrize("lib", [wrap, torch_wrap])
def test_custom_policy_gives_each_unit_its_own_options(lib):
    model = language_model()
    answers = {model: True, model.layers[0]: True, model.layers[1]: {}, model.head: {"b": 3}}
    options = {"a": 1, "b": 2}
    chosen = select_units(model, lib.CustomPolicy(lambda m: answers.get(m, False)), set(), set(), options)
    assert chosen == {model.layers[0]: {"a": 1, "b": 2}, model.head: {"a": 1, "b": 3}}
    chosen[model.layers[0]].clear()
    assert options == {"a": 1, "b": 2}


@pytest.mark.parametrize("policy", ["auto", wrap.ModuleWrapPolicy({Block}), POLICIES["transformer"](wrap)])
def test_ignored_modules_are_skipped_and_nothing_changes(policy):
    model = language_model()
    before = list(model.named_modules())
    chosen = select_units(model, policy, {model.layers[1]}, set(), {"a": 1})
    assert list(chosen) == [model.layers[0], model.layers[2]]
    assert chosen[model.layers[0]] is not chosen[model.layers[2]]
    assert list(model.named_modules()) == before


@pytest.mark.parametrize("policy", [wrap.always_wrap_policy, wrap.CustomPolicy(lambda module: True)])
class TestWrappingEverything:
    def test_a_shared_module_comes_once_before_both_parents(self, policy):
        shared = nn.Linear(2, 2)
        assert units(Model(a=Model(x=shared), b=Model(x=shared)), policy) == ["a.x", "a", "b"]

    def test_containers_without_a_forward_are_no_units(self, policy):
        class Dense(nn.ModuleDict):
            def forward(self, x):
                return self["x"](x)

        model = Model(
            a=nn.ModuleList([nn.Linear(2, 2)]),
            b=nn.ModuleDict({"x": nn.Linear(2, 2)}),
            c=nn.ParameterList([torch.ones(2)]),
            d=nn.ParameterDict({"x": torch.ones(2)}),
            e=Dense({"x": nn.Linear(2, 2)}),
        )
        assert units(model, policy) == ["a.0", "b.x", "e.x", "e"]

    def test_modules_used_without_a_call_are_no_units(self, policy):
        model = Model(
            attention=nn.MultiheadAttention(4, 2),
            normed=weight_norm(nn.Linear(2, 2)),
            fused=nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
        )
        assert units(model, policy) == ["attention", "normed", "fused"]


def test_a_container_leaves_its_parameters_to_the_enclosing_unit():
    model = Model(outer=Model(weights=nn.ParameterList([torch.ones(100)])))
    assert units(model, partial(wrap.size_based_auto_wrap_policy, min_num_params=100)) == ["outer"]


def test_a_shared_unit_is_subtracted_once():
    shared = nn.Linear(10, 10)
    small = {name: nn.Linear(6, 10) for name in "cd"}
    model = Model(outer=Model(a=Model(x=shared), b=Model(x=shared), **small))
    policy = partial(wrap.size_based_auto_wrap_policy, min_num_params=100)
    assert units(model, policy) == ["outer.a.x", "outer"]


@pytest.mark.parametrize("policy", ["auto", POLICIES["transformer"](wrap)])
def test_work_grows_in_proportion_to_the_blocks(policy):
    def visits(count):
        seen = []

        class Counted(Block):
            def named_modules(self, *args, **kwargs):
                seen.append(self)
                return super().named_modules(*args, **kwargs)

        model = Model(layers=nn.ModuleList(Counted() for _ in range(count)))
        assert len(units(model, policy)) == count
        return len(seen)

    assert visits(500) <= 10 * visits(50)


def t5_stack():
    block = Model(layer=nn.ModuleList([Model(q=nn.Linear(4, 4)), Model(wi=nn.Linear(4, 4))]))
    return Model(block=nn.ModuleList([block, copy.deepcopy(block)]), norm=nn.LayerNorm(4))


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8), 2, enable_nested_tensor=False)


def nano_gpt():
    parts = {"wte": nn.Embedding(8, 4), "wpe": nn.Embedding(8, 4), "h": nn.ModuleList(blocks(2))}
    return Model(t=nn.ModuleDict(parts))


def pairs():
    return Model(h=nn.ModuleList(nn.ModuleList([Block(), nn.ReLU(), nn.Linear(4, 4)]) for _ in range(2)))


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (language_model, "layers.0 layers.1 layers.2"),
        (encoder, "layers.0 layers.1"),
        (nano_gpt, "t.h.0 t.h.1"),
        (pairs, "h.0.0 h.0.2 h.1.0 h.1.2"),
        (lambda: Model(e=t5_stack(), d=t5_stack()), "e.block.0 e.block.1 d.block.0 d.block.1"),
        (lambda: Model(s1=nn.Sequential(*blocks(1)), s2=nn.Sequential(*blocks(2))), "s1.0 s2.0 s2.1"),
        (lambda: nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2), nn.ReLU()), "0 2"),
        (lambda: nn.Sequential(weight_norm(nn.Linear(2, 2)), weight_norm(nn.Linear(2, 2))), "0 1"),
        (lambda: Model(q=nn.Linear(2, 2), k=nn.Linear(2, 2)), ""),
    ],
)
def test_auto_finds_the_repeated_blocks(build, expected):
    assert units(build(), "auto") == expected.split()


@pytest.mark.parametrize(
    ("policy", "error"),
    [
        ("automatic", ValueError),
        (wrap.CustomPolicy(lambda module: None), ValueError),
        (3, TypeError),
        ({Block}, TypeError),
        (Block, TypeError),
        (wrap.ModuleWrapPolicy, TypeError),
        (lambda module: True, TypeError),
        (wrap.transformer_auto_wrap_policy, TypeError),
    ],
)
def test_a_bad_policy_is_named(policy, error):
    with pytest.raises(error, match="auto_wrap_policy"):
        units(language_model(), policy)


def test_wrap_acts_only_inside_enable_wrap():
    def wrapper(module, **options):
        return module, options

    layer = nn.Linear(2, 2)
    with wrap.enable_wrap(wrapper_cls=wrapper, a=1, b=2):
        assert wrap.wrap(layer, b=3) == (layer, {"a": 1, "b": 3})
        with pytest.raises(NotImplementedError, match="nested"), wrap.enable_wrap(wrapper_cls=wrapper):
            pass
        assert wrap.wrap(layer) == (layer, {"a": 1, "b": 2})
    assert wrap.wrap(layer) is layer


def test_enable_wrap_closes_after_an_exception():
    layer = nn.Linear(2, 2)
    with pytest.raises(AssertionError, match="wrapper_cls"), wrap.enable_wrap(wrapper_cls=None):
        wrap.wrap(layer)
    assert wrap.wrap(layer) is layer
