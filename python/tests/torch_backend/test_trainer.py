"""Hugging Face's Trainer, by the example that shows it."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
import transformers
import warmfuse as wf

EXAMPLE = Path(__file__).resolve().parents[3] / "examples/finetune_with_trainer.py"


def test_the_trainer_follows_eagers_losses_on_padded_text(tmp_path):
    train = runpy.run_path(str(EXAMPLE))["train"]
    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0)
    ours = transformers.GPT2LMHeadModel(config)
    theirs, first = copy.deepcopy(ours), copy.deepcopy(ours.state_dict())
    texts = [torch.randint(50, (length,)).tolist() for length in range(3, 39, 2)]
    before = wf.stats().matmul_launches
    losses, _ = train(ours, texts, "warmfuse_strict", steps=6, batch=3)
    assert wf.stats().matmul_launches - before >= 6 * 3 * 4
    assert len(losses) == 6 and losses == pytest.approx(train(theirs, texts, None, steps=6, batch=3)[0], rel=1e-5)

    ours.save_pretrained(tmp_path)
    saved = transformers.GPT2LMHeadModel.from_pretrained(tmp_path).state_dict()
    name = "transformer.h.0.mlp.c_fc.weight"
    torch.testing.assert_close(saved[name] - first[name], theirs.state_dict()[name] - first[name], rtol=0, atol=2e-6)
