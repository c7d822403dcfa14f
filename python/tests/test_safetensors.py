"""Files pass both ways between warmfuse and the safetensors package."""

import pytest
import torch
import warmfuse as wf
from safetensors import safe_open
from safetensors.torch import load_file, save_file

DTYPES = ["bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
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


def test_a_dtype_that_we_lack_is_named(tmp_path):
    save_file({"weight": torch.zeros(2, dtype=torch.int16)}, tmp_path / "file")
    with pytest.raises(wf.Error, match="tensor 'weight' has the unsupported dtype I16"):
        wf.load_safetensors(tmp_path / "file")


def test_a_checkpoint_that_it_has_written_again_still_loads(tmp_path):
    saved, model = wf.nn.Linear(3, 2), wf.nn.Linear(3, 2)
    wf.save_checkpoint(tmp_path / "ours", saved, wf.optim.AdamW(saved.parameters()), {"step": "5"})
    with safe_open(tmp_path / "ours", "pt") as file:
        save_file(load_file(tmp_path / "ours"), tmp_path / "theirs", file.metadata())
    assert wf.load_checkpoint(tmp_path / "theirs", model, wf.optim.AdamW(model.parameters())) == {"step": "5"}
    assert model.weight.tolist() == saved.weight.tolist()
