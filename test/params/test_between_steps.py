"""Between steps, a program uses parameters, gradients and modules as it would those of the plain model."""

import copy
import io
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import WIDTH, Block, MixedNet, Net, assert_same_params, batch, loss, pair, predict, seeded, shard
from replica import ORIG, assert_refused, average, backward, same_script, sgd, train
from torch import nn

from fsdp_flat import MixedPrecision, ShardedError, ShardingStrategy
from fsdp_flat.testing import distributed

ROWS = torch.arange(11.0)[:, None]
#: Each gets a weight of 11 x 7 that two ranks share, and a bias that lies on one.
READS = {
    "row": lambda w, b: w[3] + 0,
    "element": lambda w, b: w.data[9, 2].item() + float(b[10]),
    "transposed": lambda w, b: w.T @ b,
    "matmul": lambda w, b: F.linear(batch(), w, b),
    "by_dimension": lambda w, b: (w.mean(0), w.detach().norm(dim=1), w.amax(1)),
    "of_a_derived_value": lambda w, b: (2 * w.detach().abs() + 1)[5].sum(),
    "with_an_activation": lambda w, b: (torch.full((4, 11), dist.get_rank() + 1.0) * b).sum(),
    "with_a_whole_tensor": lambda w, b: (b * torch.full((11,), dist.get_rank() + 1.0)).sum(),
    "into_a_plain_tensor": lambda w, b: (torch.zeros(11, 7).copy_(w.data), torch.zeros(11).add_(b.data)),
    "stacked": lambda w, b: torch.cat([w, b[:, None]], 1),
    "sorted": lambda w, b: (w.sort(0).values, w[...].flatten().sort().values),
    "along_the_only_dimension": lambda w, b: (b.mean(dim=0), b.max(0).indices),
    "shape": lambda w, b: (tuple(w.shape), w.size(1), len(b), tuple(w.data.flatten().shape)),
    "singular_values": lambda w, b: torch.linalg.norm(w, 2),
}
EDITS = {
    "rows_assigned": lambda w, b: w.data.__setitem__(slice(-3, None), w.data[:-3].mean(0)),
    "view_written": lambda w, b: (w.data[2:9].mul_(0.5), b[4].zero_(), w.T[1].add_(1)),
    "broadcast": lambda w, b: w.mul_(ROWS / 5),
    "masked": lambda w, b: w.masked_fill_(w.abs() > 0.2, 0),
    "mask_index": lambda w, b: w.data.__setitem__(w.data > 0.1, 0.0),
    "picked_and_put_back": lambda w, b: w.data.__setitem__(w.data > 0.1, w.data[w.data > 0.1] * 0.5),
    "two_of_four": lambda w, b: w.mul_(mask_by_rows(w)),
    "noise": lambda w, b: w.add_(torch.randn_like(w), alpha=0.1),
    "whole_assigned": lambda w, b: setattr(w, "data", torch.ones(11, 7) / ROWS.add(1)),
    "renormalised": lambda w, b: w.div_(w.norm(dim=1, keepdim=True)),
    "from_another": lambda w, b: b.copy_(w[:, 0]),
    "foreach": lambda w, b: torch._foreach_mul_([w, b], [ROWS.expand(11, 7), ROWS[:, 0]]),
    "kaiming_normal": lambda w, b: nn.init.kaiming_normal_(w),
    "kaiming_uniform": lambda w, b: nn.init.kaiming_uniform_(w),
    "xavier_uniform": lambda w, b: nn.init.xavier_uniform_(w.data),
    "trunc_normal": lambda w, b: (nn.init.trunc_normal_(w, std=0.1), b.data.normal_()),
    "eye": lambda w, b: nn.init.eye_(w),
    "constant": lambda w, b: (nn.init.constant_(w, 0.1), nn.init.zeros_(b)),
}


def mask_by_rows(weight):
    mask = torch.ones_like(weight)
    mask[6].zero_()
    mask.T.scatter_(0, weight.abs().T.argsort(0)[:2], 0)
    return mask


def weights_of(model):
    return model.blocks[1].up.weight, model.blocks[1].up.bias


def fresh_and_later(use):
    def script(model):
        first = use(model)
        train(model)
        return first, use(model), predict(model)

    return script


@distributed(world_size=3)
def test_reads_that_depend_on_the_shape():
    def use(model):
        with torch.no_grad():
            return {name: read(*weights_of(model)) for name, read in READS.items()}

    same_script(fresh_and_later(use))


@pytest.mark.parametrize("strategy", [ShardingStrategy.FULL_SHARD, ShardingStrategy.NO_SHARD])
@distributed(world_size=3)
def test_edits_that_depend_on_the_shape(strategy):
    def use(model):
        seen = {}
        for name, edit in EDITS.items():
            torch.manual_seed(0)
            with torch.no_grad():
                edit(*weights_of(model))
            seen[name] = predict(model)
        model.blocks[0].up.reset_parameters()
        return seen

    same_script(fresh_and_later(use), sharding_strategy=strategy, transports=["shm", "collective"])


@distributed(world_size=3)
def test_random_chains_of_operations():
    """Whichever of the two paths each takes, all ranks take the same, and the end is the plain model's."""
    steps = [
        *(torch.abs, torch.Tensor.detach, torch.Tensor.clone, torch.Tensor.double, torch.flatten, torch.t),
        lambda x: x * 2 - 1,
        lambda x: x[len(x) // 2 :],
        lambda x: x + torch.arange(x.shape[-1]) * (1 + dist.get_rank()),
        lambda x: torch.where(x > 0, x, x.square()),
        lambda x: x.clone().clamp_(max=0.1),
        lambda x: x.cumsum(-1),
        lambda x: x + torch.ones_like(x),
        lambda x: x.reshape(-1).view(x.shape),
    ]

    def script(model):
        chance, found = random.Random(0), []
        layers = [model.stem, model.blocks[0].up, model.blocks[2].down, model.blocks[1].norm]
        for _ in range(60):
            value = getattr(chance.choice(layers), chance.choice(["weight", "bias"]))
            with torch.no_grad():
                for step in chance.choices(steps, k=3):
                    value = step(value)
                found.append(torch.stack([value]))
        return found

    same_script(script, transports=["shm"])


@distributed
def test_scalar():
    def use(model):
        with torch.no_grad():
            model.gain.clamp_(max=1.2)
        return model.gain.item(), model.gain.exp().item()

    def work(model, step):
        (loss(model, step=step) * model.gain.exp() - model.gain).backward()

    same_script(fresh_and_later(use), MixedNet)
    same_script(lambda model: train(model, work), MixedNet)


@distributed
def test_reductions_and_counts_stay_local():
    plain, model = pair(use_orig_params=True)
    found = torch.tensor([[p.numel(), p.detach().square().sum(), p.norm(1)] for p in model.parameters()])
    dist.all_reduce(found)
    want = torch.tensor([[p.numel(), p.detach().square().sum(), p.norm(1)] for p in plain.parameters()])
    torch.testing.assert_close(found, want)
    if dist.get_rank() == 0:  # none of these needs another rank
        file, weight = io.BytesIO(), model.blocks[0].up.weight
        torch.save([repr(weight), weight, copy.deepcopy(weight.data), weight.tolist()], file)
        _, *pieces, _ = torch.load(io.BytesIO(file.getvalue()))
        torch.testing.assert_close(pieces, [weight.to_local()] * 2)
    for order in 2, 0, torch.inf:
        norms = [nn.utils.get_total_norm(each.parameters(), order) for each in (model, plain)]
        torch.testing.assert_close(*norms)


# Gradients


@distributed(world_size=3)
def test_empty_piece_has_no_gradient():
    _, model = pair(use_orig_params=True)
    backward(model, 0)
    assert any(not param.numel() for param in model.parameters())
    assert all((param.grad is None) == (not param.numel()) for param in model.parameters())


@distributed(world_size=3)
def test_gradients_edited_by_position():
    def script(model):
        optimizer, weight = sgd(model), model.blocks[1].up.weight
        for step in range(4):
            optimizer.zero_grad()
            backward(model, step), average(model)
            if weight.grad is not None:
                weight.grad[:4] = 0
                weight.grad *= ROWS
                weight.grad = weight.grad * torch.arange(7) / 20
            optimizer.step()

    same_script(script, modes=ORIG)


@distributed
def test_norm_of_gradients_that_one_rank_has_none_of():
    def script(model):
        backward(model, 0), average(model)
        return [nn.utils.clip_grad_norm_(param, 0.01) for param in model.blocks[0].parameters()]

    same_script(script, modes=ORIG)


@distributed
def test_gradient_that_would_have_to_be_gathered():
    def misuse(model):
        backward(model, 0)
        model.stem.weight.grad.sum(1)

    assert_refused(misuse, ShardedError, r"gradient of `stem.weight`.*with_grads=True", ORIG)


@distributed
def test_hooks_wait_for_the_gradient():
    def script(model):
        seen, weight = [], model.stem.weight
        node = weight.view_as(weight).grad_fn.next_functions[0][0]
        node.register_hook(lambda *_: seen.append(weight.grad is not None))
        weight.register_post_accumulate_grad_hook(lambda param: seen.append(param.grad is not None))
        train(model)
        model.zero_grad()
        unused = model(batch())  # noqa: F841
        (model.blocks[0](batch()).sum() + weight.square().sum()).backward()
        return seen

    same_script(script, modes=ORIG)


# Averages


@distributed(world_size=3)
def test_average_of_models_with_other_weights_frozen():
    def partly_frozen():
        net = Net()
        net.stem.requires_grad_(False), net.blocks[1].norm.requires_grad_(False)
        return net

    def follow(student, teacher):
        for step in range(2):
            train(student, steps=1)
            for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
                slow.data = 0.5 * fast.data + 0.5 * slow.data if step else slow.data.lerp_(fast.data, 0.5)
        torch._foreach_lerp_(list(teacher.parameters()), [p.data for p in student.parameters()], 0.5)

    students = pair(partly_frozen, use_orig_params=True)
    teachers = pair(lambda: Net().requires_grad_(False), use_orig_params=True)
    for each in zip(students, teachers, strict=True):
        follow(*each)
    assert_same_params(*teachers[::-1])
    other = shard(seeded(lambda: nn.Sequential(nn.Linear(11, 7))))
    with pytest.raises(ShardedError, match="flat parameter that holds other weights"):
        shard(nn.Linear(7, 10)).params[0].data.lerp_(other.params[0].data, 0.5)


# Modules


class Normalising(Block):
    def forward(self, x):
        return super().forward(x) / self.up.weight.norm() * self.up.weight.numel() / 50


def bare(module):
    return getattr(module, "module", module)


@pytest.mark.parametrize(
    "forward",
    [
        lambda model, x: bare(model)(x),
        lambda model, x: model.head(model.blocks[0](x)),
        lambda model, x: bare(model.blocks[1])(model.stem(x)),
        lambda model, x: model.blocks[2].down(model.blocks[0].up(x)),
        lambda model, x: F.linear(model(x), model.head.weight.T, model.stem.bias),
    ],
    ids=["bare_root", "head", "bare_block", "layers", "weight_after_forward"],
)
@distributed
def test_any_module_can_be_called(forward):
    def make():
        net = Net()
        net.blocks[1].__class__ = Normalising
        return net

    def work(model, step):
        forward(model, batch(step=step)).square().mean().backward()
        with torch.inference_mode():
            return forward(model, batch(step=9))

    same_script(lambda model: train(model, work, steps=4), make)


@distributed
def test_weight_after_a_forward_in_low_precision():
    plain, model = pair(mixed_precision=MixedPrecision(torch.bfloat16))
    hidden = model.blocks[0](batch())
    for mode in torch.enable_grad, torch.no_grad:
        with mode():
            got = F.linear(hidden, model.head.weight)
            torch.testing.assert_close(got, F.linear(hidden, plain.head.weight.bfloat16()))
            torch.testing.assert_close(model.head.weight[0] + 0, plain.head.weight[0], rtol=0, atol=0)


class Merging(Net):
    def merge(self):
        first, second = self.blocks[0], self.blocks[1]
        self.stem.weight.data += first.down.weight @ second.up.weight / self.stem.weight.numel()
        nn.init.orthogonal_(self.head.weight)
        return self.stem.weight.detach().clone()

    def penalty(self):
        return sum(layer.weight.norm() for layer in (self.stem, self.blocks[1].up))


@distributed(world_size=3)
def test_methods_that_edit_and_read_weights():
    def script(model):
        train(model, lambda model, step: (loss(model, step=step) + model.penalty()).backward())
        torch.manual_seed(0)
        return model.merge(), predict(model)

    same_script(script, Merging)


@distributed
def test_the_bare_module_outlives_its_wrapper():
    plain, net = seeded(), seeded()
    shard(net, use_orig_params=True)
    torch.testing.assert_close(net(batch()), plain(batch()))
    assert net.head.weight.shape == (3, WIDTH)


@distributed(world_size=3)
def test_copies_keep_the_values_that_they_were_made_of():
    def script(model):
        weight, _ = weights_of(model)
        old, swapped = weight.clone(), weight.data
        weight.data = weight.data * 2
        train(model)
        seen = F.cosine_similarity(old, weight, dim=1).detach(), old[3].detach().clone(), swapped.sum(0)
        weight.data = swapped
        return seen

    same_script(script)


@distributed(world_size=3)
def test_loading_copies_of_the_parameters():
    def script(model):
        copies = {name: param.detach().clone() for name, param in model.named_parameters()}
        train(model)
        model.load_state_dict(copies)

    same_script(script, modes=ORIG)


@distributed
def test_a_write_to_a_gathered_array_is_refused():
    assert_refused(lambda m: weights_of(m)[0].data.numpy().fill(0), ValueError, "read-only", modes=[False])


@distributed
def test_tying_what_is_tied_changes_nothing():
    def script(model):
        model.head.weight = model.head.weight
        train(model)

    same_script(script)


@pytest.mark.parametrize(
    "use",
    [lambda w: w.abs().view(-1).topk(w.numel() // 2), lambda w: w.flatten().argsort(), nn.init.orthogonal_],
)
@distributed
def test_code_that_takes_the_count_of_a_piece_for_the_whole_is_refused(use):
    assert_refused(lambda model: use(model.stem.weight), ShardedError, "counts this rank's", modes=ORIG)


@distributed(world_size=3)
def test_penalties_that_are_sums_or_that_gather():
    def work(model, step):
        w, b = weights_of(model)
        sums = w.norm() ** 2, w.norm(1) / 3, b.norm(p=3).pow(3), -(b * b).sum()
        (
            loss(model, step=step) * b[...].abs().mean() + 0.1 * torch.stack(sums).mean() + w[...].norm()
        ).backward()

    same_script(lambda model: train(model, work))


class Decay(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, weight):
        return value.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.ones(11, 7)


@pytest.mark.parametrize(
    "penalty",
    [
        lambda value, w: value + w.norm(),
        lambda value, w: value + w.abs().mean(),
        lambda value, w: value * w.square().sum(),
        lambda value, w: value + w.square().sum().sqrt(),
        lambda value, w: value + 1 / w.square().sum(),
        lambda value, w: Decay.apply(value, 2 * w),
    ],
)
@distributed
def test_a_loss_that_would_take_a_piece_for_the_whole_is_refused(penalty):
    def misuse(model):
        penalty(loss(model), weights_of(model)[0]).backward()

    assert_refused(misuse, ShardedError, r"weight\[\.\.\.\]", modes=ORIG, transports=["shm"])


@distributed
def test_a_gradient_that_would_miss_the_flat_parameter_is_refused():
    def misuse(model):
        Decay.apply(loss(model), weights_of(model)[0]).backward()
        sgd(model).step()

    assert_refused(misuse, RuntimeError, "was not averaged", modes=[False], transports=["shm"])


@distributed(world_size=3)
def test_optimizers_with_early_state_and_hooks_that_edit_rows():
    def script(model):
        optimizer = torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.1)
        weight, bias = weights_of(model)
        optimizer.register_step_pre_hook(lambda *_: bias.data.__setitem__(0, 0.5))
        optimizer.register_step_post_hook(lambda *_: weight.data.div_(weight.data.norm(dim=1, keepdim=True)))
        train(model, optimizer=optimizer)
        for param in model.parameters():
            if param.grad is not None:  # so on some ranks only
                param.data.copy_(param.data - optimizer.state[param]["sum"])

    same_script(script, modes=ORIG)


@distributed(world_size=3)
def test_clipping_values_where_a_rank_has_only_empty_pieces():
    def script(model):
        backward(model, 0)
        average(model)
        nn.utils.clip_grad_value_(weights_of(model)[1], 1e-4)
        sgd(model).step()

    same_script(script, modes=ORIG)


@distributed
def test_ranks_that_take_the_norms_of_different_gradients_are_told():
    model = shard(seeded(), use_orig_params=True)
    backward(model, 0)
    with pytest.raises(RuntimeError, match="Only some ranks asked for a norm"):
        nn.utils.get_total_norm([(model.stem, model.head)[dist.get_rank()].weight.grad])
