"""What is wrong with an ONNX file gets a clear error, and external data comes only from the model's folder."""

import ctypes
import os
import random
import re

import numpy as np
import onnx
import onnxruntime
import pytest
import warmfuse as wf

WEIGHT = np.arange(2048, dtype=np.float32)


def parsed(text, opset=20):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "own" : 1]> {text}')


def adding():
    model = parsed("g (float[2048] x) => (float[2048] y) { y = Add(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "w"))
    return model


def external(**entries):
    model = adding()
    weight = model.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in entries.items():
        weight.external_data.add(key=key, value=str(value))
    return model


def load(folder, model):
    folder.mkdir(exist_ok=True)
    (folder / "m.onnx").write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
    return wf.onnx.load(folder / "m.onnx")


def expect_refusal(folder, model, message):
    with pytest.raises(wf.Error, match=rf"^onnx::load: .*m\.onnx: .*{message}"):
        load(folder, model)


def test_all_that_is_lacking_is_named_at_once(tmp_path):
    text = """g (float[2, 2] x, bool c, int8[1] q) => (float y) {
      a = Det(x)
      b = own.Fancy(a)
      d = Pad<mode = "mirror">(b)
      e = Relu<slope = 1.0>(d)
      y = If(c) <then_branch = t () => (float p) { p = DFT(e) },
                 else_branch = f () => (float r) { r = Cast<to = 8>(e) }>
    }"""
    names = "DFT, Det, Pad with mode mirror, Relu with slope, own.Fancy, the type int8, the type string$"
    expect_refusal(tmp_path, parsed(text), names)
    for opset in (6, 99):
        expect_refusal(tmp_path, parsed("g (float x) => (float y) { y = Relu(x) }", opset), f"opset {opset}")


def test_files_that_are_no_model(tmp_path):
    whole = adding().SerializeToString()
    expect_refusal(tmp_path, b"", "it is empty")
    expect_refusal(tmp_path, b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer")
    expect_refusal(tmp_path, b"<!DOCTYPE html><html>", "no ONNX model")
    for length in (*range(1, 40), len(whole) // 2, len(whole) - 1):
        expect_refusal(tmp_path, whole[:length], "cut short")
    os.mkfifo(tmp_path / "pipe")
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(2**31)
    for name, message in [("absent", "No such file"), (".", "regular"), ("pipe", "regular"), ("huge", "2 GiB")]:
        with pytest.raises(wf.Error, match=message):
            wf.onnx.load(tmp_path / name)


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ([2**40], "takes 4398046511104 bytes, and has 8192"),
        ([-1], "negative"),
        ([2**40] * 2, "too many"),
        ([1] * 9, "9 dim"),
    ],
)
def test_a_tensor_must_have_the_bytes_of_its_shape(tmp_path, dims, message):
    model = adding()
    model.graph.initializer[0].dims[:] = dims
    expect_refusal(tmp_path, model, f"the tensor 'w': .*{message}")


def test_values_must_be_made_once_and_before_they_are_read(tmp_path):
    expect_refusal(tmp_path, parsed("g (float x) => (float y) { y = Relu(z) z = Relu(y) }"), "reads the value 'z'")
    expect_refusal(tmp_path, parsed("g (float x) => (float y) { y = Relu(x) y = Neg(x) }"), "makes the value 'y' twice")


def test_limits_of_size_and_nesting(tmp_path):
    def calls(count, body):
        head = '<domain: "own", opset_import: ["" : 20, "own" : 1]>'
        functions = "".join(f"{head} F{i} (a) => (c) {{ {body.format(i + 1)} }}" for i in range(count))
        return parsed(
            f"g (float x) => (float y) {{ y = own.F0(x) }} {functions} {head} F{count} (a) => (c) {{ c = Neg(a) }}"
        )

    assert load(tmp_path, calls(22, "c = own.F{}(a)"))(wf.tensor(2.0)).item() == -2
    expect_refusal(tmp_path, calls(1, "c = own.F0(a)"), "nested more than 24 deep")
    expect_refusal(tmp_path, calls(22, "b" * 2000 + " = own.F{0}(a) c = own.F{0}(a)"), "more than 1000000 nodes")
    # A graph of four million nodes of two bytes each.
    expect_refusal(tmp_path, b"\x3a\x80\x80\x80\x04" + b"\x0a\x00" * 2**22, "times their size in memory")


def test_an_endless_loop_is_stopped(tmp_path):
    text = """g (bool go) => (bool y) {
      y = Loop(, go, go) <body = b (int64 i, bool c, bool v) => (bool c, bool c) { }>
    }"""
    with pytest.raises(wf.Error, match="may take 100000 turns"):
        load(tmp_path, parsed(text))(wf.tensor(True))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("v = Expand(x, vast) y = ConvTranspose<strides = [1073741824]>(v, x)", "an axis by its stride"),
        ("v = Expand(x, vast) y = Conv<dilations = [1073741824]>(x, v)", "the kernel by its dilation"),
        (f"y = ConvTranspose<output_shape = [{2**63 - 1}]>(x, x)", "output_shape"),
        ("y = OneHot(vast, least, x)", "its depth cannot be -9223372036854775808"),
        ("v = Expand(x, vast) s = SplitToSequence<axis = 2>(v) y = SequenceLength(s)", "1099511627776 parts"),
        ("v = Expand(least, vast) y = Reshape(x, v)", "1099511627776 sizes"),
        ("v = Expand(x, vast) y = Resize(x, , v)", "1099511627776 sizes"),
        ('v = Expand(x, long) s = Shape(x) y = Resize<mode = "linear", antialias = 1>(v, , , s)', "2097152 samples"),
        ("y = SequenceConstruct(x)", "the output 0 is a sequence"),
    ],
)
def test_a_few_bytes_cannot_overflow_a_size_or_fill_the_host(tmp_path, nodes, message):
    numbers = f"int64[1] vast = {{{2**40}}}, int64[1] long = {{{2**20}}}, int64 least = {{{-(2**63)}}}"
    model = load(tmp_path, parsed(f"g (float[1, 1, 1] x) => (float[] y) <{numbers}> {{ {nodes} }}"))
    with pytest.raises(wf.Error, match=f"^onnx: .*{message}"), wf.no_grad():
        model(wf.ones(1, 1, 1))


def test_a_damaged_file_runs_or_gets_an_error(tmp_path):
    text = """g (float[1, 2, 4] x) => (float[] y)
    <int64[2] s = {2, -1}, int64[1] n = {1}, float[2, 2, 1] w = {1, 2, 3, 4}> {
      a = Conv<pads = [1, 0], group = 1>(x, w)
      b = Reshape(a, s)
      c, d = Split<axis = 0, num_outputs = 2>(b)
      e = Gather<axis = 1>(c, n)
      f = Transpose<perm = [1, 0]>(d)
      y = Concat<axis = 0>(e, f)
    }"""
    whole, draw, refused = parsed(text).SerializeToString(), random.Random(0), 0
    for _ in range(400):
        damaged = bytearray(whole)
        damaged[draw.randrange(len(whole))] = draw.choice([0, 1, 2, 3, 127, 255, draw.randrange(256)])
        try:
            load(tmp_path, bytes(damaged))(wf.ones(1, 2, 4))
        except wf.Error:
            refused += 1
    assert 100 < refused < 400


def test_external_data_is_read_and_saved_over(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/w.bin").write_bytes(bytes(12) + WEIGHT.tobytes())
    model = load(tmp_path, external(location="parts/w.bin", offset=12))
    for more in (1, 2):
        model.w.data.add_(1)
        model.save(tmp_path / "m.onnx")
        saved = onnx.numpy_helper.to_array(onnx.load(tmp_path / "m.onnx").graph.initializer[0])
        np.testing.assert_array_equal(saved, WEIGHT + more)
        model = wf.onnx.load(tmp_path / "m.onnx")
    assert sorted(os.listdir(tmp_path)) == ["m.onnx", "m.onnx.data", "parts"]


def test_external_data_outside_the_folder_is_refused(tmp_path):
    folder, outside = tmp_path / "model", tmp_path / "model_other"
    for each in (folder, outside):
        each.mkdir()
        (each / "w.bin").write_bytes(WEIGHT.tobytes())
    (folder / "link").symlink_to(outside / "w.bin")
    (folder / "door").symlink_to(outside)
    (folder / "own").symlink_to("w.bin")
    os.mkfifo(folder / "pipe")
    for location in ("../model_other/w.bin", "a/../../model_other/w.bin", outside / "w.bin", "", "w.bin\0x"):
        expect_refusal(folder, external(location=location), "is not in the model's folder")
    for location in ("link", "door/w.bin"):
        expect_refusal(folder, external(location=location), "is a link out of the model's folder")
    expect_refusal(folder, external(location="pipe"), "not a regular file")
    expect_refusal(folder, external(location="gone"), "'gone': No such file")
    expect_refusal(folder, external(location="w.bin", offset=4), "cut short")
    expect_refusal(folder, external(location="w.bin", offset=-4), "offset of its external data is '-4'")
    expect_refusal(folder, external(location="w.bin", length=4), "takes 8192 bytes, and has 4")
    repeated = external(location="w.bin")
    for number in range(4):
        repeated.graph.initializer.append(repeated.graph.initializer[0])
        repeated.graph.initializer[-1].name = f"copy{number}"
    expect_refusal(folder, repeated, "more than 4 times its size")
    assert load(folder, external(location="own")).w.tolist() == WEIGHT.tolist()


def test_a_model_in_a_cache_of_links(tmp_path):
    load(tmp_path / "blobs", adding())
    (tmp_path / "blobs/m.onnx").write_bytes(external(location="m.data").SerializeToString())
    (tmp_path / "blobs/1234").write_bytes(WEIGHT.tobytes())
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/m.onnx").symlink_to("../blobs/m.onnx")
    (tmp_path / "snapshot/m.data").symlink_to("../blobs/1234")
    assert wf.onnx.load(tmp_path / "snapshot/m.onnx").w.tolist() == WEIGHT.tolist()


def test_a_save_through_a_link_puts_the_data_beside_the_file(tmp_path):
    real, link = tmp_path / "run/m.onnx", tmp_path / "latest.onnx"
    real.parent.mkdir()
    real.write_bytes(external(location="m.onnx.data").SerializeToString())
    (tmp_path / "run/m.onnx.data").write_bytes(WEIGHT.tobytes())
    link.symlink_to("run/m.onnx")
    model = wf.onnx.load(link)
    for more in (1, 2):
        model.w.data.add_(1)
        model.save(link)
        for path in (real, link):
            assert wf.onnx.load(path).w.tolist() == (WEIGHT + more).tolist()
            np.testing.assert_array_equal(onnxruntime.InferenceSession(path).run(None, {"x": -WEIGHT})[0], more)
    assert link.is_symlink()
    assert sorted(os.listdir(real.parent)) == ["m.onnx", "m.onnx.data"]

    (tmp_path / "m.onnx.data").unlink()
    (tmp_path / "m.onnx.data").write_bytes(WEIGHT.tobytes())
    with pytest.raises(wf.Error, match="would be read in place of the new weights"):
        model.save(link)


def saved_through_a_link(folder):
    for name, weight in (("first", WEIGHT), ("second", -WEIGHT)):
        (folder / name).mkdir()
        (folder / name / "m.onnx").write_bytes(external(location="m.onnx.data").SerializeToString())
        (folder / name / "m.onnx.data").write_bytes(weight.tobytes())
    link = folder / "latest.onnx"
    link.symlink_to("first/m.onnx")
    wf.onnx.load(link).save(link)
    return link


def test_a_link_that_is_turned_to_another_model_does_not_get_the_old_weights(tmp_path):
    link = saved_through_a_link(tmp_path)
    link.unlink()
    link.symlink_to("second/m.onnx")
    with pytest.raises(wf.Error, match=r"could be '.*/m\.onnx\.data' or '.*/second/m\.onnx\.data'"):
        wf.onnx.load(link)
    (tmp_path / "m.onnx.data").unlink()
    assert wf.onnx.load(link).w.tolist() == (-WEIGHT).tolist()


def test_a_save_spares_another_model_whose_data_has_a_link(tmp_path):
    link = saved_through_a_link(tmp_path)
    with pytest.raises(wf.Error, match="would go through the link"):
        wf.onnx.load(tmp_path / "second/m.onnx").save(tmp_path / "m.onnx")
    assert wf.onnx.load(link).w.tolist() == WEIGHT.tolist()

    own = load(tmp_path, external(location="m.onnx.data"))
    own.w.data.add_(1)
    own.save(tmp_path / "m.onnx")
    assert wf.onnx.load(tmp_path / "m.onnx").w.tolist() == (WEIGHT + 1).tolist()


def test_a_failed_save_keeps_the_old_file(tmp_path):
    model = load(tmp_path, adding())
    model.w = wf.nn.Parameter(wf.ones(3))
    with pytest.raises(wf.Error, match=r"onnx::save: .*'w' has become \[3\]"):
        model.save(tmp_path / "m.onnx")
    assert os.listdir(tmp_path) == ["m.onnx"]
    assert (tmp_path / "m.onnx").read_bytes() == adding().SerializeToString()


def test_a_save_under_another_name_spares_the_source(tmp_path):
    (tmp_path / "new.onnx.data").write_bytes(WEIGHT.tobytes())
    model = load(tmp_path, external(location="new.onnx.data"))
    model.w.data.add_(1)
    for name in ("new.onnx", "new.onnx.data"):
        with pytest.raises(wf.Error, match=r"holds the weights of '.*m\.onnx'"):
            model.save(tmp_path / name)
    assert wf.onnx.load(tmp_path / "m.onnx").w.tolist() == WEIGHT.tolist()


def test_data_is_replaced_only_while_the_model_does_not_name_it(tmp_path):
    (tmp_path / "m.onnx.data").write_bytes(bytes(12) + WEIGHT.tobytes())
    model = load(tmp_path, external(location="m.onnx.data", offset=12))
    libc, moved_here = ctypes.CDLL(None), 0x80
    with open(libc.inotify_init1(os.O_NONBLOCK), "rb") as events:
        assert libc.inotify_add_watch(events.fileno(), bytes(tmp_path), moved_here) >= 0
        model.save(tmp_path / "m.onnx")
        replaced = re.findall(rb"m\.onnx[^\0]*", events.read())
    assert replaced == [b"m.onnx.data.1", b"m.onnx", b"m.onnx.data", b"m.onnx"]
    assert wf.onnx.load(tmp_path / "m.onnx").w.tolist() == WEIGHT.tolist()
