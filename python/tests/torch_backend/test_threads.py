"""Warmfuse's loops run on PyTorch's threads."""

import concurrent.futures
import subprocess
import sys

import torch
from comparison import gradients

SCRIPT = """
import pathlib, torch
torch.set_num_threads(2)
x = torch.randn(512, 512, requires_grad=True)
torch.compile(lambda x: (x @ x).tanh().sum(), backend="warmfuse_strict")(x).backward()
print([path.read_text().strip() for path in pathlib.Path("/proc/self/task").glob("*/comm")])
"""


def test_no_second_pool_is_started():
    names = subprocess.run([sys.executable, "-c", SCRIPT], check=True, capture_output=True, text=True).stdout
    assert "python" in names
    assert "warmfuse" not in names


def test_the_bits_do_not_depend_on_the_number_of_threads():
    compiled = torch.compile(lambda x: (x @ x).tanh().sum(0), backend="warmfuse_strict")
    x, threads = torch.randn(300, 300, requires_grad=True), torch.get_num_threads()
    found = []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            found.append(gradients(compiled(x), x)[0])
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(found[0], found[1]) and torch.equal(found[0], found[2])


def test_many_threads_may_call_at_once():
    compiled = torch.compile(lambda x: (x @ x).tanh(), backend="warmfuse_strict")
    inputs = [(torch.randn(128, 128) / 10).requires_grad_() for _ in range(40)]
    expected = [gradients(compiled(x), x) for x in inputs]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: gradients(compiled(x), x), inputs))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
