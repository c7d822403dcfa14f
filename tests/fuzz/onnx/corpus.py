"""Writes the node tests of the onnx package into FOLDER, as more seeds for the ONNX readers: corpus.py FOLDER.

Short inputs, such as sizes and axes, become initializers with lists of numbers, which the mutator can change.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

MOST_ELEMENTS, MOST_BYTES = 12, 2000


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some of the expected values are made by overflowing.
        cases = load_model_tests(kind="node")
    for case in cases:
        if case.model is None or not case.data_sets or case.model.ByteSize() > MOST_BYTES:
            continue
        graph = case.model.graph
        for info, value in zip(graph.input[1:], case.data_sets[0][0][1:], strict=False):
            if (
                isinstance(value, (np.ndarray, np.generic))
                and value.dtype.kind in "bif"
                and value.size <= MOST_ELEMENTS
            ):
                kind = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
                graph.initializer.append(onnx.helper.make_tensor(info.name, kind, value.shape, value.flatten()))
        onnx.save(case.model, folder / f"{case.name}.onnx")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
