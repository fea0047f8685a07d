"""Checks `consort train` over MPI ranks that reach each other only by TCP, each in a network namespace of its own.

    python3 scripts/check_namespaces.py BINARY [PARTITION...]

With each `--partition`, three ranks must follow one device, end when a rank is killed, resume as two, and end when a
rank stalls. Needs root, iproute2, Open MPI 4.1, and a binary with the cargo feature `mpi`.

A fourth namespace holds the bridge and `mpirun`, so the machine's own network is neither changed nor reachable.
"""

import argparse
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

RANKS, STEPS, CHECKPOINT_EVERY, RESUMED_STEPS, MANY_STEPS = 3, 12, 5, 4, 100_000
TOLERANCE = 1e-4
# In seconds: `--stall-limit`, the time that ranks have to end once a failure is known, and the limit on any run.
STALL_LIMIT, GRACE, TIMEOUT = 3, 5, 120
# The rank that is killed, and later stopped, with each partition. Rank 0 is the one that prints and saves.
VICTIMS = {"none": 0, "state": 1, "all": 2}
SUBNET = "10.77.0"
MPIRUN = [
    *["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--timeout", str(TIMEOUT)],
    *["--mca", "pml", "ob1", "--mca", "btl", "tcp,self", "--mca", "btl_tcp_if_include", f"{SUBNET}.0/24"],
]
# By default `mpirun`'s PMIx server listens on its own loopback, which the ranks' namespaces cannot reach.
PMIX = {"PMIX_MCA_ptl_base_remote_connections": "1", "PMIX_MCA_ptl_base_if_include": "bridge0"}
# `mpirun` reports only the first status and mixes all the messages, so this shell keeps a rank's own in $0.*.
RECORDER = 'trap : TERM; "$@" 2>"$0.stderr"; status=$?; echo $status >"$0.status"; exit $status'

Line = dict[str, Any]


def ip(arguments: str) -> str:
    done = subprocess.run(["ip", *arguments.split()], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"cannot use network namespaces: `ip {arguments}` failed: {done.stderr.strip()}")
    return done.stdout


def processes_in(namespace: str) -> list[int]:
    return [int(pid) for pid in ip(f"netns pids {namespace}").split()]


def kill_processes_in(namespace: str) -> None:
    for pid in processes_in(namespace):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


class Network:
    """A namespace for each rank, joined by a veth pair to the bridge in the hub's. `cleanup` removes them all."""

    def __init__(self, cleanup: ExitStack) -> None:
        prefix = f"consort-{os.getpid()}-{secrets.token_hex(4)}"
        self.hub = f"{prefix}-hub"
        self.hosts = [f"{prefix}-{rank}" for rank in range(RANKS)]
        for namespace in [self.hub, *self.hosts]:
            ip(f"netns add {namespace}")
            cleanup.callback(ip, f"netns delete {namespace}")
            cleanup.callback(kill_processes_in, namespace)
            ip(f"-n {namespace} link set dev lo up")
        ip(f"-n {self.hub} link add name bridge0 up type bridge")
        ip(f"-n {self.hub} address add {SUBNET}.254/24 dev bridge0")
        for rank, host in enumerate(self.hosts):
            ip(f"-n {self.hub} link add name port{rank} type veth peer name veth0 netns {host}")
            ip(f"-n {self.hub} link set dev port{rank} master bridge0 up")
            ip(f"-n {host} address add {SUBNET}.{rank + 1}/24 dev veth0")
            ip(f"-n {host} link set dev veth0 up")

    def traffic(self) -> list[int]:
        """The bytes that each rank's veth has sent, and those that it has received."""
        links = [json.loads(ip(f"-n {host} -json -statistics link show dev veth0"))[0] for host in self.hosts]
        return [link["stats64"][direction]["bytes"] for link in links for direction in ("tx", "rx")]


class Job:
    """A running `mpirun`, with a rank in each of the first `ranks` namespaces and its output in `folder`."""

    def __init__(self, network: Network, folder: Path, command: list[str], ranks: int, victim: int | None) -> None:
        self.folder = folder
        self.hosts = network.hosts[:ranks]
        launch = ["ip", "netns", "exec", network.hub, *MPIRUN]
        for rank, host in enumerate(self.hosts):
            # The victim has no shell around it, so that `mpirun` sees the signal that kills it.
            recorder = [] if rank == victim else ["sh", "-c", RECORDER, str(folder / f"rank{rank}")]
            launch += [":"] * (rank > 0) + ["-n", "1", "ip", "netns", "exec", host, *recorder, *command]
        variables = os.environ | PMIX | {"TMPDIR": str(folder), "CONSORT_THREADS": "1"}
        with (folder / "stdout").open("w") as out, (folder / "mpirun.stderr").open("w") as errors:
            self.process = subprocess.Popen(launch, stdin=subprocess.DEVNULL, stdout=out, stderr=errors, env=variables)

    def lines(self) -> list[Line]:
        """The whole lines of JSON so far. Open MPI writes some of its reports to stdout."""
        whole = (self.folder / "stdout").read_text().split("\n")[:-1]
        return [json.loads(line) for line in whole if line.startswith("{") and line.endswith("}")]

    def messages(self, writers: str = "*") -> str:
        paths = sorted(self.folder.glob(f"{writers}.stderr"))
        return "\n".join(path.read_text(errors="replace") for path in paths)

    def fail(self, problem: str) -> NoReturn:
        sys.exit(f"{problem}\n{self.messages()}")

    def wait_until(self, what: str, condition: Callable[[], bool], seconds: float = TIMEOUT) -> None:
        deadline = time.monotonic() + seconds
        while True:
            status = self.process.poll()
            if condition():
                return
            if status is not None:
                self.fail(f"mpirun ended with status {status} before {what}")
            if time.monotonic() > deadline:
                self.fail(f"waited {seconds} s for {what}")
            time.sleep(0.05)

    def finish(self) -> list[Line]:
        """The steps of a run that must succeed."""
        self.wait_until("the end of the run", lambda: self.process.poll() is not None)
        if self.process.returncode:
            self.fail(f"mpirun ended with status {self.process.returncode}")
        lines = self.lines()
        if not lines or lines[-1].get("ranks") != len(self.hosts):
            self.fail(f"the run did not end with a result of {len(self.hosts)} ranks: {lines[-1:]}")
        return lines[:-1]

    def require_failure(self, victim: int, sent: signal.Signals, seconds: float, writers: str) -> None:
        """Signals a rank. The job must fail within `seconds`, and one of the `writers` must name that rank."""
        pids = processes_in(self.hosts[victim])
        if len(pids) != 1:
            self.fail(f"rank {victim} should be one process, and its namespace has {pids}")
        os.kill(pids[0], sent)
        start = time.monotonic()
        event = f"{sent.name} to rank {victim}"
        others = [host for rank, host in enumerate(self.hosts) if rank != victim]
        self.wait_until(f"the others to end after {event}", lambda: not any(map(processes_in, others)), seconds)
        elapsed = time.monotonic() - start
        self.wait_until(f"mpirun to end after {event}", lambda: self.process.poll() is not None, GRACE)

        # A rank that `mpirun` had to kill leaves no status, since its shell was killed too.
        statuses = {path.stem: path.read_text().strip() for path in sorted(self.folder.glob("*.status"))}
        statuses["mpirun"] = str(self.process.returncode)
        if "0" in statuses.values():
            self.fail(f"a process reported success after {event}: {statuses}")
        naming = re.search(rf"^.*\brank {victim}\b.*$", self.messages(writers), re.MULTILINE)
        if not naming:
            self.fail(f"no message names the rank after {event}")
        print(f"  {event} ended the others in {elapsed:.1f} s: {naming[0]}", flush=True)


class Checks:
    """The checks of one partition."""

    def __init__(self, binary: str, network: Network, folder: Path, partition: str) -> None:
        self.train = [binary, "train", "--json", "--devices", "cpu:0"]
        self.network = network
        self.folder = folder
        self.partition = partition

    def on_one_device(self, *flags: Any) -> list[Line]:
        command = [*self.train, *map(str, flags)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, check=False)
        if done.returncode:
            sys.exit(f"{command} failed:\n{done.stderr}")
        return [json.loads(line) for line in done.stdout.splitlines()]

    @contextmanager
    def on_ranks(self, ranks: int, *flags: Any, victim: int | None = None) -> Iterator[Job]:
        command = [*self.train, "--partition", self.partition, *map(str, flags)]
        job = Job(self.network, Path(tempfile.mkdtemp(dir=self.folder)), command, ranks, victim)
        try:
            yield job
        finally:
            for namespace in [self.network.hub, *job.hosts]:
                kill_processes_in(namespace)
            job.process.kill()
            job.process.wait()

    def follows_one_device(self) -> None:
        weights = self.folder / "weights.safetensors"
        expected = self.on_one_device("--steps", STEPS, "--save", weights)[:-1]
        before = self.network.traffic()
        with self.on_ranks(RANKS, "--steps", STEPS) as job:
            require_close(f"{RANKS} ranks", job.finish(), expected, range(1, STEPS + 1))
        crossed = [after - start for start, after in zip(before, self.network.traffic(), strict=True)]
        # To sum the gradients, a rank sends and receives at least those that the other ranks hold.
        least = STEPS * weights.stat().st_size * (RANKS - 1) // RANKS
        if min(crossed) < least:
            sys.exit(f"the gradients need {least} bytes each way on each veth, and the counters rose by {crossed}")
        print(f"  each veth carried at least {min(crossed)} bytes each way; the gradients need {least}", flush=True)

    def resumes_after_a_kill(self) -> None:
        victim = VICTIMS[self.partition]
        run, copy = self.folder / "run", self.folder / "copy"
        saving = ["--checkpoint", run, "--checkpoint-every", CHECKPOINT_EVERY]
        with self.on_ranks(RANKS, *saving, "--steps", MANY_STEPS, victim=victim) as job:
            job.wait_until("a checkpoint", (run / "checkpoint.safetensors").exists)
            job.require_failure(victim, signal.SIGKILL, GRACE, writers="*")
        shutil.copytree(run, copy)
        # A run that is already past `--steps` takes none, and reports the checkpoint's step.
        saved = self.on_one_device("--checkpoint", copy, "--steps", 1)[-1]["steps"]
        if saved < CHECKPOINT_EVERY:
            sys.exit(f"one device did not resume from the ranks' checkpoint: it is at step {saved}")
        last = saved + RESUMED_STEPS
        expected = self.on_one_device("--checkpoint", copy, "--steps", last)[:-1]
        with self.on_ranks(RANKS - 1, *saving, "--steps", last) as job:
            require_close(f"{RANKS - 1} resumed ranks", job.finish(), expected, range(saved + 1, last + 1))

    def ends_after_a_stall(self) -> None:
        victim = VICTIMS[self.partition]
        with self.on_ranks(RANKS, "--stall-limit", STALL_LIMIT, "--steps", MANY_STEPS, victim=victim) as job:
            job.wait_until("the first steps", lambda: len(job.lines()) >= 3)
            # Only the other ranks' messages count: `mpirun` wakes the stopped rank to end it, and may then name it.
            job.require_failure(victim, signal.SIGSTOP, STALL_LIMIT + GRACE, writers="rank*")


def require_close(what: str, lines: list[Line], expected: list[Line], steps: range) -> None:
    for who, run in [(what, lines), ("one device", expected)]:
        if (taken := [line["step"] for line in run]) != list(steps):
            sys.exit(f"{who} took the steps {taken}, not {list(steps)}")
    ours, theirs = ([line["loss"] for line in run] for run in (lines, expected))
    if None in ours or not (gap := max(abs(a - b) for a, b in zip(ours, theirs, strict=True))) < TOLERANCE:
        sys.exit(f"the losses differ:\n{what}: {ours}\none device: {theirs}")
    print(f"  {what} follow one device within {gap:.1e}, in steps {steps[0]} to {steps[-1]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("partitions", nargs="*", help=f"any of {', '.join(VICTIMS)}; by default each")
    options = parser.parse_args()
    if not set(options.partitions) <= set(VICTIMS):
        parser.error(f"the partitions are {', '.join(VICTIMS)}")
    if os.geteuid():
        sys.exit("cannot make network namespaces: run this as root")
    for program, remedy in [("ip", "install iproute2"), ("mpirun", "install Open MPI"), (options.binary, "build it")]:
        if not shutil.which(program):
            sys.exit(f"cannot run `{program}`: {remedy}")
    # By default these signals end Python without its cleanup.
    for fatal in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(fatal, lambda number, _: sys.exit(128 + number))

    with tempfile.TemporaryDirectory() as work, ExitStack() as cleanup:
        network = Network(cleanup)
        for partition in options.partitions or VICTIMS:
            print(f"--partition {partition}", flush=True)
            checks = Checks(options.binary, network, Path(tempfile.mkdtemp(dir=work)), partition)
            checks.follows_one_device()
            checks.resumes_after_a_kill()
            checks.ends_after_a_stall()


if __name__ == "__main__":
    main()
