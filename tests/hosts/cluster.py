"""Several hosts on this machine: network namespaces on a bridge, each with a name and a clock of its own.

All of it lies in namespaces that the calling process makes for itself. So it touches none of the machine's interfaces,
routes or files, and the kernel removes it, with every process in it, however that process ends.
"""

import contextlib
import fcntl
import heapq
import itertools
import os
import select
import socket
import struct
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

SUBNET = "10.213.0"
FOLDER = Path("/run/cluster")
SKIPPED = 77

# Stands in for ssh. Host N's clock is N minutes ahead.
AGENT = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
host=$1
shift
exec ip netns exec "$host" unshare --uts --time --monotonic $((${host#host} * 60)) --fork sh -c "hostname $host; $*"
"""


def run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def isolate() -> None:
    """Runs this script anew inside its own namespaces, unless it is there. Exits with SKIPPED if that is forbidden."""
    network = os.readlink("/proc/self/ns/net")
    if os.environ.get("OUTER_NETWORK", network) == network:
        unshare = ["unshare", "--net", "--mount-proc", "--pid", "--time", "--kill-child"]
        if os.geteuid() != 0:
            unshare.append("--map-root-user")
        if subprocess.run([*unshare, "true"]).returncode != 0:
            sys.exit(SKIPPED)
        variables = os.environ | {"OUTER_NETWORK": network, "PATH": os.environ["PATH"] + ":/usr/sbin"}
        os.execvpe("unshare", [*unshare, sys.executable, "-B", "-u", *sys.argv], variables)
    for command in ("tmpfs tmpfs /run", "tmpfs tmpfs /dev/shm", "sysfs sysfs /sys"):
        run(f"mount --no-mtab -t {command}")
    FOLDER.mkdir()


@dataclass
class Link:
    """What a frame takes from one host to another, and the rate at which each host sends."""

    seconds: float = 0
    bytes_per_second: float = float("inf")


class Relay:
    """Wires that carry Ethernet frames slowly, which not every kernel can do. `link` may change at any time."""

    def __init__(self) -> None:
        self.link = Link()
        self._other_end: dict[int, int] = {}
        self._host_ends: set[int] = set()

    def connect(self, *names: str) -> None:
        """Makes the interfaces at the two ends of a wire: the bridge's, and the host's."""
        set_interface, tap_without_header = 0x400454CA, 0x1002
        one, other = ends = [os.open("/dev/net/tun", os.O_RDWR) for _ in names]
        for end, name in zip(ends, names, strict=True):
            fcntl.ioctl(end, set_interface, struct.pack("16sH22x", name.encode(), tap_without_header))
            run(f"ip link set {name} mtu 65000")  # Few frames, so that this process takes little from the ranks.
        self._other_end |= {one: other, other: one}
        self._host_ends.add(other)

    def carry(self) -> None:
        with contextlib.suppress(PermissionError):  # A wire does not wait for a core.
            os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
        busy_until = dict.fromkeys(self._other_end, 0.0)
        frames: list[tuple[float, int, int, bytes]] = []
        order = itertools.count()
        while True:
            patience = max(frames[0][0] - time.monotonic(), 0) if frames else None
            for end in select.select(self._other_end, [], [], patience)[0]:
                frame = os.read(end, 1 << 16)
                link = self.link if end in self._host_ends else Link()
                busy_until[end] = max(busy_until[end], time.monotonic()) + len(frame) / link.bytes_per_second
                heapq.heappush(frames, (busy_until[end] + link.seconds, next(order), self._other_end[end], frame))
            while frames and frames[0][0] <= time.monotonic():
                _, _, end, frame = heapq.heappop(frames)
                try:
                    os.write(end, frame)
                except OSError:
                    continue  # That end is down.


class Cluster:
    """The hosts host0, host1, and so on. The launcher runs beside them, at the bridge's own address."""

    def __init__(self, size: int, mpirun: str, relay: Relay | None = None) -> None:
        self.mpirun = mpirun
        self.relay = relay
        names = [f"127.0.0.1 localhost\n{SUBNET}.254 {socket.gethostname()}\n"]
        run("ip link set lo up")
        run("ip link add bridge0 address 02:00:00:00:00:fe type bridge")  # Or it takes that of a port, which may go.
        run("ip link add nowhere type bridge")  # It stays down.
        run(f"ip address add {SUBNET}.254/24 dev bridge0")
        run("ip link set bridge0 up")
        self.is_hydra = "HYDRA" in subprocess.check_output([mpirun, "--version"], text=True)
        # As the manual advises. A launcher waits for a lost host until this gives the connection up: here, in 3 s.
        Path("/proc/sys/net/ipv4/tcp_retries2").write_text("3")
        for i in range(size):
            run(f"ip netns add host{i}")
            if relay:
                relay.connect(f"port{i}", "eth0")
            else:
                run(f"ip link add port{i} type veth peer name eth0")
            run(f"ip link set eth0 netns host{i}")
            run(f"ip link set port{i} master bridge0 up")
            run(f"ip -n host{i} address add {SUBNET}.{i + 1}/24 dev eth0")
            run(f"ip -n host{i} link set eth0 up")
            run(f"ip -n host{i} link set lo up")
            names.append(f"{SUBNET}.{i + 1} host{i}\n")
        if relay:
            threading.Thread(target=relay.carry, daemon=True).start()
        (FOLDER / "hosts").write_text("".join(names))
        run(f"mount --no-mtab --bind {FOLDER}/hosts /etc/hosts")
        (FOLDER / "agent").write_text(AGENT)
        (FOLDER / "agent").chmod(0o755)

    def cut(self, host: int) -> None:
        """The host's frames vanish, and nobody is told."""
        run(f"ip link set port{host} master nowhere")

    def mend(self, host: int) -> None:
        run(f"ip link set port{host} master bridge0")

    def start(self, hosts: list[int], command: list[str], output: Path, **settings: str) -> subprocess.Popen[bytes]:
        """One rank on each of the hosts, joined by TCP alone."""
        agent, network = str(FOLDER / "agent"), f"{SUBNET}.0/24"
        names = ",".join(f"host{i}" for i in hosts)
        if self.is_hydra:
            options = ["-launcher", "rsh", "-launcher-exec", agent, "-hosts", names]
            settings |= {"UCX_TLS": "tcp,self", "FI_PROVIDER": "tcp"}
        else:
            options = ["--allow-run-as-root", "--host", names, "--bind-to", "none", "--leave-session-attached"]
            parameters = {"plm_rsh_agent": agent, "plm_rsh_no_tree_spawn": "1", "pml": "ob1", "btl": "self,tcp"}
            parameters |= {"btl_tcp_if_include": network}
            # Ranks that start up must not spin on few cores. But with it, a thread that moves data gives up its turn.
            parameters |= {"mpi_yield_when_idle": "0" if self.relay else "1"}
            options += [word for name, value in parameters.items() for word in ("--mca", name, value)]
        variables = os.environ | {"WARMFUSE_NUM_THREADS": "1", "TMPDIR": str(FOLDER)} | settings
        with output.open("w") as file:
            line = [self.mpirun, *options, "-n", str(len(hosts)), *command]
            return subprocess.Popen(line, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=variables, cwd=FOLDER)

    def processes(self, host: int) -> dict[int, str]:
        """Their programs' names, by id."""
        found = {}
        for process in subprocess.check_output(["ip", "netns", "pids", f"host{host}"], text=True).split():
            try:
                found[int(process)] = Path(f"/proc/{process}/exe").readlink().name
            except OSError:
                continue  # It has just ended.
        return found
