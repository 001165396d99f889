"""The order of work on an accelerator's streams, checked on simulated ones."""

import ast
import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from common import Net, assert_same_params, batch, seeded, shard
from simulated_streams import COMPUTE, HOST, Allocation, Simulation, Wait, first_race, replay
from stream_scripts import (
    OPTIONS,
    Recomputed,
    Tapering,
    accumulate,
    backward,
    clip_and_inspect,
    evaluate_and_decay,
    fail,
    fail_in_backward,
    hooked,
    read_a_kept_view,
    recover,
    recover_in_place,
    rest_between_phases,
    sgd,
    skip_blocks,
    train,
    update_in_backward,
)

import fsdp_flat
from fsdp_flat import CPUOffload, ShardingStrategy
from fsdp_flat._comm import CollectiveTransport
from fsdp_flat._comm.control import links
from fsdp_flat._comm.control.messages import Wire
from fsdp_flat._comm.streams import Lane
from fsdp_flat._runtime.passes import Backward
from fsdp_flat.testing import run

HYBRID = (ShardingStrategy.HYBRID_SHARD, ShardingStrategy._HYBRID_SHARD_ZERO2)


@dataclasses.dataclass(frozen=True, eq=False)
class Scenario:
    script: Callable
    strategy: str
    backend: str
    offload: bool
    options: dict = dataclasses.field(default_factory=dict)
    make: Callable = Net

    def __str__(self):
        words = [self.script.__name__, self.make.__name__, self.strategy, self.backend]
        return "-".join(words + ["offload"] * self.offload + list(self.options))


def scenarios():
    strategies, options = [strategy.name for strategy in ShardingStrategy], itertools.cycle(OPTIONS)
    for strategy, offload in itertools.product(strategies, [False, True]):
        for script, backend in (train, "nccl"), (accumulate, "nccl"), (accumulate, "gloo"):
            yield Scenario(script, strategy, backend, offload, next(options))
    for offload, backend in itertools.product([False, True], ["nccl", "gloo"]):
        for script in clip_and_inspect, evaluate_and_decay, recover, hooked:
            yield Scenario(script, "FULL_SHARD", backend, offload, next(options))
        yield Scenario(skip_blocks, "FULL_SHARD", backend, offload, OPTIONS[0], Recomputed)
        yield Scenario(train, "FULL_SHARD", backend, offload, {}, Tapering)
    for offload in False, True:
        for script in clip_and_inspect, recover, hooked:
            yield Scenario(script, "NO_SHARD", "nccl", offload, next(options))
        yield Scenario(read_a_kept_view, "FULL_SHARD", "nccl", offload)
        yield Scenario(rest_between_phases, "FULL_SHARD", "nccl", offload)
        yield Scenario(update_in_backward, "FULL_SHARD", "nccl", offload, OPTIONS[1])
        yield Scenario(update_in_backward, "HYBRID_SHARD", "nccl", offload, OPTIONS[0])
        yield Scenario(recover_in_place, "FULL_SHARD", "nccl", offload)
        yield Scenario(recover, "HYBRID_SHARD", "nccl", offload)
        yield Scenario(accumulate, "ONE_RANK", "nccl", offload, OPTIONS[1])


SCENARIOS = list(scenarios())


def wrap(scenario):
    options = {"cpu_offload": CPUOffload(scenario.offload), **scenario.options}
    if scenario.strategy != "ONE_RANK":
        options["sharding_strategy"] = ShardingStrategy[scenario.strategy]
    # `local` is what an accelerator takes for a group of one.
    transport = "local" if scenario.strategy in ("NO_SHARD", "ONE_RANK") else "collective"
    with mock.patch("fsdp_flat._comm.segments_for", return_value="an accelerator has no shared memory"):
        model = shard(seeded(scenario.make), transport=transport.replace("local", "auto"), **options)
    assert model.transport == transport
    return model


def on_ranks(scenario, body):
    if scenario.strategy == "ONE_RANK":
        return run(body, 1)
    if ShardingStrategy[scenario.strategy] in HYBRID:
        return run(body, 4, env={"LOCAL_WORLD_SIZE": "2"})
    return run(body, 2)


def simulate(scenario):
    """Run the script, compare the result with the plain model's, and return the last rank's trace."""

    def body():
        plain = seeded(scenario.make)
        scenario.script(plain, sgd(plain))
        with Simulation(scenario.backend, scenario.offload).installed() as simulation:
            model = wrap(scenario)
            scenario.script(model, sgd(model))
        trace = list(simulation.trace)
        lowered = "mixed_precision" in scenario.options
        assert_same_params(model, plain, **({"atol": 1e-2, "rtol": 0} if lowered else {}))
        return trace if dist.get_rank() == dist.get_world_size() - 1 else None

    return on_ranks(scenario, body)[-1]


trace_of = functools.cache(simulate)


@pytest.mark.parametrize("scenario", SCENARIOS, ids=str)
def test_no_race(scenario):
    assert first_race(trace_of(scenario)) is None


def waits():
    """Every call of `streams.wait` or `streams.block` in the package, with the lines that it spans."""
    for path in sorted(Path(fsdp_flat.__file__).parent.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(
                ("streams.wait", "streams.block")
            ):
                sites = {(str(path), line) for line in range(node.lineno, node.end_lineno + 1)}
                yield pytest.param(sites, id=f"{path.name}:{node.lineno}")


@pytest.mark.parametrize("sites", list(waits()))
def test_removing_a_wait_causes_a_race(sites):
    # A scenario that races anyway proves nothing.
    traces = map(trace_of, SCENARIOS)
    assert any(first_race(trace, without=sites) and not first_race(trace) for trace in traces)


def test_the_search_for_waits_misses_none_that_ran():
    found = set().union(*(param.values[0] for param in waits()))
    ran = {entry.site for each in SCENARIOS for entry in trace_of(each) if type(entry) is Wait}
    assert ran - {None} <= found


def test_offloading_after_the_reduce_scatter_alone_is_a_race():
    scenario, all_reduce = Scenario(train, "HYBRID_SHARD", "nccl", True), CollectiveTransport.all_reduce

    def with_event_of_reduce_stream(self, *args):
        all_reduce(self, *args)()
        with self.streams.on(Lane.REDUCE):
            event = self.streams.record()
        return lambda: event

    with mock.patch.object(CollectiveTransport, "all_reduce", with_event_of_reduce_stream):
        race = first_race(simulate(scenario))
    assert (
        race
        == "copy_.default (read on download) is not ordered after allreduce_.default (write on replicate)"
    )


def test_leaving_a_prefetch_at_the_end_of_backward_is_a_race():
    scenario = Scenario(skip_blocks, "FULL_SHARD", "nccl", False, OPTIONS[0], Recomputed)
    with mock.patch.object(Backward, "release"):
        race = first_race(simulate(scenario))
    assert race == "mul_.Tensor (write on compute) is not ordered after copy_.default (read on gather)"


@pytest.mark.parametrize("offload", [False, True], ids=["resident", "offload"])
@pytest.mark.parametrize("strategy", ["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD"])
def test_steady_steps(strategy, offload):
    """They allocate no buffer, have one peak, and block the host only for what it shares with the device."""
    scenario = Scenario(train, strategy, "nccl", offload, OPTIONS[3], Tapering)

    def body():
        with Simulation("nccl", offload).installed() as simulation:
            model = wrap(scenario)
            optimizer, marks = sgd(model), []
            for step in range(5):
                backward(model, step)
                optimizer.step()
                optimizer.zero_grad()
                marks.append((len(simulation.trace), simulation.buffers_allocated))
        (ends, allocated), trace = zip(*marks[1:], strict=True), simulation.trace
        assert len(set(allocated)) == 1, allocated
        used = list(itertools.accumulate(e.nbytes if type(e) is Allocation else 0 for e in trace))
        assert len({max(used[start:end]) for start, end in itertools.pairwise(ends)}) == 1
        blocks = [e for e in trace[ends[0] : ends[-1]] if type(e) is Wait and e.timeline == HOST]
        assert bool(blocks) == offload
        assert all(block.site for block in blocks)  # none hides in a copy or an `.item()`

    on_ranks(scenario, body)


@pytest.mark.parametrize("script", [train, accumulate, recover])
@pytest.mark.parametrize("strategy", ["FULL_SHARD", "HYBRID_SHARD"])
def test_large_gradient_shards_are_freed_without_a_race(script, strategy):
    def freed(trace):
        return -sum(entry.nbytes for entry in trace if type(entry) is Allocation and entry.nbytes < 0)

    scenario = Scenario(script, strategy, "nccl", False, OPTIONS[3])
    with mock.patch("fsdp_flat._storage.gradient.RELEASE_BYTES", 0):
        trace = simulate(scenario)
    assert first_race(trace) is None
    assert freed(trace) > freed(simulate(scenario))


@pytest.mark.parametrize("offload", [False, True], ids=["resident", "offload"])
def test_communication_may_overlap_compute(offload):
    """In a steady step, no wait keeps a collective from running beside some matrix product."""
    depth = 6
    scenario = Scenario(train, "HYBRID_SHARD", "nccl", offload, make=lambda: Net(depth))
    accesses = [(access, dict(clock)) for access, clock in replay(simulate(scenario))]
    products = [clock for access, clock in accesses if access.what in ("mm.default", "addmm.default")]

    def overlaps(lane, clock):
        return any(each[COMPUTE] > clock[COMPUTE] and each.get(lane, 0) < clock[lane] for each in products)

    def alone_in_last_step(lane, what):
        clocks = [c for a, c in accesses if (a.timeline, a.what, a.writes) == (lane, f"{what}.default", True)]
        assert len(clocks) >= 3 * (depth + 1)
        return sum(not overlaps(lane, clock) for clock in clocks[-len(clocks) // 3 :])

    # Nothing comes before the root's gather, nor after the root's reduction.
    assert alone_in_last_step("gather", "_allgather_base_") == 1
    assert alone_in_last_step("reduce", "_reduce_scatter_base_") == 1
    assert alone_in_last_step("replicate", "allreduce_") == 1


def test_under_nccl_ranks_are_checked_when_backward_ends():
    def body():
        with Simulation("nccl", False).installed():
            model = shard(seeded(), transport="collective")
            value = model.blocks[dist.get_rank()](batch()).sum()  # the host does not wait here
            with pytest.raises(fsdp_flat.OutOfStepError, match=r"blocks\.0.*blocks\.1"):
                value.backward()
            assert all(param.grad is None for param in model.parameters())

    run(body)


def fail_apart(simulation, model, failure):
    """One step in which this rank raises at `failure`, a hook and a block's number, or not at all."""
    backward(model, 0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(simulation, "runs_ahead", True))
        stack.enter_context(pytest.raises(ArithmeticError if failure else fsdp_flat.OutOfStepError))
        if failure:
            stack.enter_context(model.blocks[failure[1]].up.register_forward_hook(failure[0]))
        backward(model, 1)
    model.zero_grad()


@pytest.mark.parametrize(
    ("strategy", "failures"),
    [
        ("FULL_SHARD", [(fail, 0), (fail, 3), (fail_in_backward, 1)]),
        ("FULL_SHARD", [None, (fail, 1), None]),
        ("NO_SHARD", [(fail_in_backward, 0), (fail_in_backward, 3), (fail_in_backward, 2)]),
    ],
    ids=["all_ranks", "one_rank", "replicas"],
)
def test_under_nccl_ranks_that_fail_in_different_units_train_on(failures, strategy):
    scenario = Scenario(train, strategy, "nccl", False, make=lambda: Net(5))

    def body():
        plain, failure = seeded(scenario.make), failures[dist.get_rank()]
        train(plain, sgd(plain))
        with Simulation("nccl", False).installed() as simulation:
            model = wrap(scenario)
            fail_apart(simulation, model, failure)
            if failure and None in failures:
                with pytest.raises(fsdp_flat.OutOfStepError, match="rank 1 raised an exception"):
                    backward(model, 0)
            train(model, sgd(model))
        assert first_race(list(simulation.trace)) is None
        assert_same_params(model, plain)

    run(body, 3)


def test_under_nccl_a_mesh_whose_ranks_fail_in_different_units_must_restart():
    scenario = Scenario(train, "HYBRID_SHARD", "nccl", False, make=lambda: Net(5))

    def body():
        spare = dist.new_group()
        with Simulation("nccl", False).installed() as simulation:
            model = wrap(scenario)
            fail_apart(simulation, model, (fail, 3 if dist.get_rank() == 1 else 0))
            simulation.runs_ahead = True
            for _ in range(2):
                with pytest.raises(fsdp_flat.RankLostError, match=r"The job must restart: .*rank 1 "):
                    backward(model, 0)
        dist.barrier(spare)
        os._exit(0)  # gloo would wait for the collectives that have no partner

    run(body, 4, env={"LOCAL_WORLD_SIZE": "2"}, dies=range(4))


def test_side_channel_messages_do_not_grow_with_units():
    def messages_in_a_step(depth):
        with Simulation("nccl", False).installed():
            model = shard(Net(depth), transport="collective")
            backward(model, 0)
            with mock.patch.object(Wire, "add", autospec=True, side_effect=Wire.add) as send:
                backward(model, 1)
        return send.call_count

    # One to each peer for the forward, and one for the backward.
    assert run(messages_in_a_step, 3, args=[2]) == run(messages_in_a_step, 3, args=[12]) == [4, 4, 4]


@pytest.mark.parametrize(("size", "peers"), [(2, 1), (16, 15), (17, 16), (512, 31), (4096, 45)])
def test_side_channel_peers_grow_with_the_logarithm_of_ranks(size, peers):
    assert sum(map(len, links.stages(size))) == peers
    heard = {0}
    for stage in links.stages(size):
        heard |= {(rank + distance) % size for rank in heard for distance in stage}
    assert len(heard) == size
