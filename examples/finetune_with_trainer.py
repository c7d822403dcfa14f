#!/usr/bin/env python3
"""Fine-tunes a pretrained language model on the paragraphs of a text file, with Hugging Face's Trainer.

It trains once with warmfuse and once with PyTorch's eager mode, and compares the losses. Dropout is off, as the two
would draw different numbers. It needs PyTorch, transformers and accelerate.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers as hf


def pad(examples: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
    """A batch as long as its longest text. The padding is masked, and has no loss."""
    texts = [torch.tensor(example["input_ids"]) for example in examples]
    labels = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=-100)
    return dict(input_ids=labels.clamp_min(0), attention_mask=(labels >= 0).long(), labels=labels)


def train(model: Any, texts: list[list[int]], backend: str | None, steps: int, batch: int) -> tuple[list[float], float]:
    """Returns the loss of each step, and the seconds that all took."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    if backend:
        model.compile(backend=backend)  # This line is all that warmfuse needs.
    with tempfile.TemporaryDirectory() as folder:
        arguments = hf.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=batch,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = hf.Trainer(model, arguments, pad, [dict(input_ids=text) for text in texts])
        trainer.remove_callback(hf.PrinterCallback)
        seconds = trainer.train().metrics["train_runtime"]
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("text", type=Path, help="a file in UTF-8, with an empty line between paragraphs")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--steps", type=int, default=50, help="how many to take")
    parser.add_argument("--batch", type=int, default=4, help="paragraphs in a step")
    parser.add_argument("--length", type=int, default=64, help="the tokens after which a paragraph is cut off")
    args = parser.parse_args()

    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")
    paragraphs = [each for each in text.split("\n\n") if each.strip()]
    tokenize = hf.AutoTokenizer.from_pretrained(args.model)
    tokens = (tokenize(each, truncation=True, max_length=args.length) for each in paragraphs[: args.steps * args.batch])
    texts = [each["input_ids"] for each in tokens if len(each["input_ids"]) > 1]
    if not texts:
        parser.error(f"{args.text} has no paragraph of two tokens or more")

    (ours, our_time), (theirs, their_time) = (
        train(hf.AutoModelForCausalLM.from_pretrained(args.model), texts, backend, args.steps, args.batch)
        for backend in ("warmfuse", None)
    )
    print("step  warmfuse     eager")
    for step, (one, other) in enumerate(zip(ours, theirs, strict=True), 1):
        print(f"{step:4}  {one:8.5f}  {other:8.5f}")
    differences = [abs(one / other - 1) for one, other in zip(ours, theirs, strict=True)]
    print(f"The losses differ by at most {max(differences):.1e} of their size.")
    print(f"warmfuse took {our_time:.1f} s, compiling included, and eager mode {their_time:.1f} s.")
    return 0 if all(difference < 1e-3 for difference in differences) else 1


if __name__ == "__main__":
    sys.exit(main())
