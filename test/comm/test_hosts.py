"""One job under torchrun, on two hosts of two ranks. The hosts are network namespaces joined by a cable."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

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

    hosts[1].set_up(f"ip link set {INTERFACE} down")
    # The group's timeout is 30 minutes, so this is not that.
    for error in reports(tmp_path, "cut_off", range(2), jobs[:1]):
        assert error.startswith(LOST)
