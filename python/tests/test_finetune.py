"""The command warmfuse-finetune against transformers, on tiny made-up models."""

import contextlib
import itertools
import json
import os
import random
import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).resolve().parents[2]
COMMAND = ROOT / "build/bin/warmfuse-finetune"
WORDS = ["the", "quick", "brown", "fox", "naïve", "日本語", "jumps,", "over.\n", "\x1b[2J"]
TEXT = " ".join(random.Random(0).choices(WORDS, k=400))
VOCAB, LENGTH = 272, 16
SHORT = ["--batch", 3, "--length", LENGTH, "--lr", 1e-3]

COMMON = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": None, "initializer_range": 0.2}
GPT2 = COMMON | {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}
LLAMA = COMMON | {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
}
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = STRETCH | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# The config, the dtype of the weights, and the size of a shard.
MODELS = {
    "gpt2": (GPT2, torch.float32, "1GB"),
    "gpt2-untied": (
        GPT2 | {"tie_word_embeddings": False, "scale_attn_by_inverse_layer_idx": True, "activation_function": "gelu"},
        torch.float16,
        "1GB",
    ),
    "llama3": (LLAMA | {"rope_scaling": LLAMA3, "rope_theta": 500.0, "pad_token_id": 221}, torch.bfloat16, "20KB"),
    "llama-biased": (
        LLAMA | {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"type": "linear", "factor": 2.0}},
        torch.float32,
        "1GB",
    ),
    "qwen2": (
        LLAMA | {"model_type": "qwen2", "tie_word_embeddings": True, "rope_scaling": STRETCH | {"rope_type": "yarn"}},
        torch.float32,
        "1GB",
    ),
    "mistral": (LLAMA | {"model_type": "mistral", "sliding_window": 32}, torch.float32, "1GB"),
}


@pytest.fixture(scope="module")
def tokenizer():
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator([TEXT], vocab_size=VOCAB, special_tokens=["<s>"], show_progress=False)
    return trained


@pytest.fixture(scope="module")
def models(tmp_path_factory, tokenizer):
    root = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    for name, (config, dtype, shard) in MODELS.items():
        config = json.loads(json.dumps(config))
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
        for parameter in model.parameters():  # Norms and biases too must differ from each other.
            parameter.data += 0.1 * torch.randn_like(parameter)
        model.to(dtype).save_pretrained(root / name, max_shard_size=shard)
        saved = json.loads(tokenizer.to_str())
        saved["truncation"] = {"max_length": 2, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
        (root / name / "tokenizer.json").write_text(json.dumps(saved))
    # As transformers 4 spelt it, and with the members that have defaults left out.
    (root / "llama3/config.json").write_text(json.dumps(MODELS["llama3"][0] | {"torch_dtype": "bfloat16"}))
    return root


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text(TEXT, encoding="utf-8")


def command(*arguments):
    return [COMMAND, arguments[0], "--python", sys.executable, *map(str, arguments[1:])]


def run(*arguments, status=0):
    done = subprocess.run(command(*arguments), capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def events(kind, output):
    return [event for event in map(json.loads, output.splitlines()) if event["event"] == kind]


def load(folder, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def loss_at(model, tokenizer, event):
    tokens = torch.tensor(tokenizer.encode(TEXT).ids)
    batch = torch.stack([tokens[start : start + LENGTH + 1] for start in event["starts"]])
    return model(batch, labels=batch).loss


def follow(model, tokenizer, output, trained, decay=0.0):
    """Takes the command's steps in PyTorch, and checks each loss."""
    groups = [
        {"params": [p for p in trained if p.dim() == rank], "weight_decay": decay * (rank - 1)} for rank in (1, 2)
    ]
    optimizer = torch.optim.AdamW(groups)
    steps = events("step", output)
    assert len(steps) == 4
    for step in steps:
        for group in optimizer.param_groups:
            group["lr"] = step["lr"]
        loss = loss_at(model, tokenizer, step)
        assert step["loss"] == pytest.approx(loss.item(), rel=2e-5)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    [held_out] = events("held_out", output)
    assert min(held_out["starts"]) > max(start for step in steps for start in step["starts"])
    for result in (model, load("run/final")):
        assert held_out["loss"] == pytest.approx(loss_at(result, tokenizer, held_out).item(), rel=2e-5)


@pytest.mark.parametrize("name", MODELS)
def test_training_follows_transformers_and_saves_what_that_loads(models, tokenizer, name):
    before = contents(models / name)
    options = ["--steps", 4, "--no-dropout", "--weight-decay", 0.5, "--json"]
    output = run("train", models / name, "text", "--out", "run", *SHORT, *options)
    model = load(models / name, dtype=torch.float32)
    follow(model, tokenizer, output, list(model.parameters()), decay=0.5)
    assert contents(models / name) == before
    assert contents("run/final")[Path("tokenizer.json")] == before[Path("tokenizer.json")]
    if name == "llama3":  # Its padding token is the space, which is in the text. That row only decays.
        saved = load("run/final").get_input_embeddings().weight
        torch.testing.assert_close(saved[221], model.get_input_embeddings().weight[221])


@pytest.mark.parametrize("name", ["gpt2", "llama3"])
def test_lora_trains_only_adapters_and_merges_them(models, tokenizer, name):
    options = ["train", models / name, "text", *SHORT, "--lora", 2, "--no-dropout", "--json"]
    # The first step leaves each A as it started, since each B is 0.
    run(*options, "--out", "first", "--steps", 1)
    start = load_file("first/final/adapter/adapter_model.safetensors")
    output = run(*options, "--out", "run", "--steps", 4)

    model, trained = load(models / name, dtype=torch.float32).requires_grad_(False), {}
    for key in [key for key in start if key.endswith("lora_A.weight")]:
        a = trained[key] = start[key].requires_grad_()
        b = trained[key.replace("_A", "_B")] = torch.zeros_like(start[key.replace("_A", "_B")]).requires_grad_()
        layer = model.get_submodule(key.removeprefix("base_model.model.").removesuffix(".lora_A.weight"))
        layer.register_forward_hook(lambda _, x, y, a=a, b=b: y + 2 * x[0] @ a.T @ b.T)
    assert len(trained) == 2 * 2 * (4 if name == "gpt2" else 7)
    follow(model, tokenizer, output, list(trained.values()))
    torch.testing.assert_close(load_file("run/final/adapter/adapter_model.safetensors"), trained, atol=2e-5, rtol=0)


@pytest.mark.parametrize(("name", "count"), [("gpt2", 50), ("llama3", 300)])  # The longer one outgrows its cache.
def test_greedy_generation_takes_transformers_likeliest_tokens(models, tokenizer, name, count):
    output = run("generate", models / name, "the naïve", "--tokens", count, "--temperature", 0, "--json")
    prompt, tokens = tokenizer.encode("the naïve").ids, [event["token"] for event in events("token", output)]
    assert len(tokens) == count
    logits = load(models / name, dtype=torch.float32)(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    torch.testing.assert_close(logits[range(count), tokens], logits.amax(1), atol=1e-4, rtol=0)


def test_sampling_keeps_to_the_top_k_and_the_seed_and_stops_at_the_end(models):
    def tokens(model, seed):
        output = run("generate", model, "--tokens", 40, "--top-k", 3, "--temperature", 5, "--seed", seed, "--json")
        return [event["token"] for event in events("token", output)]

    drawn = tokens(models / "gpt2", 1)
    logits = load(models / "gpt2")(torch.tensor([[0, *drawn]])).logits[0, :-1]
    assert set((logits > logits[range(40), drawn].unsqueeze(1)).sum(1).tolist()) == {0, 1, 2}
    assert tokens(models / "gpt2", 2) != drawn
    shutil.copytree(models / "gpt2", "model")
    Path("model/generation_config.json").write_text(json.dumps({"eos_token_id": [drawn[9]]}))
    assert tokens("model", 1) == drawn[: drawn.index(drawn[9]) + 1]


def test_bfloat16_stays_near_float32(models):
    options = ["train", models / "llama3", "text", *SHORT, "--steps", 1, "--json"]
    [single], [mixed] = (events("step", run(*options, "--dtype", dtype, "--out", dtype)) for dtype in ("f32", "bf16"))
    assert 0 < abs(mixed["loss"] - single["loss"]) < 0.05
    output = run("generate", models / "llama3", "--tokens", 20, "--temperature", 0, "--dtype", "bf16", "--json")
    tokens = [event["token"] for event in events("token", output)]
    logits = load(models / "llama3", dtype=torch.float32)(torch.tensor([[0, *tokens]])).logits[0, :-1]
    torch.testing.assert_close(logits[range(20), tokens], logits.amax(1), atol=0.2, rtol=0)


def test_generation_fills_the_context_and_goes_no_further(models, tokenizer):
    room = GPT2["n_positions"] - len(tokenizer.encode("the fox").ids)
    assert len(events("token", run("generate", models / "gpt2", "the fox", "--tokens", room, "--json"))) == room
    assert "at most 64 in all" in run("generate", models / "gpt2", "the fox", "--tokens", room + 1, status=1)


def test_generated_text_that_cannot_be_written_is_an_error(models):
    with open("/dev/full", "w") as full:
        done = subprocess.run(command("generate", models / "gpt2", "--tokens", 1), stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 1 and b"cannot write the text" in done.stderr


def test_generated_text_has_no_control_codes(models):
    assert run("generate", models / "gpt2", "日本語\x1b[2J", "--tokens", 1).startswith("日本語?[2J")


@pytest.mark.parametrize("options", [[], ["--lora", 2]])
def test_ctrl_c_saves_and_resuming_gives_the_bits_of_an_unbroken_run(models, options):
    shutil.copytree(models / "gpt2", "model")
    start = ["train", "model", "text", *SHORT, "--steps", 10**6, *options]
    with subprocess.Popen(command(*start, "--out", "run"), stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            assert any(b" to go" in line for line in itertools.islice(process.stdout, 3))
            assert "another run is using it" in run(*start, "--out", "run", status=1)
        finally:
            os.killpg(process.pid, signal.SIGINT)
            process.stdout.close()
    assert process.returncode == 128 + signal.SIGINT
    [save] = Path("run").iterdir()
    before, stop = contents(save), int(save.name.removeprefix("step-")) + 3
    run(*start, "--out", "unbroken", "--stop-at", stop)
    shutil.rmtree("model")
    Path("other").write_text(TEXT + " fox", encoding="utf-8")
    assert "another text" in run("resume", "run", "other", status=1)
    run("resume", "run", "--stop-at", stop)
    assert contents(f"run/step-{stop}") == contents(f"unbroken/step-{stop}")
    assert contents(save) == before


@contextlib.contextmanager
def held_in_first_step(model, *options, wrapper=()):
    """The report of so large a batch does not fit in the pipe, so the run waits until that is read."""
    start = command("train", model, "text", "--batch", 4000, "--length", 1, "--json", *options)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0, "pipesize": 4096}
    with subprocess.Popen([*wrapper, *start], **pipes) as process:
        try:
            assert any(b'"training"' in line for line in process.stdout) and process.stdout.read(1)
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("pause", "status", "saves"), [(0, 128 + signal.SIGINT, ["step-1"]), (1.1, -signal.SIGINT, [])]
)
def test_a_second_ctrl_c_ends_the_run_unless_it_is_an_echo_of_the_first(models, pause, status, saves):
    with held_in_first_step(models / "gpt2", "--out", "run", "--steps", 5) as process:
        process.send_signal(signal.SIGINT)
        assert any(b"saving after this step" in line for line in process.stderr)
        time.sleep(pause)
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert (process.returncode, os.listdir("run")) == (status, saves)


def test_a_save_waits_for_room_on_a_disk_that_has_filled_up(models):
    Path("disk").mkdir()
    wrapper = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m x disk && exec "$@"',
        "sh",
    ]
    if subprocess.run([*wrapper, "true"]).returncode != 0:
        pytest.skip("this process may not make a file system of its own")
    with held_in_first_step(models / "gpt2", "--out", "disk/run", "--steps", 1, wrapper=wrapper) as process:
        os.chdir(f"/proc/{process.pid}/cwd/disk")
        Path("other").write_bytes(bytes(1_000_000))
        process.stdout.readline()
        assert b"No space left on device" in process.stderr.readline()
        assert os.listdir("run") == []
        Path("other").unlink()
        process.communicate()
    assert process.returncode == 0 and os.listdir("run") == ["final"]
    assert load_file("run/final/model.safetensors").keys() == load_file(models / "gpt2/model.safetensors").keys()


def test_a_long_run_that_is_killed_resumes_from_a_save_that_nobody_asked_for(models):
    start = ["train", models / "gpt2", "text", "--batch", 1, "--length", 2, "--steps", 1000, "--json"]
    with subprocess.Popen(command(*start, "--out", "run"), stdout=subprocess.PIPE, pipesize=4096) as process:
        assert any(b'"saved"' in line for line in process.stdout)
        process.kill()
    assert os.listdir("run") == ["step-500"]
    Path("run/unfinished-1").mkdir()  # As a kill in the middle of a save leaves it.
    assert "name the folder that holds it" in run("resume", "run/step-500", status=1)
    run("resume", "run", "--save-every", 400)
    assert sorted(os.listdir("run")) == ["final", "step-500", "step-800", "unfinished-1"]
    run(*start, "--out", "unbroken", "--save-every", 0)
    assert os.listdir("unbroken") == ["final"]
    assert Path("run/final/model.safetensors").read_bytes() == Path("unbroken/final/model.safetensors").read_bytes()


def test_what_cannot_be_resumed_is_refused(models):
    Path("killed/unfinished-1").mkdir(parents=True)
    assert "it has no save" in run("resume", "killed", status=1)
    run("train", models / "gpt2", "text", "--out", "run", *SHORT, "--steps", 3, "--stop-at", 2)
    file = Path("run/step-2/recipe.json")
    recipe = json.loads(file.read_text())
    for change, cause in [
        ({"steps": 2}, "of step 2, and its recipe.json has 2 steps"),
        ({"batch": 10**9}, "batch is 1000000000, but it must be from 1 to 65536"),
        ({"lora": -1}, "lora is -1"),
        ({"lr": 0}, "lr is 0"),
        ({"dtype": "bfloat16"}, 'dtype is "bfloat16"'),
    ]:
        file.write_text(json.dumps(recipe | change))
        assert cause in run("resume", "run", status=1)


def test_adapters_are_saved_for_a_folder_whose_name_is_not_utf_8(models):
    model = shutil.copytree(models / "gpt2", os.fsdecode(b"caf\xe9"))
    run("train", model, "text", "--out", "run", *SHORT, "--steps", 1, "--lora", 2)
    config = json.loads(Path("run/final/adapter/adapter_config.json").read_bytes())
    assert config["base_model_name_or_path"].endswith("caf\N{REPLACEMENT CHARACTER}")


def test_a_save_that_fails_leaves_the_earlier_ones_whole(models):
    run("train", models / "gpt2", "text", "--out", "run", *SHORT, "--stop-at", 1)
    before = contents("run")
    # The model's file fits in this limit, and the checkpoint does not.
    limit = f"--fsize={len(before[Path('step-1/model.safetensors')])}"
    done = subprocess.run(["prlimit", limit, *command("resume", "run", "--stop-at", 2)], capture_output=True, text=True)
    assert done.returncode == 1 and "training.safetensors: File too large" in done.stderr
    assert os.listdir("run") == ["step-1"] and contents("run") == before


def test_a_run_needs_room_for_a_checkpoint_in_its_last_save_too(models):
    """Ctrl-C would write one. Each save then has the weights twice and two moments, in float32."""
    size = sum(tensor.numel() for tensor in load_file(models / "gpt2-untied/model.safetensors").values())
    assert 12 * size > 0.5e6  # One checkpoint less would show in whole megabytes.
    options = ["--steps", 10**9, "--save-every", 1]
    error = run("train", models / "gpt2-untied", "text", "--out", "run", *SHORT, *options, status=1)
    assert f"saves need {16 * size * 1000} MB" in error and "--save-every 0" in error


def test_nothing_is_overwritten(models):
    shutil.copytree(models / "gpt2", "model")
    run("train", "model", "text", "--out", "run", *SHORT, "--steps", 3, "--save-every", 2)
    assert sorted(os.listdir("run")) == ["final", "step-2"]
    Path("link").symlink_to("model")
    before = contents(".")
    for out in ["model", "link/", "link/new", "run/../model/new", "run", "run/final", "text", "text/new", "."]:
        assert f"cannot save to {out}" in run("train", "model", "text", "--out", out, *SHORT, status=1)
    assert "has finished" in run("resume", "run", status=1)
    assert contents(".") == before
    assert not Path("model/new").exists()


@pytest.mark.parametrize("line", ["The quick fox.\n", "日本語の文章です。\n"], ids=["english", "japanese"])
def test_a_long_text_is_tokenized_in_pieces_that_cut_no_word(line):
    script = runpy.run_path(ROOT / "examples/finetune/tokens.py")
    text = line * (3 * script["PIECE"] // len(line))
    pieces = list(script["pieces"](text))
    assert "".join(pieces) == text and max(map(len, pieces)) < script["PIECE"] + len(line)
    assert not any(piece[0].isalpha() for piece in pieces[1:])


def test_a_text_saved_on_windows_reads_as_the_clean_one(models):
    Path("windows").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    for name in ("text", "windows"):
        run("train", models / "gpt2", name, "--out", f"{name}-run", *SHORT, "--steps", 1)
    assert len({json.loads(path.read_text())["fingerprint"] for path in Path().glob("*/final/recipe.json")}) == 1


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (TEXT.encode("utf-16"), "UTF-16"),
        ("\ncafé".encode("cp1252") * 50, "line 2 has the byte 0xe9"),
        (b"", "is empty"),
        (b"the fox", "too short"),
    ],
    ids=["utf-16", "cp1252", "empty", "short"],
)
def test_an_unusable_text_is_refused(models, data, cause):
    Path("text").write_bytes(data)
    assert cause in run("train", models / "gpt2", "text", "--out", "run", *SHORT, status=1)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gemma"}, 'model_type is "gemma"'),
        ({"hidden_act": "mish"}, 'hidden_act is "mish"'),
        ({"rope_scaling": {"rope_type": "longrope"}}, 'rope_scaling.rope_type is "longrope"'),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"sliding_window": 8}, "at most 8 tokens"),
        ({"num_hidden_layers": 1}, "has the tensor model.layers.1."),
        ({"num_hidden_layers": 10**9}, "lacks the tensor model.layers.2."),
        ({"intermediate_size": 40}, "is [48, 32], but config.json asks for [40, 32]"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(models, change, cause):
    shutil.copytree(models / "llama3", "model")
    Path("model/config.json").write_text(json.dumps(MODELS["llama3"][0] | change))
    assert cause in run("train", "model", "text", "--out", "run", *SHORT, status=1)


def test_weights_as_the_first_gpt2_has_them_and_a_run_that_diverges(models):
    shutil.copytree(models / "gpt2", "model")
    weights = {name.removeprefix("transformer."): value for name, value in load_file("model/model.safetensors").items()}
    weights |= {"h.0.attn.bias": torch.ones(1, 1, 64, 64), "lm_head.weight": weights["wte.weight"].clone()}
    save_file(weights, "model/model.safetensors")
    for model, out in [("model", "old"), (models / "gpt2", "new")]:
        run("train", model, "text", "--out", out, *SHORT, "--steps", 2)
    assert Path("old/final/model.safetensors").read_bytes() == Path("new/final/model.safetensors").read_bytes()

    save_file(weights | {"ln_f.bias": torch.full((32,), torch.nan)}, "model/model.safetensors")
    assert "step 1 has a loss or a gradient that is not finite" in run(
        "train", "model", "text", "--out", "run", *SHORT, status=1
    )
    assert os.listdir("run") == []
