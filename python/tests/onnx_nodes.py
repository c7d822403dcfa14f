"""Runs the node tests that come with the onnx package, at their own tolerances. Arguments are parts of their names.

A test passes, is refused when its file is loaded, or is wrong. Those of a random operator are counted apart, as only
dtypes and shapes can be compared. The script fails if any is wrong besides the two that docs/onnx.md explains.
"""

import collections
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import warmfuse as wf
from onnx.backend.test.loader import load_model_tests

LACKS = "it needs what warmfuse lacks: "
EXPLAINED = {
    "test_attention_4d_causal_fp16_expanded",
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
}


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def as_tensor(array):
    if array.dtype.name == "bfloat16":
        return wf.tensor(array.astype(np.float32)).to(wf.bfloat16)
    return wf.tensor(array.copy())


def is_random(case):
    draws = any(node.op_type.startswith(("Random", "Bernoulli")) for node in case.model.graph.node)
    return draws or (case.name.startswith("test_training_dropout") and "zero_ratio" not in case.name)


def compare(found, wanted, case):
    assert (found.dtype, found.shape) == (getattr(wf, wanted.dtype.name), wanted.shape), f"{found.dtype}{found.shape}"
    if is_random(case):
        return
    if not found.is_floating_point():
        np.testing.assert_array_equal(found.numpy(), wanted)
        return
    rtol = max(case.rtol, 2**-6) if found.dtype == wf.bfloat16 else case.rtol  # As in ONNX's own runner.
    np.testing.assert_allclose(found.double().numpy(), wanted.astype(np.float64), rtol=rtol, atol=case.atol)


def compare_all(path, case):
    model = wf.onnx.load(path).requires_grad_(False)
    for inputs, outputs in case.data_sets:
        found = model(*(as_tensor(as_array(value)) for value in inputs))
        for one, wanted in zip(found if isinstance(found, tuple) else [found], outputs, strict=True):
            compare(one, as_array(wanted), case)


def run(case, path):
    """The verdict, and its reason."""
    onnx.save(case.model, path)
    try:
        compare_all(path, case)
    except (AssertionError, wf.Error, wf.InternalError) as error:
        _, lacks, names = str(error).partition(LACKS)
        if lacks:
            return "refused", names
        return "wrong", " ".join(str(error).split())[:400]
    return "random" if is_random(case) else "passed", ""


def main():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some of the expected values are made by overflowing.
        cases = load_model_tests(kind="node")
    verdicts, lacking, wrong = collections.Counter(), collections.Counter(), set()
    with tempfile.TemporaryDirectory() as folder:
        for case in cases:
            if not any(part in case.name for part in sys.argv[1:] or [""]):
                continue
            verdict, reason = run(case, Path(folder) / "node.onnx")
            verdicts[verdict] += 1
            if verdict == "refused":
                lacking.update(reason.split(", "))
            elif verdict == "wrong":
                wrong.add(case.name)
                print(f"{case.name}: {reason}", flush=True)
    print("Lacking:", ", ".join(f"{name} ({count})" for name, count in lacking.most_common()))
    print(f"Of {verdicts.total()}:", ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    return 1 if wrong - EXPLAINED else 0


if __name__ == "__main__":
    sys.exit(main())
