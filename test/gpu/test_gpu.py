"""A training step with real streams, NCCL and the caching allocator.

Starting CUDA takes seconds, so each test goes through many cases on one set of ranks.
"""

import contextlib
import itertools

import pytest
import stream_scripts as scripts
import torch
import torch.distributed as dist
from cards import needs_gpu, on_gpu_and_cpu, on_ranks
from common import Net, assert_same_params, batch, loss, seeded, shard
from hypothesis import HealthCheck, Phase, given, settings
from random_programs import assert_case_matches_plain, cases
from replica import named

from fsdp_flat import CPUOffload, FullOptimStateDictConfig, OutOfStepError, ShardingStrategy, StateDictType
from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat._comm import streams
from fsdp_flat._comm.streams import Lane
from fsdp_flat.checkpoint import load_checkpoint, save_checkpoint
from fsdp_flat.optim import Adafactor

DELAY_CYCLES = 10_000_000  # about 5 ms, far longer than the host needs for a unit


def assert_script_matches_plain(script, device, make=Net, **options):
    """The plain model stays on the CPU."""
    plain, model = seeded(make), shard(seeded(make), device_id=device, **options)
    for each in plain, model:
        script(each, scripts.sgd(each))
    tolerance = 1e-2 if "mixed_precision" in options else 1e-5
    case = f"{script.__name__} with {options}"
    assert_same_params(model, plain, atol=tolerance, rtol=0, check_device=False, msg=lambda m: f"{case}: {m}")


@on_gpu_and_cpu
@pytest.mark.parametrize(
    ("backend", "world_size", "transport"),
    [("nccl", 1, "auto"), ("nccl", 1, "collective"), ("gloo", 2, "collective"), ("nccl", 2, "collective")],
)
def test_training_matches_plain(kind, backend, world_size, transport):
    def body(device):
        options = itertools.cycle(scripts.OPTIONS)
        for offload in CPUOffload(False), CPUOffload(True):
            fixed = {"cpu_offload": offload, "transport": transport}
            for strategy in ShardingStrategy.SHARD_GRAD_OP, ShardingStrategy.NO_SHARD:
                assert_script_matches_plain(
                    scripts.accumulate, device, sharding_strategy=strategy, **fixed, **next(options)
                )
            for script in scripts.clip_and_inspect, scripts.recover, scripts.hooked:
                assert_script_matches_plain(script, device, **fixed, **next(options))

    on_ranks(body, kind, backend, world_size)


@on_gpu_and_cpu
@pytest.mark.parametrize(("backend", "world_size"), [("nccl", 1), ("nccl", 2), ("nccl", 4), ("gloo", 2)])
def test_random_programs_match_plain(kind, backend, world_size):
    drawn = []
    draws = settings(
        max_examples=30 if kind == "cuda" else 2,
        derandomize=True,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    draws(given(cases)(lambda case: drawn.append(case)))()

    def body(device):
        for case in drawn:
            with named(**case):
                assert_case_matches_plain(device, **case)

    on_ranks(body, kind, backend, world_size)


class SlowStreams(streams.Streams):
    """The device's streams, of which one idles before each piece of work. None is the compute stream."""

    def __init__(self, device):
        self.slow, self.delays = None, 0
        self._real, self._lane = streams.streams_for(device), None
        self._idle = torch.cuda._sleep if device.type == "cuda" else lambda cycles: None
        self.caches_memory = self._real.caches_memory
        self.record, self.block = self._real.record, self._real.block

    @contextlib.contextmanager
    def on(self, lane):
        before, self._lane = self._lane, lane or self._lane
        try:
            with self._real.on(lane):
                self._delay()
                yield
        finally:
            self._lane = before

    def wait(self, event, lane=None):
        self._real.wait(event, lane)
        with self.on(lane):
            pass  # entering is what delays

    def _delay(self):
        if self._lane is self.slow:
            self.delays += 1
            self._idle(DELAY_CYCLES)


def expose_races(device):
    """For the rest of this rank's life, use `SlowStreams`."""
    slowed = streams.BY_DEVICE[device] = SlowStreams(device)
    return slowed


@on_gpu_and_cpu
@pytest.mark.parametrize(
    ("backend", "world_size", "strategy"),
    [("nccl", 1, "FULL_SHARD"), ("nccl", 4, "HYBRID_SHARD"), ("gloo", 4, "HYBRID_SHARD")],
)
def test_a_slow_stream_changes_no_result(kind, backend, world_size, strategy):
    if (kind, backend, world_size) == ("cpu", "nccl", 4):
        pytest.skip("its rehearsal is the one with gloo")

    def body(device):
        slowed = expose_races(device)
        options = {"sharding_strategy": ShardingStrategy[strategy], "transport": "collective"}
        for lane in None, *Lane:
            if lane is Lane.REPLICATE and world_size == 1:
                continue
            slowed.slow, slowed.delays = lane, 0
            # Only offloading uses the streams to and from the host. A rehearsal takes the short way.
            both = kind == "cuda" and lane not in (Lane.UPLOAD, Lane.DOWNLOAD)
            for offload in (False, True) if both else (True,):
                options["cpu_offload"] = CPUOffload(offload)
                assert_script_matches_plain(scripts.accumulate, device, **options)
                if kind == "cuda":
                    assert_script_matches_plain(
                        scripts.skip_blocks, device, scripts.Recomputed, use_orig_params=True, **options
                    )
            assert slowed.delays, lane

    on_ranks(body, kind, backend, world_size)


@needs_gpu
def test_the_delays_are_long_enough_to_show_a_race():
    def body(device):
        slowed = expose_races(device)
        slowed.slow, slowed.wait = Lane.GATHER, lambda *_: None
        with pytest.raises(AssertionError, match="not close"):
            assert_script_matches_plain(scripts.train, device, transport="collective")

    on_ranks(body, "cuda", "nccl", 1)


@needs_gpu
def test_steady_steps_neither_reserve_memory_nor_synchronize():
    def body(device):
        model = shard(Net(6), device_id=device, transport="collective", **scripts.OPTIONS[3])
        optimizer, inputs, figures = scripts.sgd(model), batch().to(device), []
        for step in range(8):
            torch.cuda.reset_peak_memory_stats()
            torch.cuda.set_sync_debug_mode("error" if step >= 3 else "default")
            model(inputs).float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            figures.append((torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()))
        torch.cuda.set_sync_debug_mode("default")
        assert len(set(figures[3:])) == 1, figures

    on_ranks(body, "cuda", "nccl", 1)


@needs_gpu
def test_a_forward_has_the_memory_of_gradients_that_were_set_to_none():
    def body(device):
        model = FSDP(torch.nn.Linear(1024, 1024), device_id=device, transport="collective")
        inputs, held = torch.ones(1024, device=device), []
        model.module.register_forward_pre_hook(lambda *_: held.append(torch.cuda.memory_allocated()))
        for set_to_none in False, False, False, True, True:  # accumulating adds a buffer to the pool
            model.zero_grad(set_to_none)
            model(inputs).sum().backward()
        assert held[2] - held[3] >= 4 * 1024 * 1024
        assert held[3] == held[4]

    on_ranks(body, "cuda", "nccl", 1)


@needs_gpu
def test_ranks_out_of_step_under_nccl_get_an_error_before_any_gradient():
    def body(device):
        model = shard(seeded(), device_id=device)
        with pytest.raises(OutOfStepError, match=r"blocks\.0.*blocks\.1"):
            model.blocks[dist.get_rank()](batch()).sum().backward()
        assert all(param.grad is None for param in model.parameters())

    on_ranks(body, "cuda", "nccl", 2)


@needs_gpu
def test_lanes_nest_and_restore_the_current_stream():
    def body(device):
        lanes, compute = streams.streams_for(device), torch.cuda.current_stream()
        with lanes.on(Lane.GATHER):
            gather = torch.cuda.current_stream()
            with lanes.on(Lane.REDUCE), lanes.on(Lane.GATHER):
                assert torch.cuda.current_stream() == gather != compute
            assert torch.cuda.current_stream() == gather
        assert torch.cuda.current_stream() == compute

    on_ranks(body, "cuda", "nccl", 1)


@on_gpu_and_cpu
def test_offloaded_shards_and_gradients_are_pinned(kind):
    def body(device):
        model = shard(Net(), device_id=device, cpu_offload=CPUOffload(True))
        value = loss(model)
        value.backward()
        assert value.device == device
        for tensor in (each for param in model.parameters() for each in (param, param.grad)):
            assert tensor.device.type == "cpu"
            assert tensor.is_pinned() == (kind == "cuda")

    on_ranks(body, kind, "nccl", 1)


@on_gpu_and_cpu
@pytest.mark.parametrize(("backend", "world_size"), [("nccl", 1), ("nccl", 2), ("gloo", 2)])
def test_devices_of_gathered_optimizer_state(kind, backend, world_size):
    def body(device):
        for to_cpu, offload, orig in itertools.product([False, True], repeat=3):
            model = shard(seeded(), device_id=device, cpu_offload=CPUOffload(offload), use_orig_params=orig)
            optimizer = torch.optim.Adam(model.parameters())
            scripts.train(model, optimizer)
            config = FullOptimStateDictConfig(offload_to_cpu=to_cpu)
            FSDP.set_state_dict_type(model, StateDictType.FULL_STATE_DICT, optim_state_dict_config=config)
            gathered = FSDP.optim_state_dict(model, optimizer)
            found = {state["exp_avg"].device for state in gathered["state"].values()}
            assert found == {torch.device("cpu") if to_cpu else device}

            resumed = torch.optim.Adam(model.parameters())
            resumed.load_state_dict(FSDP.optim_state_dict_to_load(model, resumed, gathered))
            for param in model.parameters():
                torch.testing.assert_close(resumed.state[param], optimizer.state[param], atol=0, rtol=0)

    on_ranks(body, kind, backend, world_size)


@on_gpu_and_cpu
@pytest.mark.parametrize(("backend", "world_size"), [("nccl", 2), ("gloo", 2)])
def test_whole_tensor_optimizer_resumes_from_a_folder_and_from_the_host(kind, backend, world_size, tmp_path):
    def body(device):
        plain = seeded()
        reference = torch.optim.Adafactor(plain.parameters())
        for run_number in range(2):
            model = shard(seeded(), device_id=device, use_orig_params=True)
            optimizer = Adafactor(model.parameters())
            if run_number:
                load_checkpoint(tmp_path, model, optimizer)
                model.offload(optimizer)
            scripts.train(plain, reference)
            scripts.train(model, optimizer)
            save_checkpoint(tmp_path, model, optimizer)
        assert_same_params(model, plain, atol=1e-4, rtol=0, check_device=False)

    on_ranks(body, kind, backend, world_size)
