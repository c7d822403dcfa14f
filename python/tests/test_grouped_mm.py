"""torch_backend/test_experts.py compares grouped_mm with PyTorch's."""

import os
import subprocess
import sys

DIGEST = """
import hashlib
import warmfuse as wf

wf.manual_seed(0)
x, w = wf.randn(1300, 530).requires_grad_(), wf.randn(4, 530, 150).requires_grad_()
y = wf.nn.functional.grouped_mm(x, w, offs=wf.tensor([5, 1150, 1150, 1290]))
y.backward(wf.randn(1300, 150))
print([hashlib.sha1(each.detach().numpy().tobytes()).hexdigest() for each in (y, x.grad, w.grad)])
"""


def test_the_bits_do_not_depend_on_the_number_of_threads():
    def digest(threads):
        return subprocess.check_output(
            [sys.executable, "-c", DIGEST], env=os.environ | {"WARMFUSE_NUM_THREADS": threads}
        )

    assert digest("1") == digest("2") == digest("7")
