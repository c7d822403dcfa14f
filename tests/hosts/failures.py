"""Kills a rank, cuts its link or has it exit with an error, in a step or in a save, and then resumes on fewer hosts.

Each job must end within its time limit, name the rank and leave no process behind. The next must start from the last
whole checkpoint, and go on to the losses of one process that nothing has disturbed.
"""

import argparse
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from cluster import FOLDER, Cluster, isolate

STEPS = 6
# The trainer saves after every second step. Here it is in the fourth, or in the save after that.
FAULTY_STEP, LAST_SAVED = 4, 2
# For the launcher, which pauses between the signals by which it ends the ranks, and waits for TCP to give a host up.
GRACE_SECONDS = 15
OUTPUT = FOLDER / "output"
FAULTS = ["kill-step", "kill-save", "cut-step", "cut-save", "fail-step"]


def require(holds: object, fault: str) -> None:
    if not holds:
        raise SystemExit(f"{fault}. The job printed:\n{OUTPUT.read_text()}")


def comes_true(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def losses_in(output: str) -> dict[int, float]:
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+) loss (\S+)", output)}


def disturb(cluster: Cluster, hosts: list[int], victim: int, fault: str, train: list[str], timeout: int) -> str:
    action, place = fault.split("-")
    paused = FOLDER / "paused"
    pause = [place, str(FAULTY_STEP), str(victim), str(paused)]
    job = cluster.start(hosts, train + pause, OUTPUT, WARMFUSE_TIMEOUT_S=str(timeout))
    comes_true(lambda: paused.exists() or job.poll() is not None, 120)
    require(paused.exists(), f"rank {victim} never got to the {place}")

    began = time.monotonic()
    if action == "kill":
        (rank,) = (pid for pid, name in cluster.processes(victim).items() if name == Path(train[0]).name)
        os.kill(rank, signal.SIGKILL)
    elif action == "cut":
        cluster.cut(victim)
        paused.unlink()
    else:
        paused.write_text("fail")
    limit = GRACE_SECONDS + (timeout if action == "cut" else 0)
    require(comes_true(lambda: job.poll() is not None, limit), f"the launcher still runs after {limit} s")
    took = time.monotonic() - began
    require(job.returncode != 0, "the launcher reports success")
    words = {
        # Each launcher has its own. Some give only the host, which here has one rank.
        "kill": rf"(on node|RUNNING AT|Peer host:) +host{victim}\b",
        "cut": f"There is no answer from rank {victim} on host{victim}: it is",
        "fail": f"rank {victim} ends the job: it exits with status 1",
    }[action]
    named = re.search(f"^.*({words}).*$", OUTPUT.read_text(), re.MULTILINE)
    require(named, f"nothing names rank {victim}")

    def ranks_left() -> list[int]:
        return [host for host in hosts if Path(train[0]).name in cluster.processes(host).values()]

    require(comes_true(lambda: not ranks_left(), GRACE_SECONDS), f"ranks still run on hosts {ranks_left()}")
    cluster.mend(victim)
    paused.unlink(missing_ok=True)
    return f"ended after {took:.1f} s: {named[0].strip() if named else ''}"


def resume(cluster: Cluster, hosts: list[int], train: list[str], saved: int, expected: dict[int, float]) -> str:
    require(cluster.start(hosts, train, OUTPUT).wait(120) == 0, "the restart failed")
    losses = losses_in(OUTPUT.read_text())
    require(list(losses) == list(range(saved + 1, STEPS + 1)), f"the restart does not follow step {saved}")
    error = max(abs(loss - expected[step]) for step, loss in losses.items())
    require(error < 1e-5, f"one process has the losses {expected}")
    return f"resumed on {len(hosts)} hosts after step {saved}; the losses are one process's to {error:.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", type=Path, help="the program hosts_trainer")
    parser.add_argument("--mpirun", default="mpirun")
    parser.add_argument("--hosts", type=int, choices=(4, 8), default=4)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS)
    parser.add_argument("--victim", type=int, default=2, help="the rank that goes wrong")
    parser.add_argument("--timeout", type=int, default=10, help="WARMFUSE_TIMEOUT_S")
    options = parser.parse_args()
    isolate()

    def train(name: str) -> list[str]:
        return [str(options.trainer.resolve()), "train", f"{FOLDER / name}/", str(STEPS)]

    expected = losses_in(subprocess.check_output(train("alone"), text=True))
    cluster = Cluster(options.hosts, options.mpirun)
    hosts = list(range(options.hosts))
    others = [host for host in hosts if host != options.victim][: options.hosts * 3 // 4]
    for fault in options.faults:
        print(f"{fault}:", disturb(cluster, hosts, options.victim, fault, train(fault), options.timeout))
        # Rank 0 has heard from all others by the time of its fsync. With only its link cut, it completes the save.
        saved = FAULTY_STEP if (fault, options.victim) == ("cut-save", 0) else LAST_SAVED
        print(f"{fault}:", resume(cluster, others, train(fault), saved, expected))


if __name__ == "__main__":
    main()
