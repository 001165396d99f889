"""Checkpoints at a URL, with the real S3 client and a server on the loopback interface."""

import os
import socket
import subprocess
import sys
import time

import fsspec
import pytest
import s3fs
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checkpointing import assert_resumes, fresh, trained
from common import Net
from safetensors.torch import load_file
from stamps import Stamped, before_each_step, fails

from fsdp_flat import load_checkpoint, save_checkpoint
from fsdp_flat.__main__ import main
from fsdp_flat.testing import run


@pytest.fixture
def s3_env():
    """The variables that point a client at a new server, and at no other address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, env=os.environ | env, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and not accepts(port):
                time.sleep(0.1)
            assert server.poll() is None
            yield env
        finally:
            server.kill()


def accepts(port):
    with socket.socket() as link:
        return link.connect_ex(("127.0.0.1", port)) == 0


def test_a_run_in_a_bucket(s3_env, tmp_path):
    def no_rename(*args, **kwargs):
        raise AssertionError("an object store cannot rename")

    def full(method, name):
        if name.endswith("/1.written"):
            raise OSError("quota exceeded")

    def rank():
        os.chdir(tmp_path)
        s3fs.S3FileSystem.mv = s3fs.S3FileSystem._cp_file = no_rename
        files, model, url = fsspec.filesystem("s3", use_listings_cache=False), Stamped(), "s3://bucket/run"
        if dist.get_rank() == 0:
            files.mkdir("bucket")
        dist.barrier()
        with pytest.raises(FileNotFoundError, match=url):
            model.load(url)
        for number in range(4):
            model.save(url, number, keep=2, wait=number % 2 == 0)
        assert [model.load(url + "/", earlier=earlier) for earlier in (0, 1)] == [3, 2]
        with before_each_step(full), fails("Cannot write s3://bucket/run/.*quota exceeded"):
            model.save(url, 4)
        assert model.load(url) == 3 and len(files.find(url)) == 1 + 2 * 3

        first, second, plain = trained(Net), fresh(Net), Net().state_dict()
        save_checkpoint(url, *first)
        load_checkpoint(url, *second)
        dcp.load({"model": plain}, checkpoint_id=url)
        torch.testing.assert_close(plain, first[0].state_dict(), rtol=0, atol=0)
        assert_resumes(first, second)
        assert not os.listdir()
        dist.barrier()
        if dist.get_rank() == 0:
            main(["inspect", url])
            main(["export", url, "out"])
            torch.testing.assert_close(load_file("out/model.safetensors"), plain, rtol=0, atol=0)
            files.rm(files.glob(f"{url}/*/__1_0.distcp"))
        dist.barrier()
        with fails("the file is missing"):
            load_checkpoint(url, *second)

    run(rank, env=s3_env, timeout=180)
