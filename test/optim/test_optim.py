"""`fsdp_flat.optim`: optimizers that need whole tensors, against the same ones on the plain model."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import (
    TRANSPORTS,
    MixedNet,
    Net,
    TiedNet,
    assert_same_params,
    backward_both,
    loss,
    pair,
    seeded,
    shard,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.checkpoint import state_dict as torchs_state_dict
from torch.distributed.device_mesh import init_device_mesh

import fsdp_flat
from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat import OutOfStepError, ShardedError, ShardingStrategy, load_checkpoint, save_checkpoint
from fsdp_flat._base.layout import Layout
from fsdp_flat.optim import Adafactor, Muon, WholeOptimizer
from fsdp_flat.sharded_grad_scaler import ShardedGradScaler
from fsdp_flat.testing import distributed


def matrices(model):
    return [param for param in model.parameters() if param.ndim == 2]


def train(plain, model, *optimizers, steps=range(3), schedulers=()):
    for step in steps:
        backward_both(plain, model, step)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for scheduler in schedulers:
            scheduler.step()
    assert_same_params(model, plain)


class Anchored(torch.optim.Optimizer):
    """Reads the weights in its constructor, needs whole tensors, and assigns to `.data`."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        for group in self.param_groups:
            for param in group["params"]:
                self.state[param]["anchor"] = param.detach().clone()

    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    pull = (param.data - self.state[param]["anchor"]) / 2
                    param.data = param.data - pull - group["lr"] * param.grad / (param.grad.norm() + 1)


@pytest.mark.parametrize("transport", TRANSPORTS)
@distributed([2, 3])
def test_muon(transport):
    plain, model = pair(use_orig_params=True, transport=transport)
    train(plain, model, torch.optim.Muon(matrices(plain), 0.02), Muon(matrices(model), 0.02))


@distributed([1, 2, 5])
def test_adafactor():
    for make in Net, TiedNet:
        plain, model = pair(make, use_orig_params=True)
        train(plain, model, torch.optim.Adafactor(plain.parameters()), Adafactor(model.parameters()))


@pytest.mark.parametrize(
    "kind", [Anchored, torch.optim.Adagrad, functools.partial(torch.optim.AdamW, fused=True)]
)
@distributed(3)
def test_any_class_on_parameters_of_every_kind(kind):
    plain, model = pair(MixedNet, use_orig_params=True)
    theirs, ours = ([p for p in each.parameters() if p.is_floating_point()] for each in (plain, model))
    train(plain, model, kind(theirs, lr=0.01), WholeOptimizer(kind, ours, lr=0.01))


@pytest.mark.parametrize("strategy", [ShardingStrategy.HYBRID_SHARD, ShardingStrategy.NO_SHARD])
@distributed(4)
def test_replicas(strategy):
    mesh = init_device_mesh("cpu", (2, 2) if strategy is ShardingStrategy.HYBRID_SHARD else (4,))
    plain, model = pair(use_orig_params=True, sharding_strategy=strategy, device_mesh=mesh)
    train(plain, model, torch.optim.Adafactor(plain.parameters()), Adafactor(model.parameters()))


@distributed
def test_groups_and_schedulers():
    plain, model = pair(use_orig_params=True)
    optimizers, schedulers = [], []
    for each, kind in (plain, torch.optim.Muon), (model, Muon):
        first, second, *rest = matrices(each)
        optimizer = kind([{"params": [first], "weight_decay": 0.5}, {"params": rest, "nesterov": False}])
        optimizer.add_param_group({"params": second, "ns_steps": 2})
        optimizers.append(optimizer)
        schedulers.append(torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02, 0.05], total_steps=5))
    train(plain, model, *optimizers, schedulers=schedulers)
    theirs, ours = ([{**group, "params": None} for group in each.param_groups] for each in optimizers)
    assert ours == theirs


@distributed
def test_a_closure_and_a_scaler():
    plain, model = pair(use_orig_params=True)
    theirs, ours = torch.optim.Adafactor(plain.parameters()), Adafactor(model.parameters())
    assert ours.step(lambda: backward_both(plain, model) or 7.0) == 7.0
    theirs.step()
    scaler = ShardedGradScaler("cpu")
    for overflows in True, False:
        ours.zero_grad(), theirs.zero_grad()
        factor = float("inf") if overflows and dist.get_rank() else 1.0
        backward_both(
            plain,
            model,
            loss=lambda m, *at, f=factor: scaler.scale(loss(m, *at) * f) if m is model else loss(m, *at),
        )
        scaler.step(ours)
        scaler.update()
    theirs.step()
    assert_same_params(model, plain)


@distributed(3)
def test_each_update_is_computed_once_and_only_straddlers_travel():
    plain, model = pair(functools.partial(Net, 6), use_orig_params=True)
    optimizer = Muon(matrices(model))
    loss(model).backward()
    sent, exchange = [], dist.all_to_all_single
    dist.all_to_all_single = lambda inbox, outbox, **options: (
        sent.append(outbox.nbytes) or exchange(inbox, outbox, **options)
    )
    optimizer.step()

    owns = torch.tensor([bool(optimizer.state[param]) for param in matrices(model)]).int()
    sizes = torch.tensor([param.numel() for param in matrices(plain)])
    assert (owns * sizes).sum() < sizes.sum() * 0.45
    away = sum(param.nbytes for param, mine in zip(matrices(model), owns, strict=True) if not mine)
    totals = torch.tensor([sum(sent), away])
    dist.all_reduce(owns), dist.all_reduce(totals)
    assert owns.tolist() == [1] * len(owns)
    assert totals[0] == 3 * totals[1] > 0  # values and gradients there, and values back
    for ours, theirs in zip(matrices(model), matrices(plain), strict=True):
        assert ours.numel() != theirs.numel() or optimizer.owner_of(ours) == dist.get_rank()


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=6), st.integers(1, 9))
def test_parts_are_the_layouts_pieces(numels, world_size):
    layout = Layout.of([(numel,) for numel in numels], world_size, 4)
    for index in range(len(numels)):
        pieces = {rank: layout.shard(rank).pieces[index] for rank in range(world_size)}
        assert layout.parts(index) == {r: range(p.start, p.stop) for r, p in pieces.items() if p.numel}


@distributed
def test_each_rank_resumes_from_its_own_state_dict():
    plain, model = pair(use_orig_params=True)
    theirs, ours = torch.optim.Muon(matrices(plain), 0.02), Muon(matrices(model), 0.02)
    train(plain, model, theirs, ours)
    saved = [None, None]
    dist.all_gather_object(saved, ours.state_dict())
    ours = Muon(matrices(model))
    for wrong in saved[1 - dist.get_rank()], theirs.state_dict():
        with pytest.raises(ValueError, match="not of the parameters that this rank updates"):
            ours.load_state_dict(wrong)
    ours.load_state_dict(saved[dist.get_rank()])
    train(plain, model, theirs, ours, steps=range(3, 5))


def through_full_dicts(folder, old, old_optimizer, new, new_optimizer):
    new.load_state_dict(old.state_dict())
    saved = FSDP.full_optim_state_dict(old, old_optimizer)
    new_optimizer.load_state_dict(FSDP.scatter_full_optim_state_dict(saved, new, optim=new_optimizer))


def through_a_folder(folder, old, old_optimizer, new, new_optimizer):
    save_checkpoint(folder, old, old_optimizer)
    load_checkpoint(folder, new, new_optimizer)


def through_dcp(api, folder, old, old_optimizer, new, new_optimizer):
    dcp.save(dict(zip("mo", api.get_state_dict(old, old_optimizer), strict=True)), checkpoint_id=folder)
    weights, state = api.get_state_dict(new, new_optimizer)
    dcp.load({"m": weights, "o": state}, checkpoint_id=folder)
    api.set_state_dict(new, new_optimizer, model_state_dict=weights, optim_state_dict=state)


@pytest.mark.parametrize(
    "carry",
    [
        through_full_dicts,
        through_a_folder,
        functools.partial(through_dcp, fsdp_flat),
        functools.partial(through_dcp, torchs_state_dict),
    ],
)
@distributed(3)
def test_a_run_resumes_with_other_owners(carry, tmp_path):
    for kind, select in (torch.optim.Muon, matrices), (torch.optim.Adafactor, torch.nn.Module.parameters):
        plain, old = pair(TiedNet, use_orig_params=True)
        theirs, old_optimizer = kind(select(plain), lr=0.02), WholeOptimizer(kind, select(old), lr=0.02)
        train(plain, old, theirs, old_optimizer, steps=range(2))
        new = FSDP(TiedNet(), use_orig_params=True)
        new_optimizer = WholeOptimizer(kind, select(new))
        carry(tmp_path / kind.__name__, old, old_optimizer, new, new_optimizer)
        train(plain, new, theirs, new_optimizer, steps=range(2, 4))
        state = FSDP.optim_state_dict(new, new_optimizer)["state"]
        torch.testing.assert_close(
            state, {n: theirs.state[p] for n, p in plain.named_parameters() if p in theirs.state}
        )


class Clipping(torch.optim.Adam):
    """Like LAMB, it takes a total that it stores nowhere."""

    def __init__(self, params, limit=None):
        super().__init__(params)
        self.defaults["limit"] = limit

    def step(self):
        for group in self.param_groups:
            if limit := group.get("limit", self.defaults["limit"]):
                torch.nn.utils.clip_grad_norm_(group["params"], limit)
        super().step()


class Counting(torch.optim.SGD):
    """Like D-Adaptation, it keeps a total that does not act in the first steps."""

    def step(self):
        for group in self.param_groups:
            group["total"] = sum(param.grad.norm() for param in group["params"])
        super().step()


class TakingTurns(torch.optim.SGD):
    """Like the distributed versions of Muon, it takes all ranks to hold the same parameters."""

    def step(self):
        super().step()
        for index, param in enumerate(self.param_groups[0]["params"]):
            dist.broadcast(param.data, index % dist.get_world_size())


class Noisy(torch.optim.SGD):
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.data += torch.randn_like(param)


@distributed
def test_an_optimizer_that_mixes_parameters_is_refused():
    plain, model = pair(use_orig_params=True)
    for kind in functools.partial(Clipping, limit=10.0), Counting, TakingTurns:
        with pytest.raises(ValueError, match="by the values or gradients of others"):
            WholeOptimizer(kind, model.parameters())
    first, *rest = model.parameters()
    ours = WholeOptimizer(Clipping, rest)
    with pytest.raises(ValueError, match="by the values or gradients of others"):
        ours.add_param_group({"params": [first], "limit": 1.0})
    ours.add_param_group({"params": [first]})
    train(plain, model, Clipping(plain.parameters()), ours)

    random_state = torch.get_rng_state()
    WholeOptimizer(Noisy, model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)

    plain, model = pair(use_orig_params=True, sharding_strategy=ShardingStrategy.NO_SHARD)
    train(
        plain,
        model,
        Clipping(plain.parameters(), 0.1),
        WholeOptimizer(Clipping, model.parameters(), limit=0.1),
    )


@distributed
def test_refusals():
    with pytest.raises(ValueError, match="use_orig_params=True"):
        Adafactor(shard(seeded()).parameters())
    module = seeded()
    early = Adafactor(module.parameters())
    model = shard(module, use_orig_params=True)
    loss(model).backward()
    with pytest.raises(RuntimeError, match="built before the model was wrapped"):
        early.step()
    with pytest.raises(TypeError, match="class and then the parameters"):
        WholeOptimizer(model.parameters(), torch.optim.Muon)
    with pytest.raises(ValueError, match="LBFGS evaluates the model"):
        WholeOptimizer(torch.optim.LBFGS, model.parameters())
    with pytest.raises((ValueError, RuntimeError), match="Muon only supports 2D"):  # also where it is not
        Muon([model.head.bias])
    with pytest.raises(RuntimeError, match="param_groups differ between ranks"):
        Adafactor(model.parameters(), lr=0.1 + dist.get_rank())
    with pytest.raises(OutOfStepError):
        Muon(matrices(model)[dist.get_rank() :])
    with pytest.raises(ShardedError):
        copy.deepcopy(early)
    with FSDP.summon_full_params(model), pytest.raises(RuntimeError, match="summon_full_params"):
        Muon(matrices(model))
