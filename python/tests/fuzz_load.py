"""Mutates PyTorch's files, and checks how `load` takes them: fuzz_load.py [ROUNDS [SEED]]. The tests run a few rounds.

Most changes are to a pickle's opcodes, as changes to its bytes seldom get past the zip's checksum.
"""

import collections
import io
import pickle
import pickletools
import random
import resource
import sys
import time
import zipfile

import torch
import warmfuse as wf

NUMBERS = [-1, 0, 1, 2, 3, 9, 4000, 2**20, 2**28, 2**31, 2**40, 2**63, -(2**63), 10**30]
OTHERS = [None, True, 0.5, float("nan"), "", "0", "cuda:1", "\x1b[2J\n", "a" * 3000, b"\xff", (), [], {}]
NAMES = [
    f"{module}\n{name}\n".encode()
    for module, names in {
        "torch": ["Size", "device", "int64", "ByteStorage", "ShortStorage", "\x1b" * 3000],
        "torch._utils": ["_rebuild_tensor_v2", "_rebuild_parameter"],
        "collections": ["OrderedDict", "Counter"],
        "builtins": ["set", "complex", "\x1b" * 3000],
        "_codecs": ["encode"],
    }.items()
    for name in names
]


def seeds():
    """Each file as the pieces that it is made of. A zip's have names."""
    x = torch.arange(12.0).view(3, 4)
    weight = torch.nn.Parameter(x[0])
    weight.note = 1
    for saved in (
        [x.t(), x[1:, ::2], x[:1].expand(2, 4)],
        collections.OrderedDict(w=weight, n=torch.tensor([-3], dtype=torch.int16), b=torch.tensor(True)),
        {"kinds": (torch.float16, torch.device("cpu"), x.shape), 1j: {3}, b"\xff": collections.Counter("ab")},
    ):
        torch.save(saved, file := io.BytesIO())
        with zipfile.ZipFile(file) as archive:
            yield {name: archive.read(name) for name in archive.namelist()}
        torch.save(saved, file := io.BytesIO(), _use_new_zipfile_serialization=False)
        file.seek(0)
        yield {f"{part}.pkl": read_pickle(file) for part in range(5)} | {"elements": file.read()}


def read_pickle(file):
    start = file.tell()
    collections.deque(pickletools.genops(file), 0)
    return file.getvalue()[start : file.tell()]


def opcodes(value):
    return pickletools.optimize(pickle.dumps(value, 2))[2:-1]


def mutated_pickle(text, rng):
    starts = [start for _, _, start in pickletools.genops(text)]
    steps = [text[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
    for _ in range(rng.randint(1, 3)):
        numbers = [i for i, step in enumerate(steps) if step[:1] == pickle.BININT1]
        at = rng.choice(numbers) if numbers and rng.random() < 0.5 else rng.randrange(len(steps))
        name = pickle.GLOBAL + rng.choice(NAMES)
        known = pickle.BINGET + bytes([rng.randrange(30)])
        call = name + pickle.MARK + known + rng.choice([b"", pickle.NEWFALSE + pickle.NONE]) + pickle.TUPLE
        steps[at] = rng.choice(
            [
                *(opcodes(rng.choice(NUMBERS)) for _ in range(4)),
                *(opcodes(rng.choice(OTHERS)), known, name, rng.choice(steps), rng.randbytes(1), b""),
                steps[at] + rng.choice(steps),
                steps[at] + call + pickle.REDUCE + pickle.POP,
                call + pickle.REDUCE + pickle.POP + steps[at],
            ]
        )
    return b"".join(steps)


def damaged(data, rng):
    at = rng.randrange(len(data))
    return data[:at] + rng.choice([b"", rng.randbytes(1) + data[at + 1 :], b"\xff" * 4 + data[at + 4 :]])


def mutated(parts, rng):
    parts, how = dict(parts), rng.randrange(8)
    if how == 1:
        name = rng.choice(list(parts))
        parts[name] = damaged(parts[name] or b"0", rng)
    elif how > 1:
        pickles = [name for name in parts if name.endswith(".pkl")]
        name = rng.choices(pickles, [len(parts[name]) for name in pickles])[0]
        parts[name] = mutated_pickle(parts[name], rng)
    return damaged(joined(parts), rng) if how == 0 else joined(parts)


def joined(parts):
    if "elements" in parts:
        return b"".join(parts.values())
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in parts.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    return file.getvalue()


def accepts(data):
    """A refusal must be one short line that names the file."""
    try:
        wf.load(io.BytesIO(data))
    except (wf.Error, pickle.UnpicklingError) as error:
        message = str(error)
        assert message.startswith("load: the file") and message.isprintable() and len(message) < 2000, message[:300]
        return False
    return True


def inputs(rounds, seed):
    rng, files = random.Random(seed), list(seeds())
    assert all(accepts(joined(parts)) for parts in files)
    return (mutated(rng.choice(files), rng) for _ in range(rounds))


def main(rounds=100_000, seed=0):
    """Each input also has 5 seconds, and may raise the process's peak by 512 MiB."""
    verdicts = collections.Counter()
    for data in inputs(rounds, seed):
        start, peak = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        try:
            verdicts[accepts(data)] += 1
            assert time.process_time() < start + 5, "too slow"
            assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < peak + (512 << 10), "too much memory"
        except BaseException:
            print(f"Input {verdicts.total()}: {data!r}", file=sys.stderr)
            raise
    print(f"{verdicts[True]} accepted, {verdicts[False]} refused")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
