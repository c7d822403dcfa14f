"""`save` and `load`, against PyTorch's."""

import argparse
import contextlib
import hashlib
import io
import os
import pickle
import zipfile

import fuzz_load
import pytest
import torch
import warmfuse as wf
from moduleinfo import to_torch
from warmfuse import nn

DTYPES = ["bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


def contents(m):
    x = m.arange(12.0).view(3, 4)
    views = [x.t(), x[1:, ::2], x[2], x[0, 1], x[:0], x[:1].expand(2, 4), m.nn.Parameter(x)]
    return {"tensors": [*views, *(x.to(getattr(m, name)) for name in DTYPES)], "é": (1, 2.5, None, b"\xff", {3})}


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("is_zip", [True, False])
def test_it_reads_what_pytorch_wrote(tmp_path, is_zip, protocol):
    path, saved = tmp_path / "é 1.pt", contents(torch)
    more = {"narrow": torch.tensor([-3], dtype=torch.int16), "kind": (torch.float16, torch.device("cpu"))}
    torch.save(saved | more, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    found = wf.load(path, map_location=wf.device("cpu"))
    torch.testing.assert_close(to_torch(found["tensors"]), saved["tensors"])
    assert isinstance(found["tensors"][6], nn.Parameter) and found["tensors"][6].requires_grad
    assert (found["é"], found["narrow"].tolist(), found["kind"]) == (saved["é"], [-3], (wf.float16, wf.device("cpu")))


def test_pytorch_reads_what_it_wrote(tmp_path):
    norm = nn.BatchNorm1d(2)
    wf.save(contents(wf) | {"norm": norm.state_dict(), "kind": (wf.int32, norm.weight.shape)}, tmp_path / "a")
    found = torch.load(tmp_path / "a")
    torch.testing.assert_close(found["tensors"], contents(torch)["tensors"])
    assert (found["é"], found["kind"]) == (contents(torch)["é"], (torch.int32, (2,)))
    torch.nn.BatchNorm1d(2).load_state_dict(found["norm"])


def test_a_run_resumes_from_its_state_dicts():
    def start():
        layer = nn.Linear(2, 2)
        optimizer = wf.optim.Adam(layer.named_parameters())
        return layer, optimizer, wf.optim.lr_scheduler.StepLR(optimizer, 1)

    def step(layer, optimizer, scheduler):
        optimizer.zero_grad()
        layer(wf.ones(2)).square().sum().backward()
        optimizer.step()
        scheduler.step()
        return layer.weight.tolist()

    first, second, file = start(), start(), io.BytesIO()
    step(*first)
    wf.save([each.state_dict() for each in first], file)
    for each, state in zip(second, wf.load(io.BytesIO(file.getvalue())), strict=True):
        each.load_state_dict(state)
    assert step(*first) == step(*second)


def test_only_a_trusted_file_may_name_code(tmp_path):
    layer = nn.Sequential(nn.Linear(2, 2))
    layer.append(layer[0])
    wf.save([layer, argparse.Namespace(a=1)], tmp_path / "a")
    with pytest.raises(pickle.UnpicklingError, match="weights_only=False"):
        wf.load(tmp_path / "a")
    found, options = wf.load(tmp_path / "a", weights_only=False)
    assert found(wf.ones(2)).equal(layer(wf.ones(2))) and options.a == 1
    assert len(list(found.parameters())) == 2


def test_a_failed_save_keeps_the_file_and_a_link_is_followed(tmp_path):
    (tmp_path / "link").symlink_to(path := tmp_path / "a")
    wf.save(1, path)
    path.chmod(0o600)
    wf.save(2, tmp_path / "link")
    with pytest.raises(pickle.PicklingError):
        wf.save(lambda: 3, path)
    assert (wf.load(path), path.stat().st_mode & 0o777, sorted(os.listdir(tmp_path))) == (2, 0o600, ["a", "link"])


def test_a_bad_file_is_an_error_that_names_it(tmp_path):
    path = tmp_path / "bad.pt"

    def refused(message):
        with pytest.raises(wf.Error, match=f"bad.pt: .*{message}"):
            wf.load(path)

    for is_zip in (False, True):
        torch.save(torch.ones(9), path, _use_new_zipfile_serialization=is_zip)
        whole = path.read_bytes()
        for size in range(0, len(whole), 23):
            path.write_bytes(whole[:size])
            refused("")
    with zipfile.ZipFile(io.BytesIO(whole)) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"K\x09\x85", b"K\x0a\x85"))
    refused(r"\[10\] reaches outside")
    torch.save(torch.ones(1, dtype=torch.complex64), path)
    refused("ComplexFloatStorage, which warmfuse lacks")
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    refused("no file of")


def test_weights_are_fetched_once_and_checked(tmp_path, monkeypatch):
    from warmfuse.hub import load_state_dict_from_url
    from warmfuse.utils import model_zoo

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "home"))
    torch.save({"a": torch.ones(1)}, source := tmp_path / "net-00000000.pth")
    with pytest.raises(wf.Error, match="does not start with 00000000"):
        load_state_dict_from_url(source.as_uri(), check_hash=True)
    assert not os.listdir(tmp_path / "home/hub/checkpoints")
    source = source.rename(tmp_path / f"net-{hashlib.sha256(source.read_bytes()).hexdigest()[:8]}.pth")
    assert load_state_dict_from_url(source.as_uri(), check_hash=True)["a"].item() == 1
    source.unlink()
    assert model_zoo.load_url(source.as_uri())["a"].item() == 1


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_plain_data_and_marked_parameters_need_no_trust(tmp_path, protocol):
    weight = nn.Parameter(wf.ones(2))
    weight.no_decay, weight.partner = True, weight
    wf.save([weight, {1}, 1j], tmp_path / "a", protocol)
    found, *rest = wf.load(tmp_path / "a")
    assert (type(found), found.tolist(), found.no_decay, rest) == (nn.Parameter, [1, 1], True, [{1}, 1j])
    assert found.partner is found


def zipped(text, method=zipfile.ZIP_DEFLATED, declared=None):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.writestr("a/data.pkl", text)
        archive.filelist[0].file_size = declared or len(text)
    return io.BytesIO(file.getvalue())


def with_vast_tensor(opcodes):
    """They find a tensor of 2**40 elements, of which one is stored, under the number 255."""
    torch.save(torch.ones(1).expand(2**40), saved := io.BytesIO())
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(file := io.BytesIO(), "w") as target:
        for name in source.namelist():
            data = source.read(name)
            target.writestr(name, data[:-1] + b"q\xff" + opcodes + b"." if name.endswith(".pkl") else data)
    return io.BytesIO(file.getvalue())


def test_a_small_file_cannot_fill_the_memory_or_change_the_library():
    assert wf.load(zipped(b"K\x07r\xff\xff\xff\xff.")) == 7  # Kept under the number 2**32 - 1.
    torch.save(torch.ones(20_000).unfold(0, 10_000, 1), windows := io.BytesIO())
    for file, message in [
        (zipped(b"ctorch\nfloat32\n}Vmark\nK\x01sb."), "sets attributes of a"),
        (zipped(b"})" + b"\x85" * 101 + b"Ns."), "nested more than 100"),
        (zipped(b"})" + b"2\x86" * 24 + b"Ns."), "hold over 10000000"),
        (zipped(b"\x8e" + (2**56).to_bytes(8, "little") + b"."), "cut short"),
        (zipped(b"N.", declared=2**30), "unpacks to more than"),
        (zipped(b"N.", zipfile.ZIP_BZIP2), "another method"),
        (io.BytesIO(windows.getvalue()), "overlap or repeat so much"),
        (with_vast_tensor(b"ctorch._utils\n_rebuild_parameter\nh\xff\x89N\x87R"), "overlap or repeat"),
        (zipped(b"c_codecs\nencode\nq\x00V" + b"a" * 2**20 + b"\nV\n\x86q\x01" + b"h\x00h\x01R0" * 999), "repeat"),
        (with_vast_tensor(b"cbuiltins\nset\nh\xff\x85R"), "a Tensor as an argument of builtins.set"),
        (with_vast_tensor(b"cbuiltins\nset\nh\xffR"), "a Tensor as a tuple"),
        (with_vast_tensor(b"h\xffK\x00K\x00s"), "a Tensor as a dict"),
        (with_vast_tensor(b"h\xff(K\x01\x90"), "a Tensor as a set"),
        (zipped(b"ctorch\nSize\nq\x00" + b"h\x00" * 999 + b")" + b"\x85\x85R" * 1000 + b"."), "a tuple as a size"),
        (with_vast_tensor(b"ccollections\nOrderedDict\n]h\xffa\x85R"), "a Tensor as an item"),
        (with_vast_tensor(b"Nh\xff\x81"), "object of no class"),
        (with_vast_tensor(b"ctorch._utils\n_rebuild_tensor\n(h\xffK\x00K\x09\x85Va\n\x85tR"), "a str as a tensor's"),
    ]:
        with pytest.raises(wf.Error, match=message):
            wf.load(file)
    with pytest.raises(pickle.UnpicklingError, match="bytearray"):
        wf.load(zipped(b"\x96" + (2**56).to_bytes(8, "little") + b"."))


def test_a_changed_byte_is_harmless_or_an_error(tmp_path):
    wf.save(wf.ones(2), path := tmp_path / "a")
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x41]) + whole[place + 1 :])
        with contextlib.suppress(wf.Error):
            assert wf.load(path).tolist() == [1, 1]


def test_a_mutated_file_loads_or_is_refused_in_one_line():
    assert {fuzz_load.accepts(data) for data in fuzz_load.inputs(1000, seed=0)} == {True, False}
