"""PyTorch's DDP and FSDP2 on two ranks. data_parallel.py has more scenarios."""

import os
import subprocess
import sys
from pathlib import Path


def test_two_ranks_under_torchrun_train_as_in_eager_mode():
    scenarios = ["ddp-outside", "fsdp-blocks", "fsdp-outside"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*torchrun, "--nproc-per-node", "2", Path(__file__).with_name("data_parallel.py"), *scenarios]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == [f"{scenario} matches" for scenario in scenarios]
