"""Runs a model's tokenizer.json for warmfuse-finetune, which starts this script and talks to it.

Each message is a line with a word and a length, and then that many bytes. Tokens travel as 32-bit integers.
"""

import re
import sys
from array import array
from collections.abc import Iterator
from pathlib import Path

# The tokenizer takes some 200 bytes of memory for each character that it holds.
PIECE = 1 << 19
# Chinese and Japanese have no spaces, but commas and full stops of their own.
WORD_END = re.compile(r"(?<=\w)[\s\u3001\u3002\uff0c]")
# A model must not be able to send commands to the terminal.
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def send(word: str, body: bytes) -> None:
    sys.stdout.buffer.write(f"{word} {len(body)}\n".encode() + body)
    sys.stdout.buffer.flush()


def as_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} has the byte {data[error.start]:#x}; save the text as UTF-8") from None


def pieces(text: str) -> Iterator[str]:
    start = 0
    while cut := WORD_END.search(text, start + PIECE):
        yield text[start : cut.start()]
        start = cut.start()
    yield text[start:]


def serve(path: Path) -> None:
    from tokenizers import Tokenizer
    from tokenizers.decoders import DecodeStream

    tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    send("ok", b"")
    stream = DecodeStream(skip_special_tokens=True)

    def decode(token: int) -> str:
        nonlocal stream
        try:
            return stream.step(tokenizer, token) or ""
        except Exception:  # A stray byte has spoilt a character that was given out already.
            stream = DecodeStream(skip_special_tokens=True)
            return "\N{REPLACEMENT CHARACTER}" + (stream.step(tokenizer, token) or "")

    while line := sys.stdin.buffer.readline():
        word, length = line.decode().split()
        body = sys.stdin.buffer.read(int(length))
        if word == "decode":
            text = "".join(map(decode, array("i", body)))
            send("ok", CONTROL.sub("?", text).encode())
            continue
        tokens = array("i")
        for piece in pieces(as_text(body)):
            tokens.extend(tokenizer.encode(piece, add_special_tokens=word == "prompt" and not tokens).ids)
        send("ok", tokens.tobytes())


if __name__ == "__main__":
    try:
        serve(Path(sys.argv[1]))
    except ConnectionError:  # The command has ended.
        pass
    except ImportError as error:
        send("error", f"{sys.executable}: {error}; run `pip install tokenizers`, or give another --python".encode())
    except Exception as error:  # The tokenizers package raises nothing narrower.
        send("error", str(error).encode())
