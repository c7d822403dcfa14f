"""Whole models, most of them written by others."""

import pytest
import torch
import transformers
import warmfuse as wf
from comparison import assert_matches_eager, gradients, strict
from finetuning import compare_finetuning, small_llama
from torch import nn


def gpt2(**options):
    config = transformers.GPT2Config(
        n_embd=32, n_layer=2, n_head=4, vocab_size=100, bos_token_id=0, eos_token_id=0, **options
    )
    return transformers.GPT2LMHeadModel(config)


def distilbert():
    config = transformers.DistilBertConfig(dim=32, hidden_dim=64, n_layers=2, n_heads=4, vocab_size=100)
    return transformers.DistilBertForMaskedLM(config)


def mixtral():
    sizes = dict(hidden_size=32, intermediate_size=48, num_attention_heads=4, num_key_value_heads=2, vocab_size=100)
    config = transformers.MixtralConfig(num_hidden_layers=1, experts_implementation="grouped_mm", **sizes)
    return transformers.MixtralForCausalLM(config)


def batches():
    for length in (9, 9, 12, 7):
        tokens = torch.randint(100, (3, length))
        mask = (torch.arange(length) < torch.tensor([[length], [length - 2], [3]])).long()
        yield dict(input_ids=tokens, attention_mask=mask, labels=tokens.masked_fill(mask == 0, -100))


@pytest.mark.parametrize("model", [gpt2, distilbert, small_llama, mixtral])
def test_finetuning_matches_eager(model):
    loss, gradient = compare_finetuning(model(), batches(), lr=0.1)
    assert loss < 1e-5 and gradient < 1e-4


def test_a_transformer_layer_of_pytorchs_trains_and_infers():
    model = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0)
    compiled = torch.compile(model, backend="warmfuse_strict", fullgraph=True)
    x = torch.randn(5, 3, 16)
    parameters = list(model.parameters())
    torch.testing.assert_close(
        gradients(compiled(x), parameters), gradients(model(x), parameters), rtol=1e-4, atol=1e-4
    )
    with torch.no_grad():
        torch.testing.assert_close(compiled.eval()(x), model(x))


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_recurrent_cells(kind):
    cell = kind(4, 6)

    def unrolled(steps):
        state = None
        for x in steps:
            state = cell(x, state)
        return state

    steps, parameters = torch.randn(3, 2, 4), list(cell.parameters())
    found, expected = torch.compile(unrolled, backend="warmfuse_strict", fullgraph=True)(steps), unrolled(steps)
    torch.testing.assert_close([found, gradients(found, parameters)], [expected, gradients(expected, parameters)])


def saved_bytes(function, *args):
    before = wf.stats().saved_bytes
    result = torch.compile(function, backend="warmfuse_strict", fullgraph=True)(*args)
    assert result.requires_grad
    return wf.stats().saved_bytes - before


def written_out(q, k, v):
    scores = (q @ k.transpose(-2, -1) / 2).masked_fill(torch.ones(256, 256, dtype=torch.bool).triu(1), -torch.inf)
    return nn.functional.dropout(scores.softmax(-1), 0.1) @ v


def by_name(q, k, v):
    return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=0.1)


@pytest.mark.parametrize("attention", [by_name, written_out])
def test_attention_is_fused_and_so_saves_no_scores(attention):
    q, k, v = (torch.randn(2, 2, 256, 4, requires_grad=True) for _ in range(3))
    assert saved_bytes(attention, q, k, v) < 256 * 256 * 4  # Less than those of one head.


@pytest.mark.parametrize("spoilt", range(3))
def test_a_mask_hides_no_nan_as_in_eager_mode(spoilt):
    qkv = [torch.randn(1, 2, 70, 4) for _ in range(3)]
    qkv[spoilt][0, 1, -1, 0] = torch.nan
    mask = (torch.arange(70) < 10).expand(70, 70)
    attend = nn.functional.scaled_dot_product_attention
    assert_matches_eager(lambda *args: attend(*args, mask), *(each.requires_grad_() for each in qkv))


def test_the_gradient_of_addmms_weight_is_not_copied():
    x, weight, bias = torch.randn(5, 8), torch.randn(8, 6, requires_grad=True), torch.randn(6)
    loss, before = strict(torch.addmm)(bias, x, weight).square().sum(), wf.stats().launches
    loss.backward()
    assert wf.stats().launches - before == 1


def test_a_tied_embedding_needs_no_second_table_for_its_gradient():
    def tied(table, tokens):
        return nn.functional.linear(nn.functional.embedding(tokens, table).tanh(), table)

    table, tokens = torch.randn(50, 8, requires_grad=True), torch.tensor([3, 49, 3])
    loss, before = assert_matches_eager(tied, table, tokens)(table, tokens).square().sum(), wf.stats().launches
    loss.backward()
    assert wf.stats().launches - before == 3  # Two matmuls and the scatter: nothing fills a table with zeros.


def test_a_function_that_goes_on_from_the_op_of_its_name():
    x, target, weight = torch.randn(3, 4, requires_grad=True), torch.randn(3, 4), torch.rand(3, 4)
    assert_matches_eager(lambda x: nn.functional.huber_loss(x, target, weight=weight), x)


def test_a_feedforward_block_is_fused_and_so_saves_one_hidden_tensor():
    block = nn.Sequential(nn.Linear(8, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 8))
    assert saved_bytes(block, torch.randn(2, 50, 8)) == 100 * 256 * 4
