"""A vocabulary head with its loss, at the least size that is cut into chunks."""

import json

import pytest
import torch
import warmfuse as wf

BATCH, TIME, WIDTH, CLASSES = 7, 111, 16, 11_000
ROWS = BATCH * TIME  # Four chunks, of which the last is short.
LOGITS_BYTES = 4 * ROWS * CLASSES


def data(m, spoil=None):
    """Two in three labels are ignored, so that whole chunks are."""
    generator = torch.Generator().manual_seed(0)
    x, w, b = (torch.randn(shape, generator=generator) for shape in [(ROWS, WIDTH), (CLASSES, WIDTH), (CLASSES,)])
    tokens = torch.randint(CLASSES, (ROWS,), generator=generator)
    values = {"x": x, "w": w / 4, "b": b, "tokens": tokens, "labels": tokens.where(torch.arange(ROWS) % 3 == 1, -100)}
    values["scales"] = torch.rand(CLASSES, generator=generator)
    if spoil:
        spoil(values)
    if m is wf:
        values = {name: wf.tensor(value.numpy()) for name, value in values.items()}
    return {name: value.requires_grad_(name in ("x", "w", "b")) for name, value in values.items()}


def plain(m, x, w, labels, **_):
    return m.nn.functional.cross_entropy(m.nn.functional.linear(x, w), labels)


def with_every_option(m, x, w, b, labels, scales, **_):
    return m.nn.functional.linear_cross_entropy(x, w, labels, linear_bias=b, weight=scales, label_smoothing=0.2)


def tied_and_shifted(m, x, w, b, tokens, labels, **_):
    logits = m.nn.functional.linear((m.nn.functional.embedding(tokens, w) + x).view(BATCH, TIME, WIDTH), w, b)
    targets = labels.view(BATCH, TIME)[:, 1:].flatten()
    return m.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), targets, reduction="sum")


def for_each_row(m, x, w, labels, scales, **_):
    return m.nn.functional.cross_entropy(x @ w.T.contiguous(), labels, reduction="none") * scales[:ROWS]


def by_hand(m, x, w, tokens, **_):
    """With capped logits, a padded vocabulary, and a loss that favours hard rows."""
    logits = m.tanh(x @ w.T / 30)[:, :-8] * 30
    picked = logits.log_softmax(-1).gather(1, tokens[:, None] % 100)
    return (-picked * (1 - picked.exp())).mean()


def by_sequence(m, x, w, labels, **_):
    """Each row's gradient depends on other rows' losses."""
    losses = m.nn.functional.cross_entropy(x @ w.T, labels, reduction="none")
    return (losses.view(BATCH, TIME).mean(1) ** 2).sum()


LOSSES = [plain, with_every_option, tied_and_shifted, for_each_row, by_hand, by_sequence]


def gradients(m, loss, values, scale=3.0):
    wanted = [values[name] for name in ("x", "w", "b")]
    found = m.autograd.grad((loss * scale).sum(), wanted, allow_unused=True)
    return [loss.detach(), *(gradient for gradient in found if gradient is not None)]


def run(loss, values, whole_step, **options):
    """The results, and the most bytes that a core or its backward node took."""
    if whole_step:
        function = wf.jit(lambda: gradients(wf, loss(wf, **values), values), **options)
        results, saved = function(), 0
    else:
        function = wf.jit(lambda: loss(wf, **values), **options)
        result = function()
        saved = function.stats().saved_bytes
        results = gradients(wf, result, values)
    return results, max(saved, function.stats().workspace_bytes)


def test_one_mask_on_two_slices_hides_only_the_rows_that_both_drop():
    def loss(m, x, w, labels, **_):
        scores = m.nn.functional.linear(x, w).view(BATCH, TIME, CLASSES).log_softmax(-1)
        hidden, zeros = labels.view(BATCH, TIME)[:, 1:] < 0, m.zeros(BATCH, TIME - 1)
        return (m.where(hidden, zeros, scores[:, :-1].mean(-1)) + m.where(hidden, zeros, scores[:, 1:].mean(-1))).sum()

    values = data(wf)
    assert_close(run(loss, values, whole_step=True)[0], gradients(wf, loss(wf, **values), values))


def assert_close(actual, expected, tolerance=1e-5):
    for a, e in zip(actual, expected, strict=True):
        a, e = torch.from_dlpack(a.float()), torch.from_dlpack(e.float())
        largest = e.nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(a, e, rtol=0, atol=tolerance * largest, equal_nan=True)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_head_gives_pytorchs_results_and_never_holds_its_logits(loss):
    reference = data(torch)
    expected = gradients(torch, loss(torch, **reference), reference)
    for whole_step in (True, False):
        results, memory = run(loss, data(wf), whole_step)
        assert_close(results, expected)
        assert memory < (6.1 if loss is by_hand else 1.2) * LOGITS_BYTES / 4  # So many values of a chunk's size.


@pytest.mark.parametrize(("dtype", "tolerance"), [(wf.bfloat16, 2e-2), (wf.float16, 2e-3)])
@pytest.mark.parametrize("whole_step", [True, False])
def test_under_autocast(dtype, tolerance, whole_step):
    def loss(m, **values):
        with wf.autocast("cpu", dtype):
            return with_every_option(m, **values) * 1000

    expected, _ = run(loss, data(wf), whole_step, disable_passes=["fuse_heads", "chunk_logits"])
    results, memory = run(loss, data(wf), whole_step)
    assert_close(results, expected, tolerance)
    assert memory < 0.9 * LOGITS_BYTES


@pytest.mark.parametrize(
    "spoil",
    [
        lambda v: v["x"][0].fill_(torch.nan),
        lambda v: v["x"][3].fill_(3e38),
        lambda v: v["x"][TIME - 1, :1].fill_(torch.inf),
        lambda v: v["w"][5, :1].fill_(torch.inf),
        lambda v: v["b"][:1].fill_(torch.nan),
        lambda v: v["b"][:1].fill_(-torch.inf),
        lambda v: v["scales"][:1].fill_(torch.inf),
        lambda v: v["labels"].fill_(-100),
    ],
)
def test_ignored_rows_spread_nan_as_they_do_eagerly(spoil):
    for loss in (with_every_option, tied_and_shifted):
        expected, _ = run(loss, data(wf, spoil), True, disable_passes=["fuse_heads", "chunk_logits"])
        for whole_step in (True, False):
            assert_close(run(loss, data(wf, spoil), whole_step)[0], expected)


def test_ignored_rows_are_not_multiplied_and_a_scalar_loss_needs_one_forward(tmp_path):
    values = data(wf)
    before = wf.stats().matmul_launches
    with wf.Profiler(tmp_path / "trace.json"):
        wf.nn.functional.linear_cross_entropy(values["x"], values["w"], values["labels"]).backward()
    assert wf.stats().matmul_launches - before == 4 * 3
    trace = json.loads((tmp_path / "trace.json").read_text())
    events = trace if isinstance(trace, list) else trace["traceEvents"]
    # Of the second chunk, whose live rows are the last 64.
    assert sum(event.get("args", {}).get("skipped flops", 0) for event in events) >= 2 * 100 * WIDTH * CLASSES


@pytest.mark.parametrize("spoil", [None, lambda v: v["x"][1, :1].fill_(torch.nan)])
def test_second_derivatives(spoil):
    def curvature(m):
        values = data(m, spoil)
        loss = m.nn.functional.linear_cross_entropy(values["x"], values["w"], values["labels"])
        (slope,) = m.autograd.grad(loss, [values["x"]], create_graph=True)
        return gradients(m, slope.square().sum(), values)

    assert_close(curvature(wf), curvature(torch))


def test_logits_that_are_read_are_whole_and_are_all_that_is_saved():
    values = data(wf)

    @wf.jit
    def forward():
        logits = values["x"] @ values["w"].T
        return logits, wf.nn.functional.cross_entropy(logits, values["labels"])

    logits, loss = forward()
    assert forward.stats().saved_bytes < 1.1 * LOGITS_BYTES
    assert forward.stats().workspace_bytes < 0.1 * LOGITS_BYTES
    reference = data(torch)
    expected = [(reference["x"] @ reference["w"].T).detach(), *gradients(torch, plain(torch, **reference), reference)]
    assert_close([logits.detach(), *gradients(wf, loss, values)], expected)
