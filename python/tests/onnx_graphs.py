"""Writes ONNX files from text, and holds their outputs to ONNX Runtime's."""

import numpy as np
import onnx
import onnxruntime
import warmfuse as wf

RNG = np.random.default_rng(0)


def reals(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def write(path, text, opset=20, **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "own" : 1]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in initializers.items())
    onnx.save(model, path / "model.onnx")
    return path / "model.onnx"


def by_runtime(path, *inputs):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {port.name: value for port, value in zip(session.get_inputs(), inputs, strict=True)})


def expect_as_runtime(path, *inputs, model=None):
    with wf.no_grad():
        found = (model or wf.onnx.load(path))(*map(wf.tensor, inputs))
    for one, wanted in zip(found if isinstance(found, tuple) else [found], by_runtime(path, *inputs), strict=True):
        np.testing.assert_allclose(one.numpy(), wanted, rtol=1e-5, atol=1e-5, strict=True)
