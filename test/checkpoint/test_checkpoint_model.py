"""A model's state dict in its three forms, and loading it."""

import copy
import itertools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checkpointing import assert_same_snapshot, other, snapshot, through_a_file, train, trained, trained_plain
from common import (
    STRATEGIES,
    TRANSPORTS,
    WIDTH,
    Block,
    MixedNet,
    Net,
    TiedNet,
    assert_same_params,
    batch,
    both_modes,
    pair,
    seeded,
    shard,
)
from expecttest import assert_expected_inline
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed._state_dict_utils import _gather_state_dict
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

import fsdp_flat
from fsdp_flat import FullStateDictConfig, OutOfStepError, ShardedError, ShardingStrategy, StateDictType
from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat._comm.control.channel import Channel
from fsdp_flat.checkpoint.piece_tensor import boxes
from fsdp_flat.integrations.training import whole_model_state
from fsdp_flat.testing import distributed

FULL, LOCAL, SHARDED = StateDictType


def weights(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def plain_root(net, **options):
    for index, block in enumerate(net.blocks):
        net.blocks[index] = FSDP(block, **options)
    return net


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_boxes_tile_a_flat_range(shape, data):
    start = data.draw(st.integers(0, math.prod(shape)))
    stop = data.draw(st.integers(start, math.prod(shape)))
    positions, found = torch.arange(math.prod(shape)).view(shape), list(boxes(shape, start, stop))
    blocks = [
        positions[tuple(slice(at, at + n) for at, n in zip(b.offsets, b.sizes, strict=True))] for b in found
    ]
    assert [at for block in blocks for at in block.flatten().tolist()] == list(range(start, stop))
    assert [box.start for box in found] == [block.min() for block in blocks]
    assert len(found) <= max(1, 2 * len(shape) - 1)


@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed(world_size=[1, 3])
def test_each_form_round_trips_through_a_file(transport):
    for make, orig, form in itertools.product([TiedNet, MixedNet], [False, True], StateDictType):
        plain, model = pair(make, use_orig_params=orig, transport=transport)
        assert list(model.state_dict()) == list(plain.state_dict())
        second = shard(other(make), use_orig_params=orig, transport=transport)
        with FSDP.state_dict_type(model, form), FSDP.state_dict_type(second, form):
            assert second.load_state_dict(through_a_file(model.state_dict())) == ([], [])
        assert_close(second.state_dict(), plain.state_dict(), rtol=0, atol=0)
        assert_close(second(batch()), plain(batch()))


@distributed
def test_keys_of_a_local_state_dict():
    model = shard(MixedNet())
    with FSDP.state_dict_type(model, LOCAL):
        state = model.state_dict()
        assert_expected_inline(
            " ".join(state),
            """_flat_param _flat_param_1 _flat_param_2 _flat_param_3 offset blocks.0._flat_param blocks.0._flat_param_1 blocks.1._flat_param blocks.2._flat_param""",
        )
        assert_close(state["blocks.2._flat_param"].to_local(), model.blocks[2].params[0].detach())
        del state["blocks.2._flat_param"]
        with pytest.raises(RuntimeError, match=r"Missing key.*blocks\.2\._flat_param"):
            model.load_state_dict(state)


@distributed(world_size=3)
def test_sharded_values():
    plain, model = pair(use_orig_params=True)
    value = fsdp_flat.get_model_state_dict(model)["blocks.0.up.weight"]
    whole = plain.blocks[0].up.weight.detach()
    assert value.shape == whole.shape
    assert value.to_local().data_ptr() == model.blocks[0].up.weight.data_ptr()
    assert_close((2 * copy.deepcopy(value).double().cpu()).full_tensor(), 2 * whole.double())
    for use in value.sum, lambda: value + whole, lambda: whole.copy_(value), lambda: value[0]:
        with pytest.raises(ShardedError, match="full_tensor"):
            use()


@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed(world_size=3)
def test_a_sharded_state_dict_is_a_snapshot(transport):
    for orig, strategy in itertools.product([False, True], STRATEGIES[::2]):
        model, optimizer = trained(
            MixedNet, use_orig_params=orig, transport=transport, sharding_strategy=strategy
        )
        want = snapshot(model, optimizer)
        with FSDP.state_dict_type(model, SHARDED):
            kept = model.state_dict(), FSDP.optim_state_dict(model, optimizer)
            train(model, optimizer)[0].offset.add_(1)
            model.load_state_dict(kept[0])
            FSDP.optim_state_dict_to_load(model, optimizer, kept[1], load_directly=True)
        assert_same_snapshot(snapshot(model, optimizer), want)


@distributed(world_size=4)
def test_a_sharded_state_dict_holds_sharded_tensors_as_fsdp1s_does():
    plain, model = pair(MixedNet)
    with FSDP.state_dict_type(model, SHARDED):
        state = model.state_dict()
    assert_close(_gather_state_dict(state), dict(plain.state_dict()), rtol=0, atol=0)
    value, whole = state["head.weight"], plain.head.weight.detach()  # three rows, so the last rank has none
    found = [(shard.metadata.shard_offsets, shard.tensor) for shard in value.local_shards()]
    assert_close(found, [([at, 0], row) for at, row in enumerate(whole.split(1)) if at == dist.get_rank()])
    assert_close((2 * value.double().cpu()).full_tensor(), 2 * whole.double())
    gathered = None if dist.get_rank() else torch.empty_like(whole)
    value.gather(0, gathered)
    assert_close(gathered, None if dist.get_rank() else whole)


PARTS = ["", "head", "blocks", "blocks.1", "blocks.1.up"]


@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed
def test_any_module_saves_and_loads_as_in_the_plain_model(transport):
    for orig, steps in itertools.product([False, True], [0, 3]):
        plain, model = pair(TiedNet, use_orig_params=orig, transport=transport)
        for each in plain, model:
            train(each, torch.optim.SGD(each.parameters(), lr=0.1), range(steps))
        for number, name in enumerate(PARTS):
            theirs, ours = plain.get_submodule(name), model.module.get_submodule(name)
            assert list(ours.state_dict()) == list(theirs.state_dict())
            assert_close(ours.state_dict(prefix="a."), theirs.state_dict(prefix="a."))
            new = {key: value.flip(0) + number for key, value in theirs.state_dict().items()}
            assert ours.load_state_dict(new) == theirs.load_state_dict(new)
            assert_same_params(model, plain)
        assert_close(model(batch()), plain(batch()))


@both_modes
@distributed
def test_an_inner_module_follows_the_form_of_its_unit(use_orig_params):
    plain, model = pair(use_orig_params=use_orig_params)
    for form, part in itertools.product([SHARDED, LOCAL], [model.head, model.module]):
        with FSDP.state_dict_type(model, form):
            kept = through_a_file(part.state_dict())
            assert all(isinstance(value, fsdp_flat.PieceTensor) for value in kept.values())
            model.head.load_state_dict(nn.Linear(WIDTH, 3).state_dict())
            part.load_state_dict(kept)
        assert_same_params(model, plain, rtol=0, atol=0)
    with FSDP.state_dict_type(model, FULL, FullStateDictConfig(rank0_only=True)):
        assert_close(dict(model.head.state_dict()), {} if dist.get_rank() else dict(plain.head.state_dict()))
    assert_close(fsdp_flat.get_model_state_dict(model.module)["head.bias"].full_tensor(), plain.head.bias)


@both_modes
@distributed
def test_failures_in_an_inner_module_change_nothing(use_orig_params):
    def fail(*_):
        raise KeyError

    plain, model = pair(use_orig_params=use_orig_params)
    with model.head.register_state_dict_post_hook(fail), pytest.raises(KeyError):
        model.head.state_dict()
    with pytest.raises(RuntimeError, match=r'Missing key.*"bias"'):
        model.head.load_state_dict(nn.Linear(WIDTH, 3, bias=dist.get_rank() == 0).state_dict())
    with pytest.raises(ShardedError, match="reached past"):
        nn.Module.state_dict(model.head)
    with pytest.raises(ShardedError, match="reached past"):
        model.head._load_from_state_dict(plain.head.state_dict(), "", {}, True, [], [], [])
    assert_close(model(batch()), plain(batch()))


@distributed
def test_whole_parameters_of_an_inner_module_ignore_the_form():
    plain, model = pair()
    with FSDP.state_dict_type(model, FULL, FullStateDictConfig(offload_to_cpu=True, rank0_only=True)):
        with FSDP.summon_full_params(model):
            assert_close(model.head.state_dict(), plain.head.state_dict())
        assert_close(whole_model_state(model, keep=True), plain.state_dict())  # as the trainers save


@distributed(world_size=1)
def test_one_rank_gets_plain_tensors_in_a_sharded_state_dict():
    model = shard(seeded(), transport="shm")
    with FSDP.state_dict_type(model, SHARDED):
        assert {type(value) for value in model.state_dict().values()} == {torch.Tensor}


@distributed
def test_a_modules_own_state_dict_attribute_and_copies_of_it_still_work():
    net = seeded()
    everything = net.stem.state_dict
    net.stem.state_dict = lambda **kwargs: everything(**{**kwargs, "prefix": "first."})
    model = shard(net, use_orig_params=True)
    assert_close(model.stem.state_dict(), seeded().stem.state_dict(prefix="first."))
    with FSDP.summon_full_params(model):
        copied = copy.deepcopy(model.head)
    if dist.get_rank():
        copied.load_state_dict(copied.state_dict())
        assert_close(copied.state_dict(), seeded().head.state_dict())


@distributed(world_size=4)
def test_dtensor_values_on_request_or_with_a_mesh():
    hybrid = {"device_mesh": init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))}
    hybrid["sharding_strategy"] = ShardingStrategy.HYBRID_SHARD
    for options, config in ({}, fsdp_flat.ShardedStateDictConfig(_use_dtensor=True)), (hybrid, None):
        plain, model = pair(MixedNet, **options)
        with FSDP.state_dict_type(model, SHARDED, config):
            state = model.state_dict()
        assert type(state["head.weight"]).__name__ == "DTensor"
        assert_close(state["head.weight"].full_tensor(), plain.head.weight)
        second = shard(other(MixedNet))
        second.load_state_dict(state)
        assert_same_params(second, plain, rtol=0, atol=0)


@distributed
def test_another_ranks_pieces_are_refused(tmp_path):
    model = shard(seeded())
    for form in SHARDED, LOCAL:
        with FSDP.state_dict_type(model, form):
            torch.save(model.state_dict(), tmp_path / f"{form}{dist.get_rank()}")
            dist.barrier()
            with pytest.raises(RuntimeError, match="comes from another rank"):
                model.load_state_dict(torch.load(tmp_path / f"{form}0"))


@pytest.mark.parametrize("strategy", [ShardingStrategy.FULL_SHARD, ShardingStrategy.NO_SHARD])
@distributed
def test_rank0_only(strategy):
    plain, model = pair(MixedNet, sharding_strategy=strategy)
    with FSDP.state_dict_type(model, FULL, FullStateDictConfig(offload_to_cpu=True, rank0_only=True)):
        assert_close(dict(model.state_dict()), {} if dist.get_rank() else dict(plain.state_dict()))


@distributed
def test_no_shard_needs_no_other_rank_and_gives_copies():
    plain, model = pair(sharding_strategy=ShardingStrategy.NO_SHARD)
    if dist.get_rank() == 0:
        model.state_dict()["head.weight"].zero_()
        assert_close(model.state_dict(), plain.state_dict())
    assert_close(model(batch()), plain(batch()))


@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed
def test_ranks_that_save_and_load_at_once_get_an_error(transport):
    plain, model = pair(transport=transport)
    with pytest.raises(OutOfStepError, match="state_dict"):
        model.state_dict() if dist.get_rank() else model.load_state_dict(other(Net).state_dict())
    assert_same_params(model, plain)


@distributed
def test_ties_stay_ties():
    side_by_side = TiedNet()
    side_by_side.stem = nn.Identity()  # it would stay unwrapped, and is tied to a block
    for model in shard(TiedNet()), plain_root(side_by_side):
        state = model.state_dict()
        assert state["blocks.0.up.weight"].data_ptr() == state["blocks.1.up.weight"].data_ptr()
        assert state["blocks.0.norm.bias"].data_ptr() == state["blocks.0.down.bias"].data_ptr()


@distributed
def test_buffers_and_weights_keep_their_own_precision():
    low = fsdp_flat.MixedPrecision(torch.bfloat16, torch.bfloat16, torch.bfloat16)
    plain, model = pair(MixedNet, mixed_precision=low)
    model(batch())
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    model(batch())
    model.load_state_dict(other(MixedNet).state_dict())
    assert_close(model.state_dict(), other(MixedNet).state_dict(), rtol=0, atol=0)


@distributed
def test_after_a_cast_inside_a_summon_and_under_activation_checkpointing():
    net = seeded()
    net.blocks[1] = checkpoint_wrapper(net.blocks[1])
    model, plain = shard(net, use_orig_params=True).double(), other(Net).double()
    model.load_state_dict(plain.state_dict())
    assert_close(model.state_dict(), plain.state_dict())
    with FSDP.state_dict_type(model, LOCAL):
        local = through_a_file(model.state_dict())
        torch._foreach_zero_([param.data for param in model.parameters()])
        model.load_state_dict(local)
    assert_same_params(model, plain, rtol=0, atol=0)
    with FSDP.summon_full_params(model):
        model.load_state_dict(seeded().state_dict())
        assert_close(model.state_dict(), seeded().double().state_dict())
    assert_same_params(model, seeded().double())


SPOILERS = {
    r'Missing key.*"blocks\.2\.up\.bias"': lambda state: state.pop("blocks.2.up.bias"),
    r'Unexpected key.*"blocks\.1\.spare"': lambda state: state.update({"blocks.1.spare": torch.ones(1)}),
    r"size mismatch for head\.weight": lambda state: state.update({"head.weight": torch.ones(WIDTH, 3)}),
    r"size mismatch for offset": lambda state: state.update({"offset": torch.ones(2)}),
    r"up\.bias.*meta": lambda state: state.update({"blocks.2.up.bias": torch.ones(11, device="meta")}),
    r"head\.bias.*expected torch\.Tensor": lambda state: state.update({"head.bias": [1, 2, 3]}),
}


@pytest.mark.filterwarnings("ignore:.*meta")
@pytest.mark.parametrize("wrap", [shard, plain_root])
@pytest.mark.parametrize("orig", [False, True])
@distributed
def test_a_bad_dict_on_one_rank_fails_on_all_and_changes_nothing(wrap, orig):
    model = wrap(seeded(MixedNet), use_orig_params=orig)
    for message, spoil in SPOILERS.items():
        state = other(MixedNet).state_dict()
        if dist.get_rank() == 1:
            spoil(state)
        with pytest.raises(RuntimeError, match=message):
            model.load_state_dict(state)
        assert_close(model.state_dict(), seeded(MixedNet).state_dict(), rtol=0, atol=0)
    model.load_state_dict(other(MixedNet).state_dict())
    assert_close(model(batch()), other(MixedNet)(batch()))


@distributed
def test_strict_false_loads_what_there_is():
    plain, model = pair()
    state = {"blocks.1.up.weight": torch.ones(11, WIDTH), "spare": torch.ones(1)}
    assert model.load_state_dict(state, strict=False) == plain.load_state_dict(state, strict=False)
    assert_same_params(model, plain)


@pytest.mark.parametrize("orig", [False, True])
@distributed
def test_assign_keeps_the_optimizers_parameters(orig):
    model, state = shard(seeded(MixedNet), use_orig_params=orig), other(MixedNet).state_dict()
    params = list(model.parameters())
    model.load_state_dict(state, assign=True)
    assert list(map(id, model.parameters())) == list(map(id, params))
    assert model.offset is state["offset"]
    assert_close(model.state_dict(), state)
    model.load_state_dict(fsdp_flat.get_model_state_dict(shard(seeded(MixedNet))), assign=True)
    assert_close(model.state_dict(), seeded(MixedNet).state_dict())
    with pytest.raises(RuntimeError, match=r"head\.bias.*assign=True"):
        model.load_state_dict({**state, "head.bias": state["head.bias"].double()}, assign=True)


class Versioned(Block):
    """Reads an old key, edits a weight and derives a buffer after loading, and has extra state."""

    def __init__(self):
        super().__init__()
        self.note = "new"
        self.register_buffer("total", torch.zeros(()), persistent=False)
        self.register_load_state_dict_post_hook(Versioned.derive)

    def _load_from_state_dict(self, state, prefix, *rest):
        if f"{prefix}old" in state:
            state[f"{prefix}up.weight"] = state.pop(f"{prefix}old").T
        super()._load_from_state_dict(state, prefix, *rest)

    def derive(self, _):
        self.up.bias.data.mul_(2)
        self.total = (self.up.weight.sum() + self.down.weight.sum()).detach()

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


@pytest.mark.parametrize("orig", [False, True])
@distributed
def test_modules_own_loading_code_and_hooks_run(orig):
    plain, model = pair(lambda: nn.Sequential(Versioned(), Versioned()), use_orig_params=orig)
    state = other(lambda: nn.Sequential(Versioned(), Versioned())).state_dict()
    state["0.old"], state["1._extra_state"] = state.pop("0.up.weight").T, {"note": "loaded"}
    del state["1.down.weight"]
    with pytest.raises(RuntimeError, match=r"1\.down\.weight"):
        model.load_state_dict(state)
    assert model[1].note == "new"
    seen = []
    model.register_load_state_dict_pre_hook(lambda module, given, *_: seen.append(len(given)))
    for each in plain, model:
        each.load_state_dict(state, strict=False)
    assert seen == [len(state)]
    assert_same_params(model, plain, rtol=0, atol=0)
    assert_close([each.total for each in model.module], [each.total for each in plain])
    assert model.state_dict()["1._extra_state"] == {"note": "loaded"}


@pytest.mark.parametrize("orig", [False, True])
@distributed
def test_a_load_between_forward_and_backward_is_noticed(orig):
    model = shard(seeded(), use_orig_params=orig)
    output = model(batch()).sum()
    model.load_state_dict(other(Net).state_dict())
    with pytest.raises(RuntimeError, match=r"modified|changed"):
        output.backward()


@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed
def test_whole_weights_have_memory_of_their_own(transport):
    plain, model = pair(transport=transport)
    weight = model.state_dict()["head.weight"]
    assert weight.untyped_storage().nbytes() == weight.nbytes

    weight.zero_()
    assert_same_params(model, plain, rtol=0, atol=0)


@distributed
def test_trained_weights_equal_the_plain_models():
    assert_close(weights(trained(TiedNet)[0]), weights(trained_plain(TiedNet)[0]))


@distributed(world_size=1)
def test_settings():
    model = shard(Net())
    default = FSDP.get_state_dict_type(model)
    assert default == fsdp_flat.StateDictSettings(
        FULL, FullStateDictConfig(), fsdp_flat.FullOptimStateDictConfig()
    )
    with pytest.raises(KeyError), FSDP.state_dict_type(model, SHARDED):
        assert FSDP.get_state_dict_type(model.blocks[0]).state_dict_type is SHARDED
        raise KeyError
    assert (
        FSDP.set_state_dict_type(model.blocks[0], torch.distributed.fsdp.StateDictType.LOCAL_STATE_DICT)
        == default
    )
    with pytest.raises(AssertionError, match="must share their state dict settings"):
        FSDP.get_state_dict_type(model)
    with pytest.raises(RuntimeError, match="must be a ShardedStateDictConfig"):
        FSDP.set_state_dict_type(model, SHARDED, FullStateDictConfig())


@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed
def test_ranks_that_cast_differently_get_an_error(transport):
    model = shard(Net(), transport=transport).to(torch.half if dist.get_rank() else torch.bfloat16)
    with pytest.raises(RuntimeError, match="had cast"):
        model.state_dict()


@distributed
def test_inside_a_summon_for_the_first_rank_the_others_do_not_wait_for_it():
    model, weights = shard(seeded()), seeded().state_dict()
    with FSDP.summon_full_params(model, writeback=False, rank0_only=True):
        if dist.get_rank() == 0:
            assert_close(model.state_dict(), weights)
        else:
            for call in model.state_dict, lambda: model.load_state_dict(weights):
                with pytest.raises(RuntimeError, match="only the first rank"):
                    call()
    assert_close(model.state_dict(), weights)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@distributed
def test_a_model_with_torchscript_modules_starts_on_meta_and_loads():
    def make():
        net = Net()
        net.blocks[0].up = nn.Sequential(net.blocks[0].up, torch.jit.script(nn.Tanh()))
        net.head = torch.jit.script(nn.Sequential(net.head))
        return net

    plain, net = seeded(make), other(make)
    net.blocks[0].norm.to("meta")
    model = shard(net, ignored_modules=[net.head])
    model.load_state_dict(plain.state_dict())
    assert_close(model(batch()), plain(batch()))


@distributed
def test_a_state_dict_from_shared_memory_takes_two_rounds():
    model = shard(Net(12), transport="shm")
    with mock.patch.object(Channel, "post", autospec=True, side_effect=Channel.post) as post:
        model.state_dict()
    assert post.call_count == 2
