"""Fine-tunes Hugging Face's models under warmfuse_strict beside eager PyTorch, and compares losses and gradients.

Run as a script, it downloads distilgpt2 and DistilBERT. test_models.py uses small random ones.
"""

import copy

import torch
import transformers

SENTENCES = [
    "The kettle had boiled twice before anyone remembered the tea.",
    "A compiler turns what you meant into what you wrote, only faster.",
    "Rain again.",
    "She counted the steps to the lighthouse every morning, and got a different number on most of them.",
    "Nobody reads the manual until the second attempt has failed as well.",
    "The last train leaves at nine.",
    "He planted beans along the fence, where the sun stays longest in the autumn.",
    "Two cores are not many.",
]


def small_llama(**options):
    sizes = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4, vocab_size=100)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | dict(num_key_value_heads=2) | options))


def in_float64(model):
    """Hugging Face's loss for language models would round the logits to float32 first."""

    def next_token_loss(logits, labels, **_):
        return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    model.loss_function = next_token_loss
    return model.double()


def compare_finetuning(model, batches, lr, reference=lambda model: model):
    """Trains two copies with SGD, and returns the worst differences: of a loss, relative to it, and of a gradient,
    relative to the largest element of that gradient or a thousandth of the largest of all."""
    model.eval()  # No dropout.
    ours, theirs = copy.deepcopy(model), reference(copy.deepcopy(model))
    compiled = torch.compile(ours, backend="warmfuse_strict")
    optimizers = [torch.optim.SGD(each.parameters(), lr=lr) for each in (ours, theirs)]
    worst_loss = worst_gradient = 0.0
    for batch in batches:
        losses = [each(**batch).loss for each in (compiled, theirs)]
        for loss in losses:
            loss.backward()
        assert losses[0].isfinite()
        worst_loss = max(worst_loss, abs(losses[0].item() / losses[1].item() - 1))
        # Some gradients, such as that of the keys' bias, are zero but for rounding.
        floor = max(each.grad.abs().max() for each in theirs.parameters()) / 1000
        for found, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
            assert found.grad.isfinite().all()
            error = (found.grad - expected.grad).abs().max() / expected.grad.abs().max().clamp(floor)
            worst_gradient = max(worst_gradient, error.item())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return worst_loss, worst_gradient


def text_batches(name):
    """Padded batches of changing length."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    for start in range(len(SENTENCES) - 2):
        batch = tokenizer(SENTENCES[start : start + 3], padding=True, return_tensors="pt")
        tokens, mask = batch["input_ids"], batch["attention_mask"]
        yield dict(input_ids=tokens, attention_mask=mask, labels=tokens.masked_fill(mask == 0, -100))


def main():
    torch.manual_seed(0)
    gpt, bert = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased"
    llama = dict(hidden_size=256, intermediate_size=688, num_hidden_layers=4, num_attention_heads=8, vocab_size=50257)
    for name, make, tokenizer in [
        (gpt, lambda: transformers.AutoModelForCausalLM.from_pretrained(gpt), gpt),
        (bert, lambda: transformers.AutoModelForMaskedLM.from_pretrained(bert), bert),
        ("Llama, from its config", lambda: small_llama(**llama), gpt),
    ]:
        torch._dynamo.reset()
        model, batches = make(), list(text_batches(tokenizer))
        plain = compare_finetuning(model, batches, lr=1e-4)
        exact = compare_finetuning(model, batches, lr=1e-4, reference=in_float64)
        for dtype, (loss, gradient) in dict(float32=plain, float64=exact).items():
            print(f"{name}, against {dtype}: losses differ by {loss:.1e}, and gradients by {gradient:.1e}", flush=True)
        # PyTorch's float32 softmax over 50,000 words can cost its own gradients a thousandth, so those are no standard.
        assert plain[0] < 1e-4 and exact[0] < 1e-4 and exact[1] < 1e-3


if __name__ == "__main__":
    main()
