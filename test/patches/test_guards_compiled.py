"""Under `torch.compile`, the hooks in torch still guard sharded models."""

import pytest
import torch
from common import Net, assert_same_params, backward_both, pair, seeded, shard
from replica import backward, refused
from torch import nn
from torch.nn.utils import clip_grad_norm_

from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat.testing import distributed


@distributed
def test_another_model_compiles_whole():
    shard(Net())
    layers = nn.Sequential(nn.Tanh(), nn.ReLU())
    sliced = torch.compile(lambda x: layers[:1](x), fullgraph=True, backend="eager")  # which builds a module
    torch.testing.assert_close(sliced(torch.ones(2)), torch.ones(2).tanh())


class Descent(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            if param.grad is not None:
                param.sub_(param.grad)


def _clip_and_step(optimizer):
    norm = clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
    optimizer.step()
    return norm


@distributed
def test_a_compiled_clip_knows_sharded_gradients_on_other_parameters():
    plain, model = pair(use_orig_params=True)
    backward_both(plain, model)
    masters = [nn.Parameter(param.detach().clone()) for param in model.parameters()]
    for master, param in zip(masters, model.parameters(), strict=True):
        master.grad = None if param.grad is None else param.grad.float()
    clip = torch.compile(lambda: clip_grad_norm_(masters, 1e9), backend="eager")
    torch.testing.assert_close(clip(), clip_grad_norm_(plain.parameters(), 1e9))


@distributed
def test_a_clip_and_step_that_were_compiled_for_another_model_still_know_shards():
    plain, model = pair(use_orig_params=True)
    compiled = torch.compile(_clip_and_step, backend="eager")
    backward_both(plain, model)
    lookalikes = [nn.Parameter(param.to_local().detach().clone()) for param in model.parameters()]
    for param in lookalikes:
        param.grad = torch.ones_like(param)
    clip = torch.compile(lambda params: clip_grad_norm_(params, 1e9), backend="eager")
    clip(lookalikes)
    torch.testing.assert_close(clip(list(model.parameters())), clip_grad_norm_(plain.parameters(), 1e9))
    compiled(Descent(lookalikes))
    optimizer = Descent(model.parameters())
    torch.testing.assert_close(compiled(optimizer), _clip_and_step(Descent(plain.parameters())))
    assert_same_params(model, plain)
    with FSDP.summon_full_params(model), pytest.raises(RuntimeError, match="inside summon_full_params"):
        torch.compile(lambda: optimizer.step(), backend="eager")()


@distributed(world_size=1)
def test_a_compiled_step_of_parameters_that_are_not_trained():
    net = Net()
    early, model = Descent(net.parameters()), shard(net)
    with refused(model, RuntimeError, "^The optimizer was built before the model was wrapped"):
        torch.compile(lambda: early.step(), backend="eager")()


@distributed(world_size=1)
def test_the_hook_is_not_compiled_anew_for_each_optimizer():
    class Idle(Descent):
        def step(self):
            pass

    model = shard(Net(), use_orig_params=True)
    with torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True):
        for optimizer in [Idle([param]) for param in model.parameters()]:
            assert torch.compile(optimizer.step, backend="eager")() is None


@distributed(world_size=1)
def test_another_models_adam_still_compiles():
    shard(Net())
    nets = seeded(), seeded()
    for net in nets:
        backward(net, 0)
    first, second = (torch.optim.Adam(net.parameters()) for net in nets)
    torch.compile(lambda: first.step(), backend="eager")()
    second.step()
    assert_same_params(*nets)
