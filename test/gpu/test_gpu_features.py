"""What lies around a training step, on two or four NCCL ranks."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from cards import needs_gpu, on_gpu_and_cpu, on_ranks
from common import Net, assert_same_params, batch, seeded, shard, whole_params
from replica import average, named, sgd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fsdp_flat
from fsdp_flat import CPUOffload, MixedPrecision, StateDictType
from fsdp_flat import FullyShardedDataParallel as FSDP
from fsdp_flat.optim import step_in_backward
from fsdp_flat.sharded_grad_scaler import ShardedGradScaler


def train(model, optimizer, device, rank=None):
    for step in range(3):
        model(batch(rank, step).to(device)).float().square().mean().backward()
        average(model)
        optimizer.step()
        optimizer.zero_grad()


def settings(device):
    for offload, orig in itertools.product([False, True], repeat=2):
        yield {"device_id": device, "cpu_offload": CPUOffload(offload), "use_orig_params": orig}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


@on_gpu_and_cpu
def test_state_dicts_of_every_form_and_dcp_round_trip(kind, tmp_path):
    def body(device):
        for number, options in enumerate(settings(device)):
            with named(**options):
                round_trips(device, options, tmp_path / str(number))

    def round_trips(device, options, folder):
        model = shard(seeded(), **options)
        optimizer = torch.optim.AdamW(model.parameters())
        train(model, optimizer, device)
        for form in StateDictType:
            other = shard(Net(), **options)
            with FSDP.state_dict_type(model, form), FSDP.state_dict_type(other, form):
                other.load_state_dict(model.state_dict())
            assert_equal(whole_params(other), whole_params(model))

        whole = FSDP.full_optim_state_dict(model, optimizer)
        scattered = FSDP.scatter_full_optim_state_dict(whole or None, model, optim=optimizer)
        fresh = torch.optim.AdamW(model.parameters())
        fresh.load_state_dict(scattered)
        assert_equal(list(fresh.state.values()), list(optimizer.state.values()))

        other = shard(Net(), **options | {"use_orig_params": not options["use_orig_params"]})
        resumed = torch.optim.AdamW(other.parameters())
        dcp.save(
            dict(zip("mo", fsdp_flat.get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder
        )
        weights, state = fsdp_flat.get_state_dict(other, resumed)
        dcp.load({"m": weights, "o": state}, checkpoint_id=folder)
        fsdp_flat.set_state_dict(other, resumed, model_state_dict=weights, optim_state_dict=state)
        train(model, optimizer, device)
        train(other, resumed, device)
        assert_same_params(other, model)

    on_ranks(body, kind, "nccl", 2)


@on_gpu_and_cpu
def test_ranks_that_start_apart_or_on_the_meta_device_get_one_model(kind):
    def build(seed, where):
        torch.manual_seed(seed)
        with torch.device(where):
            return Net()

    def body(device):
        for options, where in itertools.product(settings(device), ["cpu", device, "meta"]):
            # Units get their values in another order than a plain model's modules, so from other draws.
            first = shard(build(0, where), **options) if where == "meta" else build(0, where)
            model = shard(build(dist.get_rank(), where), **options)
            with named(where=where, **options):
                assert_equal(whole_params(model), whole_params(first))

    on_ranks(body, kind, "nccl", 2)


@on_gpu_and_cpu
def test_an_fp16_overflow_on_one_rank_skips_the_step_on_all(kind):
    def body(device):
        for options in settings(device):
            model = shard(seeded(), mixed_precision=MixedPrecision(torch.float16), **options)
            optimizer, scaler = sgd(model), ShardedGradScaler(device.type, init_scale=64.0)
            for step in 0, 1, 2:
                factor = torch.inf if step == 1 and dist.get_rank() else 1.0
                scaler.scale(factor * model(batch(step=step)).float().square().mean()).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            plain = seeded().to(device)
            for step in 0, 2:
                plain(batch(step=step).to(device)).square().mean().backward()
                average(plain)
                sgd(plain).step()
                plain.zero_grad()
            with named(**options):
                assert scaler.get_scale() == 32
                assert_same_params(model, plain, rtol=0, atol=1e-3, check_device=False)

    on_ranks(body, kind, "nccl", 2)


@on_gpu_and_cpu
def test_a_step_in_backward_and_rests_between_phases(kind):
    def body(device):
        for options in settings(device):
            plain, model = seeded().to(device), shard(seeded(), **options)
            reference, optimizer = (torch.optim.AdamW(each.parameters(), eps=1e-3) for each in (plain, model))
            step_in_backward(model, optimizer)
            for rest in functools.partial(model.offload, optimizer), model.unshard:
                train(plain, reference, device)
                train(model, optimizer, device)
                rest()
                with named(**options), torch.no_grad():
                    torch.testing.assert_close(model(batch()), plain(batch().to(device)))
                model.reload(optimizer)

    on_ranks(body, kind, "nccl", 2)


@on_gpu_and_cpu
def test_tensor_parallel_blocks(kind):
    def body(device):
        mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))
        plain, module = seeded().to(device), seeded().to(device)
        for block in module.blocks:
            styles = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
            parallelize_module(block, mesh["tp"], styles)
        model = shard(module, device_mesh=mesh["dp"], device_id=device)
        for each in plain, model:
            train(each, sgd(each), device, mesh["dp"].get_local_rank())
        torch.testing.assert_close(dict(model.state_dict()), dict(plain.state_dict()))

    on_ranks(body, kind, "nccl", 4)


@needs_gpu
@pytest.mark.parametrize("orig", [False, True])
def test_blocks_compiled_with_inductor(orig):
    def body(device):
        plain, module = seeded().to(device), seeded()
        for block in module.blocks:
            block.compile(fullgraph=True)
        model = shard(module, device_id=device, use_orig_params=orig)
        for each in plain, model:
            train(each, sgd(each), device)
        assert_same_params(model, plain)

    on_ranks(body, "cuda", "nccl", 2, TORCHINDUCTOR_COMPILE_THREADS="1")
