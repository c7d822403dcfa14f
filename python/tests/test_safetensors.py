"""Files pass both ways between warmfuse and the safetensors package."""

import pytest
import torch
import warmfuse as wf
from safetensors import safe_open
from safetensors.torch import load_file, save_file

DTYPES = ["bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
WIDENED = ["int8", "int16", "uint16", "uint32", "uint64"]
WIDENED += [f"float8_{kind}" for kind in ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]]
METADATA = {"format": "pt", "": "", 'a "kéy"\n': "\0\U0001f642"}


def samples():
    """Each dtype with arbitrary bits, at odd sizes so that no alignment comes by luck."""
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name in DTYPES:
        dtype = getattr(torch, name)
        for shape in [(), (0, 2), (3,), (1, 3, 1, 1, 5, 1, 1, 1)]:
            count = torch.Size(shape).numel() * dtype.itemsize
            bits = torch.randint(2 if name == "bool" else 256, (count,), dtype=torch.uint8, generator=generator)
            tensors[f"{name} «{shape}»"] = bits.view(dtype).reshape(shape) if count else torch.empty(shape, dtype=dtype)
    return tensors


def contents(tensors):
    return {name: (t.dtype, t.shape, t.flatten().view(torch.uint8).tolist()) for name, t in tensors.items()}


@pytest.mark.parametrize("metadata", [None, METADATA])
def test_its_files_load(tmp_path, metadata):
    save_file(samples(), tmp_path / "file", metadata)
    tensors, loaded_metadata = wf.load_safetensors(tmp_path / "file")
    assert contents({name: torch.from_dlpack(t) for name, t in tensors.items()}) == contents(samples())
    assert loaded_metadata == (metadata or {})


def test_it_reads_ours(tmp_path):
    wf.save_safetensors(tmp_path / "file", {name: wf.from_dlpack(t) for name, t in samples().items()}, METADATA)
    assert contents(load_file(tmp_path / "file")) == contents(samples())
    with safe_open(tmp_path / "file", "pt") as file:
        assert file.metadata() == METADATA


@pytest.mark.parametrize("name", WIDENED)
def test_a_dtype_that_we_lack_is_widened_exactly(tmp_path, name):
    every_byte = torch.arange(256, dtype=torch.uint8)
    stored = (every_byte // 2 if name == "uint64" else every_byte).view(getattr(torch, name))
    save_file({"weight": torch.ones(3), "stored": stored}, tmp_path / "file")
    tensors, _ = wf.load_safetensors(tmp_path / "file")
    expected = stored.to(torch.float64 if stored.is_floating_point() else torch.int64)
    loaded = torch.from_dlpack(tensors["stored"]).to(expected.dtype)
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0, equal_nan=True)
    assert tensors["weight"].tolist() == [1, 1, 1]


def test_what_cannot_be_loaded_is_named(tmp_path):
    save_file({"weight": torch.zeros(2, dtype=torch.complex64)}, tmp_path / "file")
    with pytest.raises(wf.Error, match="tensor 'weight' has the unsupported dtype C64"):
        wf.load_safetensors(tmp_path / "file")
    for as_zip in [True, False]:
        torch.save({"weight": torch.zeros(2)}, tmp_path / "file", _use_new_zipfile_serialization=as_zip)
        with pytest.raises(wf.Error, match=r"load it with torch\.load"):
            wf.load_safetensors(tmp_path / "file")


def test_a_checkpoint_that_it_has_written_again_still_loads(tmp_path):
    saved, model = wf.nn.Linear(3, 2), wf.nn.Linear(3, 2)
    wf.save_checkpoint(tmp_path / "ours", saved, wf.optim.AdamW(saved.parameters()), {"step": "5"})
    with safe_open(tmp_path / "ours", "pt") as file:
        save_file(load_file(tmp_path / "ours"), tmp_path / "theirs", file.metadata())
    assert wf.load_checkpoint(tmp_path / "theirs", model, wf.optim.AdamW(model.parameters())) == {"step": "5"}
    assert model.weight.tolist() == saved.weight.tolist()
