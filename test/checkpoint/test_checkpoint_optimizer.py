"""Optimizer state dicts, against the plain model's optimizer."""

import collections
import copy
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from checkpointing import (
    adamw,
    assert_resumes,
    assert_same_optim_state,
    assert_same_snapshot,
    by_name,
    fresh,
    other,
    snapshot,
    through_a_file,
    train,
    trained,
    trained_plain,
)
from common import TRANSPORTS, MixedNet, Net, TiedNet, assert_same_params, batch, seeded, shard
from torch import nn

import fsdp_flat
from fsdp_flat import FullOptimStateDictConfig, OptimStateKeyType, ShardingStrategy, StateDictType
from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat.testing import distributed

FULL = StateDictType.FULL_STATE_DICT


def two_groups(model):
    """Leaves out part of every block."""
    params = [param for name, param in model.named_parameters() if "norm" not in name]
    matrices, rest = [p for p in params if p.ndim >= 2], [p for p in params if p.ndim < 2]
    return torch.optim.NAdam([{"params": matrices, "weight_decay": 0.1}, {"params": rest}], lr=0.01)


def adafactor(model):
    kind = fsdp_flat.optim.Adafactor if FSDP.fsdp_modules(model) else torch.optim.Adafactor
    return kind(model.parameters())


class Counting(torch.optim.SGD):
    """Has state that is not a tensor, and none at all for an empty piece."""

    def step(self):
        for param in self.param_groups[0]["params"]:
            if param.grad is not None and param.numel():
                state = self.state[param]
                state["calls"], state["seen"] = state.get("calls", 0) + 1, [None, 0.5]
                state["sum"] = state.get("sum", 0) + param.grad
                param.data.sub_(state["sum"], alpha=0.01 / state["calls"])


def counting(model):
    return Counting(model.parameters())


@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed(world_size=3)
def test_full_state_equals_the_plain_optimizers(transport):
    for make, orig in itertools.product([TiedNet, MixedNet], [False, True]):
        state = FSDP.optim_state_dict(*trained(make, use_orig_params=orig, transport=transport))
        assert_same_optim_state(state, by_name(*trained_plain(make)))
        assert {each["step"].device.type for each in state["state"].values()} == {"cpu"}


@pytest.mark.parametrize("form", StateDictType)
@pytest.mark.parametrize(
    ("make", "make_optimizer", "orig"),
    [
        (MixedNet, adamw, False),
        (lambda: MixedNet().float(), two_groups, True),
        (TiedNet, adamw, True),
        (Net, adafactor, True),
    ],
)
@distributed(world_size=3)
def test_a_resumed_run_is_equal_bit_for_bit(form, make, make_optimizer, orig):
    first, second = (
        trained(make, make_optimizer, use_orig_params=orig),
        fresh(make, make_optimizer, use_orig_params=orig),
    )
    assert_same_optim_state(FSDP.optim_state_dict(*first), by_name(*trained_plain(make, make_optimizer)))
    with FSDP.state_dict_type(first[0], form), FSDP.state_dict_type(second[0], form):
        weights, state = through_a_file((first[0].state_dict(), FSDP.optim_state_dict(*first)))
        second[0].load_state_dict(weights)
        FSDP.optim_state_dict_to_load(*second, state, load_directly=True)
    assert_resumes(first, second)


@pytest.mark.parametrize("orig", [False, True])
@distributed(world_size=3)
def test_state_that_is_no_tensor_or_is_missing_on_a_rank(orig):
    first, second = (
        trained(Net, counting, use_orig_params=orig),
        fresh(Net, counting, use_orig_params=not orig),
    )
    state = FSDP.optim_state_dict(*first)
    assert_same_optim_state(state, by_name(*trained_plain(Net, counting)))
    second[1].load_state_dict(FSDP.optim_state_dict_to_load(*second, state))
    assert_same_optim_state(FSDP.optim_state_dict(*second), state, rtol=0, atol=0)


@distributed
def test_state_that_differs_between_ranks_is_refused():
    model, optimizer = trained(Net)
    optimizer.state[model.params[0]]["scale"] = torch.tensor([float(dist.get_rank())])
    with pytest.raises(RuntimeError, match=r"`scale` for `stem\.weight` differs between rank 0 and rank 1"):
        FSDP.optim_state_dict(model, optimizer)


@pytest.mark.parametrize("orig", [False, True])
@distributed
def test_parameters_without_state(orig):
    model, optimizer = fresh(Net, use_orig_params=orig)
    assert FSDP.optim_state_dict(model, optimizer)["state"] == {}
    saved = by_name(*trained_plain(Net))
    saved["state"] = {name: each for name, each in saved["state"].items() if not name.startswith("blocks.1")}
    FSDP.optim_state_dict_to_load(model, optimizer, saved, load_directly=True)
    assert_same_optim_state(FSDP.optim_state_dict(model, optimizer), saved, rtol=0, atol=0)


@distributed
def test_loading_leaves_the_given_dict_alone():
    saved = by_name(*trained_plain(Net))
    before, (model, optimizer) = copy.deepcopy(saved), fresh(Net, use_orig_params=True)
    FSDP.optim_state_dict_to_load(model, optimizer, saved, load_directly=True)
    train(model, optimizer)
    assert_same_optim_state(saved, before, rtol=0, atol=0)


@pytest.mark.parametrize("strategy", [ShardingStrategy.FULL_SHARD, ShardingStrategy.NO_SHARD])
@pytest.mark.parametrize(("make_optimizer", "orig"), [(adamw, False), (adamw, True), (adafactor, True)])
@distributed(world_size=3)
def test_rank0_only(strategy, make_optimizer, orig):
    make, options = (
        MixedNet if make_optimizer is adamw else Net,
        {"use_orig_params": orig, "sharding_strategy": strategy},
    )
    first, second = trained(make, make_optimizer, **options), fresh(make, make_optimizer, **options)
    second[0].load_state_dict(first[0].state_dict())
    config = FullOptimStateDictConfig(rank0_only=True)
    with (
        FSDP.state_dict_type(first[0], FULL, None, config),
        FSDP.state_dict_type(second[0], FULL, None, config),
    ):
        state = FSDP.optim_state_dict(*first)
        assert (state == {}) == (dist.get_rank() > 0)
        second[1].load_state_dict(FSDP.optim_state_dict_to_load(*second, state))
    assert_resumes(first, second)


@pytest.mark.parametrize("orig", [False, True])
@distributed
def test_the_older_calls(orig):
    first = trained(TiedNet, use_orig_params=orig)
    want, mine = FSDP.optim_state_dict(*first), FSDP.full_optim_state_dict(*first)
    everyones = FSDP.full_optim_state_dict(*first, optim_input=first[0].parameters(), rank0_only=False)
    plain, plain_optimizer = trained_plain(TiedNet)
    by_position = FSDP.rekey_optim_state_dict(want, OptimStateKeyType.PARAM_ID, plain)
    torch.testing.assert_close(by_position["state"], plain_optimizer.state_dict()["state"])
    assert by_position["param_groups"] == plain_optimizer.state_dict()["param_groups"]
    renamed = FSDP.rekey_optim_state_dict(
        by_position, OptimStateKeyType.PARAM_NAME, plain, optim=plain_optimizer
    )
    for convert in (
        lambda model, optimizer: FSDP.shard_full_optim_state_dict(everyones, model),
        lambda model, optimizer: FSDP.shard_full_optim_state_dict(
            renamed, model, [{"params": model.parameters()}]
        ),
        lambda model, optimizer: FSDP.scatter_full_optim_state_dict(mine or None, model, optim=optimizer),
        lambda *both: FSDP.flatten_sharded_optim_state_dict(FSDP.sharded_optim_state_dict(*first), *both),
        lambda *both: FSDP.optim_state_dict_to_load(*both, want, is_named_optimizer=True),
        lambda *both: through_a_file(first[1].state_dict()),
    ):
        model, optimizer = fresh(TiedNet, use_orig_params=orig)
        optimizer.load_state_dict(convert(model, optimizer))
        assert_same_optim_state(FSDP.optim_state_dict(model, optimizer), want, rtol=0, atol=0)


def wider():
    net = Net()
    net.head = nn.Linear(7, 5)
    return net


@pytest.mark.parametrize("orig", [False, True])
@distributed
def test_another_models_state_fails_on_all_ranks(orig):
    model, optimizer = trained(Net, use_orig_params=orig)
    before = snapshot(model, optimizer)
    foreign = {
        r"no parameter `blocks\.2\.": by_name(*trained_plain(functools.partial(Net, 2))),
        r"has `blocks\.3\.norm\.weight` in the group": by_name(*trained_plain(functools.partial(Net, 4))),
        r"`head\.weight` has shape \(5, 7\)": by_name(*trained_plain(wider)),
        r"no parameter `blocks\.0\.norm": by_name(*trained_plain(Net, two_groups)),
        "keyed by positions": trained_plain(Net)[1].state_dict(),
        "rank0_only": {},
    }
    for message, state in foreign.items():
        with pytest.raises(ValueError, match=message):
            FSDP.optim_state_dict_to_load(
                model, optimizer, state if dist.get_rank() else before[1], load_directly=True
            )
    assert_same_snapshot(snapshot(model, optimizer), before)


@distributed
def test_groups_that_are_cut_differently_are_refused():
    def one_group(model):
        return torch.optim.NAdam([p for group in two_groups(model).param_groups for p in group["params"]])

    for saved, loading in itertools.permutations([one_group, two_groups]):
        state = FSDP.optim_state_dict(*trained(Net, saved, use_orig_params=True))
        with pytest.raises(ValueError, match=r"`.*\.bias`.*another optimizer's"):
            FSDP.optim_state_dict_to_load(*fresh(Net, loading, use_orig_params=True), state)


@distributed
def test_a_flat_parameter_cannot_take_different_step_counts():
    state = by_name(*trained_plain(Net))
    state["state"]["head.bias"]["step"] += 1
    with pytest.raises(ValueError, match=r"`step` for `head\.bias` differs"):
        FSDP.optim_state_dict_to_load(*fresh(Net), state)


@distributed
def test_parameters_of_no_concern_to_the_model_are_skipped():
    model, outside = shard(seeded()), nn.Parameter(torch.ones(2))
    optimizer = torch.optim.AdamW([outside, *model.parameters()])
    (model(batch()).sum() * outside.sum()).backward()
    optimizer.step()
    state, moment = FSDP.optim_state_dict(model, optimizer), optimizer.state[outside]["exp_avg"].clone()
    assert state["state"].keys() == seeded().state_dict().keys()
    FSDP.optim_state_dict_to_load(model, optimizer, state, load_directly=True)
    torch.testing.assert_close(optimizer.state[outside]["exp_avg"], moment)


class Stage(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.add_module(name, Net())

    def forward(self, x):
        return next(self.children())(x)


@pytest.mark.parametrize("orig", [False, True])
@distributed(world_size=4)
def test_two_pipeline_stages(orig, tmp_path):
    stage = dist.get_rank() // 2
    group = [dist.new_group([0, 1]), dist.new_group([2, 3])][stage]
    make, options = (
        functools.partial(Stage, f"stage{stage}"),
        {"process_group": group, "use_orig_params": orig},
    )
    first = trained(make, **options)
    states = [None] * 4
    dist.all_gather_object(states, FSDP.optim_state_dict(*first, group=group))
    assert states[2 * stage]["state"].keys() == make().state_dict().keys()
    one, two = states[0]["param_groups"][0], states[2]["param_groups"][0]
    for param_groups in [one, two], [{**one, "params": one["params"] + two["params"]}]:
        merged = {"state": states[0]["state"] | states[2]["state"], "param_groups": param_groups}
        model, optimizer = fresh(make, **options)
        FSDP.optim_state_dict_to_load(model, optimizer, merged, load_directly=True, group=group)
        assert_same_optim_state(FSDP.optim_state_dict(model, optimizer), states[2 * stage], rtol=0, atol=0)

    fsdp_flat.save_checkpoint(tmp_path / str(stage), *first)
    fsdp_flat.load_checkpoint(tmp_path / str(stage), model, optimizer)
    assert_resumes(first, (model, optimizer))
    dist.barrier()
    with pytest.raises(FileExistsError, match="own folder"):
        fsdp_flat.save_checkpoint(tmp_path / str(1 - stage), *first)


@distributed
def test_a_plain_optimizer_goes_on_from_ours():
    model, optimizer = trained(TiedNet)
    plain = other(TiedNet)
    plain_optimizer = adamw(plain)
    plain.load_state_dict(model.state_dict())
    state = FSDP.optim_state_dict(model, optimizer)
    plain_optimizer.load_state_dict(FSDP.rekey_optim_state_dict(state, OptimStateKeyType.PARAM_ID, plain))
    assert_same_params(train(model, optimizer, [2, 3])[0], train(plain, plain_optimizer, [2, 3])[0])


@distributed
def test_an_optimizer_that_loads_without_its_base_class():
    class Independent(torch.optim.AdamW):
        def load_state_dict(self, state_dict):
            params = self.param_groups[0]["params"]
            state = {params[key]: each for key, each in copy.deepcopy(state_dict["state"]).items()}
            self.__setstate__(
                {"state": collections.defaultdict(dict, state), "param_groups": self.param_groups}
            )

    for orig in False, True:
        first, second = (
            train(*fresh(Net, lambda model: Independent(model.parameters()), use_orig_params=orig))
            for _ in range(2)
        )
        second[1].state.clear()
        second[1].load_state_dict(first[1].state_dict())
        assert_same_snapshot(snapshot(*train(*second)), snapshot(*train(*first)))
