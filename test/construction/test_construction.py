"""The constructor: bad arguments, ignored states and initial values."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp as torch_fsdp
from common import (
    WIDTH,
    Block,
    MixedNet,
    Net,
    TiedNet,
    assert_same_grads,
    assert_same_params,
    backward_both,
    batch,
    both_modes,
    loss,
    seeded,
    shard,
    whole_grads,
    whole_params,
)
from expecttest import assert_expected_inline
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from fsdp_flat import CPUOffload, MixedPrecision, ShardingStrategy
from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat.testing import distributed, run
from fsdp_flat.wrap import CustomPolicy


def snapshot(module):
    modules = [(name, id(each), sorted(vars(each))) for name, each in module.named_modules()]
    return modules, [(name, type(p), p.shape, p.data_ptr()) for name, p in module.named_parameters()]


def refusal(module, **options):
    """The error of wrapping `module`, which must leave it as it was."""
    before = snapshot(module)
    with pytest.raises((TypeError, ValueError, AttributeError)) as caught:
        shard(module, **options)
    assert snapshot(module) == before
    return f"{caught.type.__name__}: {caught.value}"


@distributed
def test_a_bad_argument_is_named_and_the_module_untouched():
    net = seeded()
    last_gets = lambda **options: CustomPolicy(lambda m: options if m is net.blocks[2] else type(m) is Block)  # noqa: E731
    bad = [
        ("process_group", "world"),
        ("process_group", (dist.group.WORLD, dist.group.WORLD)),
        ("sharding_strategy", "FULL_SHARD"),
        ("cpu_offload", True),
        ("auto_wrap_policy", Block),
        ("auto_wrap_policy", last_gets(strategy=None)),
        ("backward_prefetch", True),
        ("mixed_precision", torch.bfloat16),
        ("mixed_precision", MixedPrecision(param_dtype=torch.int8)),
        ("ignored_modules", [net.head.weight]),
        ("ignored_modules", net.head),
        ("ignored_states", [net.head, net.stem.weight]),
        ("param_init_fn", "xavier"),
        ("device_id", "nowhere"),
        ("device_id", 99),
        ("sync_module_states", "yes"),
        ("forward_prefetch", 2),
        ("limit_all_gathers", "no"),
        ("use_orig_params", "False"),
        ("device_mesh", [[0, 1]]),
        ("transport", "mpi"),
    ]
    for name, value in bad:
        assert name in refusal(net, **{name: value})
    assert "cpu_offload" in refusal(net, auto_wrap_policy=last_gets(cpu_offload=1))
    assert "not both" in refusal(net, ignored_modules=[], ignored_states=[])
    plain, model = seeded(), shard(net)
    backward_both(plain, model)
    assert_same_grads(model, plain)


@distributed(world_size=4)
def test_what_one_rank_refuses_raises_on_all():
    mesh = init_device_mesh("cpu", (2, 2))
    hybrid = {"device_mesh": mesh, "sharding_strategy": ShardingStrategy.HYBRID_SHARD}
    bad = {"sharding_strategy": "FULL", "device_id": 99, "auto_wrap_policy": Block, "ignored_modules": [1]}
    odd = dist.get_rank() == 3
    for shared in hybrid, {}:  # the first meets groups that have no side channel yet
        for name, value in bad.items():
            error = refusal(Net(), **shared | ({name: value} if odd else {}))
            assert name in error and ("On rank 3: " in error) != odd
    with pytest.raises(ValueError, match="lazy module"):
        FSDP(nn.LazyLinear(3) if odd else nn.Linear(3, 3))
    plain, model = seeded(), shard(seeded())
    backward_both(plain, model)
    assert_same_grads(model, plain)


def test_without_a_process_group():
    [error] = run(lambda: refusal(Net()), 1, backend=None)
    assert "There is no default process_group" in error


@distributed(world_size=1)
def test_parameters_that_only_share_memory_are_refused():
    net = Net()
    net.blocks[1].up.weight.data = net.blocks[0].up.weight.data
    with pytest.raises(ValueError, match=r"up\.weight` share memory, but are two parameters"):
        shard(net)
    rows = torch.randn(22, 7)
    net.blocks[0].up.weight.data, net.blocks[1].up.weight.data = rows[:11], rows[10:21]
    with pytest.raises(ValueError, match="share memory"):
        shard(net)
    net.blocks[1].up.weight.data = rows[11:]
    shard(net)


@distributed
def test_modules_that_cannot_be_wrapped():
    nested, tied, sparse = Net(), TiedNet(), Net()
    nested.head = FSDP(nested.head)
    sparse.table = nn.Parameter(torch.eye(2).to_sparse())
    low = {"mixed_precision": MixedPrecision(torch.float16)}
    with torch.device("meta"):
        unresettable = MixedNet()
    errors = [
        refusal(nested),
        refusal(nested.head),
        refusal(tied, auto_wrap_policy=CustomPolicy(lambda m: m is tied.blocks[0] and low)),
        refusal(unresettable),
    ]
    for module in sparse, nn.LazyLinear(3):
        with pytest.raises(ValueError) as caught:
            FSDP(module)
        errors.append(str(caught.value))
    assert_expected_inline(
        "\n".join(errors),
        """\
ValueError: auto_wrap_policy needs a model with no units, but `head` is already wrapped. Leave the policy out to wrap by hand.
ValueError: module is already wrapped. Wrap it once, and use that wrapper.
ValueError: `blocks.1.up.weight` is tied to a weight of another unit, whose mixed_precision has another param_dtype. Give both units the same, or put both modules in one unit.
AttributeError: A MixedNet in `the root` is on the meta device and has no reset_parameters(). Give it one, or pass param_init_fn.
`table` is not a plain dense tensor, so it cannot be flattened. Pass it in ignored_states.
`weight` belongs to a lazy module. Run one forward before wrapping.""",
    )


@distributed(world_size=3)
def test_ranks_that_differ_all_get_the_same_error():
    odd = dist.get_rank() == 1
    errors = [
        refusal(Net(depth=3 + odd)),
        refusal(nn.Linear(3, 4 + odd)),
        refusal(nn.Linear(3, 4).requires_grad_(not odd)),
        refusal(Net(), use_orig_params=odd),
    ]
    assert_expected_inline(
        "\n".join(errors),
        """\
ValueError: The ranks differ: on ranks 0, 2 there is an auto_wrap_policy that makes 4 units, but on rank 1 there is an auto_wrap_policy that makes 5 units. All ranks must wrap the same model with the same options.
ValueError: The ranks differ: on ranks 0, 2 there is a trainable parameter `weight` of shape (4, 3), dtype torch.float32, but on rank 1 there is a trainable parameter `weight` of shape (5, 3), dtype torch.float32. All ranks must wrap the same model with the same options.
ValueError: The ranks differ: on ranks 0, 2 there is a trainable parameter `weight` of shape (4, 3), dtype torch.float32, but on rank 1 there is a frozen parameter `weight` of shape (4, 3), dtype torch.float32. All ranks must wrap the same model with the same options.
ValueError: The ranks differ: on ranks 0, 2 there is use_orig_params=False for the root unit, but on rank 1 there is use_orig_params=True for the root unit. All ranks must wrap the same model with the same options.""",
    )


@distributed
def test_torchs_own_option_objects_are_accepted():
    model = FSDP(
        Net(),
        sharding_strategy=torch_fsdp.ShardingStrategy.SHARD_GRAD_OP,
        cpu_offload=torch_fsdp.CPUOffload(offload_params=True),
        auto_wrap_policy=torch_fsdp.wrap.ModuleWrapPolicy([Block]),
        mixed_precision=torch_fsdp.MixedPrecision(torch.bfloat16),
        device_id=torch.device("cpu"),
    )
    assert model.blocks[0].sharding_strategy is ShardingStrategy.SHARD_GRAD_OP
    assert model.cpu_offload == CPUOffload(offload_params=True)
    assert model(batch()).dtype == torch.bfloat16


# Ignored states


@both_modes
@pytest.mark.parametrize("kind", ["ignored_modules", "modules", "parameters"])
@distributed
def test_what_is_ignored_is_neither_sharded_nor_averaged(kind, use_orig_params):
    plain, local, net = seeded(), seeded(), seeded()
    modules = [net.blocks[0], net.blocks[1].up, net.head]
    params = {name: p for name, p in net.named_parameters() if any(p in set(m.parameters()) for m in modules)}
    ignored = {
        "ignored_modules": {"ignored_modules": iter(modules)},
        "modules": {"ignored_states": modules},
        "parameters": {"ignored_states": params.values()},
    }[kind]
    model = shard(net, use_orig_params=use_orig_params, **ignored)
    assert isinstance(net.blocks[0], FSDP) == (kind == "parameters")
    assert set(params.values()) <= set(model.parameters())
    backward_both(plain, model)
    loss(local).backward()
    expected = whole_grads(plain) | {name: local.get_parameter(name).grad for name in params}
    torch.testing.assert_close(whole_grads(model), expected)
    torch.testing.assert_close(dict(model.state_dict()), dict(plain.state_dict()))


@distributed
def test_what_an_inner_unit_ignores_stays_ignored():
    net = Net()
    weight = net.blocks[0].up.weight
    net.blocks[0] = FSDP(net.blocks[0], ignored_states=[weight])
    model = FSDP(net)
    assert model.blocks[0].up.weight is weight
    assert weight.detach().shape == (11, WIDTH)


@distributed
def test_mixed_precision_leaves_an_ignored_module_alone():
    net = nn.Sequential(nn.Linear(WIDTH, 3), nn.BatchNorm1d(3))
    precision = MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16)
    loss(shard(net, mixed_precision=precision, ignored_modules=[net[1]])).backward()
    assert net[1].running_mean.dtype == net[1].weight.grad.dtype == torch.float32


# Initial values


@pytest.mark.parametrize("strategy", [ShardingStrategy.FULL_SHARD, ShardingStrategy.NO_SHARD])
@pytest.mark.parametrize("sync_module_states", [False, True])
@distributed(world_size=3)
def test_ranks_with_different_seeds_get_the_first_ones_weights(sync_module_states, strategy):
    plain = seeded(MixedNet)
    torch.manual_seed(dist.get_rank())
    model = shard(MixedNet(), sharding_strategy=strategy, sync_module_states=sync_module_states)
    torch.testing.assert_close(dict(model.state_dict()), dict(plain.state_dict()), rtol=0, atol=0)


@distributed
def test_the_same_values_in_another_order_are_a_difference():
    module = nn.Module()
    module.order = nn.Parameter(torch.arange(8).roll(dist.get_rank()), requires_grad=False)
    assert whole_params(FSDP(module))["order"].tolist() == list(range(8))


@distributed
def test_one_element_is_a_difference_wherever_it_lies():
    for numel, dtype in (7, torch.bfloat16), (20_001, torch.float32), (200_001, torch.int16):
        for at in 0, numel // 2, numel - 1:
            values = [torch.ones(numel + 1, dtype=dtype)[1:] for _ in range(3)]  # not aligned
            values[1][at] += dist.get_rank()
            module = nn.ParameterList(nn.Parameter(each, False) for each in values)
            assert all(each.eq(1).all() for each in whole_params(FSDP(module)).values())


@both_modes
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_large_weights_of_any_strides_reach_their_shards(world_size, use_orig_params):
    def make():
        values = [
            torch.randn(1025, 1023).T,
            torch.randn(3),
            torch.randn(()),
            torch.randn(0, 2),
            torch.randn(1, 7).expand(5, 7).bfloat16(),
            torch.randn(1001, dtype=torch.complex64).conj(),
            torch.randn(99, dtype=torch.complex64).conj().imag,
            torch.randn(4001)[::2],
        ]
        return nn.ParameterList(values)

    def check():
        assert_same_params(FSDP(seeded(make), use_orig_params=use_orig_params), seeded(make))

    run(check, world_size)


@distributed
def test_buffers_alone_are_made_equal_only_on_request():
    for sync_module_states in False, True:
        module = nn.BatchNorm1d(3)
        module.num_batches_tracked += dist.get_rank()
        FSDP(module, sync_module_states=sync_module_states)
        assert module.num_batches_tracked == (0 if sync_module_states else dist.get_rank())
