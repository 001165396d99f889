"""Jobs on two hosts, which are network namespaces joined by a cable."""

import contextlib
import ctypes
import datetime
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch.distributed as dist
from common import assert_same_grads, backward_both, loss, pair, seeded, shard

from fsdp_flat import RankLostError
from fsdp_flat._comm.control.addresses import own_address
from fsdp_flat.testing import run

# Reserved for examples, and there is no route out of the namespaces.
FIRST, SECOND, REPLACEMENT = "192.0.2.1", "192.0.2.2", "192.0.2.3"
INTERFACE = "cable"
LOST = ("Lost rank 2:", "Lost rank 3:", "Lost ranks 2, 3:")
PATIENCE = 150  # seconds, for each stage of the job


class Host:
    """A network namespace with no name, which lasts as long as a process that reads our pipe."""

    def __init__(self, stack):
        self.address = None
        holder = ["unshare", "--net", "sh", "-c", "echo ready; exec cat"]
        self._holder = stack.enter_context(
            subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        )
        if not self._holder.stdout.readline():
            pytest.skip(f"cannot make a network namespace: {self._holder.stderr.read().decode().strip()}")
        self.pid, self._stack = self._holder.pid, stack
        self._enter = ["nsenter", f"--target={self.pid}", "--net"]
        # In a process namespace of their own, torchrun and its ranks all die with the process that we start.
        self._contain = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]

    def set_up(self, command):
        done = subprocess.run([*self._enter, *command.split()], capture_output=True, text=True)
        if done.returncode:
            pytest.skip(f"cannot set up a network namespace: `{command}` said {done.stderr.strip()}")

    def move_here(self):
        """Put the calling process on this host."""
        with Path(f"/proc/{self.pid}/ns/net").open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0

    def plug_in(self, address):
        self.address = address
        self.set_up(f"ip address flush dev {INTERFACE}")
        self.set_up(f"ip address add {self.address}/24 dev {INTERFACE}")
        self.set_up(f"ip link set {INTERFACE} up")
        self.set_up("ip link set lo up")
        self.set_up(" ".join([*self._contain, "true"]))

    def torchrun(self, folder):
        rendezvous = f"is_host={self.address == FIRST},keep_alive_interval=1,keep_alive_max_attempt=8"
        command = [
            *("timeout", "--signal=KILL", str(4 * PATIENCE)),  # in case this process is killed
            *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"),
            *("--max-restarts=1", "--rdzv-backend=c10d", f"--rdzv-endpoint={FIRST}:29400"),
            *(f"--rdzv-conf={rendezvous}", f"--local-addr={self.address}", f"--log-dir={folder / 'runs'}"),
            *(Path(__file__).parents[1] / "support/hosts_job.py", folder),
        ]
        env = {**os.environ, "GLOO_SOCKET_IFNAME": INTERFACE, "OMP_NUM_THREADS": "1"}
        # Or the surviving torchrun never tells a new host where the ranks' store is.
        env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        with (folder / f"{self.address}.log").open("a") as log:
            job = subprocess.Popen([*self._enter, *self._contain, *command], env=env, stdout=log, stderr=log)
        self._stack.enter_context(job)
        self._stack.callback(job.kill)
        return job


@pytest.fixture
def hosts():
    if missing := [tool for tool in ("ip", "unshare", "nsenter") if not shutil.which(tool)]:
        pytest.skip(f"network namespaces need {' and '.join(missing)} (iproute2 and util-linux)")
    with contextlib.ExitStack() as stack:
        first, second = Host(stack), Host(stack)
        first.set_up(f"ip link add {INTERFACE} type veth peer name {INTERFACE} netns {second.pid}")
        first.plug_in(FIRST)
        second.plug_in(SECOND)
        yield first, second


def reports(folder, name, ranks, jobs):
    """What these ranks report under `name`, once all have."""
    paths, deadline = [folder / f"{name}.{rank}" for rank in ranks], time.monotonic() + PATIENCE
    while not all(path.exists() for path in paths):
        if time.monotonic() > deadline or any(job.poll() is not None for job in jobs):
            logs = "\n".join(f"{log.name}:\n{log.read_text()}" for log in sorted(folder.glob("*.log")))
            pytest.fail(f"the job did not report `{name}`\n{logs}", pytrace=False)
        time.sleep(0.1)
    return [json.loads(path.read_text()) for path in paths]


def test_training_survives_the_loss_of_a_host(hosts, tmp_path):
    """It is one story because starting the processes takes most of the time."""
    jobs = [host.torchrun(tmp_path) for host in hosts]
    assert reports(tmp_path, "transports", range(4), jobs) == [
        {"full": ["p2p", [0, 1, 2, 3]], "hybrid": ["shm", neighbours]}
        for neighbours in ([0, 1], [0, 1], [2, 3], [2, 3])
    ]

    reports(tmp_path, "saved", range(4), jobs)
    jobs[1].kill()
    for error in reports(tmp_path, "bereft", range(2), jobs[:1]):
        assert error.startswith(LOST)
    hosts[1].plug_in(REPLACEMENT)  # with the same address and process id, torchrun takes it for the dead one
    jobs[1] = hosts[1].torchrun(tmp_path)
    assert reports(tmp_path, "resumed", range(4), jobs) == [2, 2, 2, 2]


def on_hosts(hosts, folder, body, timeout=60, env=None):
    """Run `body` on a rank on each host, in a gloo group with this timeout."""

    def rank_main():
        rank = int(os.environ["RANK"])
        hosts[rank].move_here()
        os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE
        store = f"file://{folder}/store"
        dist.init_process_group("gloo", store, datetime.timedelta(seconds=timeout), len(hosts), rank)
        return body(rank)

    return run(rank_main, backend=None, env=env)


@pytest.mark.parametrize("transport", ["p2p", "collective"])
def test_training_goes_on_after_a_cable_was_out(hosts, tmp_path, transport):
    def body(rank):
        plain, model = pair(transport=transport)
        backward_both(plain, model)
        dist.barrier()
        if rank == 1:
            hosts[1].set_up(f"ip link set {INTERFACE} down")
            threading.Timer(1.5, hosts[1].set_up, [f"ip link set {INTERFACE} up"]).start()
        backward_both(plain, model, 1)
        assert_same_grads(model, plain)

    on_hosts(hosts, tmp_path, body)


def test_a_silent_host_is_lost_after_the_groups_timeout_and_no_sooner(hosts, tmp_path):
    def body(rank):
        model = shard(seeded())
        loss(model).backward()
        dist.barrier()
        time.sleep(0.2)  # for the barrier's last bytes to arrive
        if rank == 1:
            hosts[1].set_up(f"ip link set {INTERFACE} down")
        time.sleep(0.5)
        began = time.monotonic()
        with pytest.raises(RankLostError, match=f"Timed out: .* for rank {1 - rank}"):
            for _ in range(100):
                loss(model).backward()
        return time.monotonic() - began

    assert min(on_hosts(hosts, tmp_path, body, timeout=11)) > 11


@pytest.mark.parametrize(
    ("pattern", "chosen"),
    [
        ("cab", FIRST),
        ("=cable,eth", FIRST),
        ("^dock,six", FIRST),
        ("^=docker0,cable", "2001:db8::1"),
        ("=cab", None),
    ],
)
def test_the_side_channel_takes_the_interface_that_is_named_for_nccl(hosts, tmp_path, pattern, chosen):
    hosts[0].set_up("ip link add docker0 type veth peer name six0")
    hosts[0].set_up("ip address add 198.51.100.1/24 dev docker0")
    hosts[0].set_up("ip address add 2001:db8::1/64 dev six0 nodad")
    for name in "docker0", "six0":
        hosts[0].set_up(f"ip link set {name} up")

    def body(rank):
        del os.environ["GLOO_SOCKET_IFNAME"]  # as in a job that has only NCCL
        socket.gethostname = lambda: "localhost"
        if chosen is None:
            with pytest.raises((OSError, RankLostError), match=r"Rank 0 .* NCCL_SOCKET_IFNAME"):
                shard(seeded())
        elif chosen == FIRST:
            plain, model = pair()
            backward_both(plain, model)
            assert_same_grads(model, plain)
        return own_address() if chosen and rank == 0 else None

    env = {"NCCL_SOCKET_IFNAME": pattern, "MASTER_ADDR": "127.0.0.1"}
    assert on_hosts(hosts, tmp_path, body, env=env)[0] == chosen
