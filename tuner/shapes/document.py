"""Get lines of text from a file, however it was saved."""

import codecs
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from tuner.errors import InputError

# Millions of rows, yet little enough to refuse a weights file or an endless pipe before memory runs out.
MAX_BYTES = 64 * 2**20

# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f]")
_INVISIBLE_CHARACTER = re.compile("[\ufeff\u200b\u200e\u200f\u2060]")
_DOS_END_OF_FILE = "\x1a"


@dataclass(frozen=True)
class Document:
    """Text, and the name that messages call it by. Line number `i` is `lines[i - 1]`."""

    name: str
    lines: list[str]

    def locate(self, line: int, message: object) -> str:
        return f"{self.name}:{line}: {message}"


def read_file(name: str) -> Document:
    try:
        with Path(name).open("rb") as stream:
            return decode(name, stream.read(MAX_BYTES + 1))
    except OSError as error:
        raise InputError(f"{name}: cannot be read: {error.strerror}") from error


def read_standard_input() -> Document:
    if sys.stdin is None:
        raise InputError("<stdin>: cannot be read: it is closed")
    # Notebooks and embedding programs replace stdin with a stream that has no bytes beneath it.
    data = getattr(sys.stdin, "buffer", sys.stdin).read(MAX_BYTES + 1)
    return decode("<stdin>", data.encode() if isinstance(data, str) else data)


def decode(name: str, data: bytes) -> Document:
    if len(data) > MAX_BYTES:
        raise InputError(f"{name}: is over {MAX_BYTES // 2**20} MiB, the limit for a shape list")
    text = _text(data).rstrip(_DOS_END_OF_FILE)
    text = _INVISIBLE_CHARACTER.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
    if control := _CONTROL_CHARACTER.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise InputError(f"{name}:{line}: holds binary data, not text; save the list as CSV")
    return Document(name, text.split("\n"))


def _text(data: bytes) -> str:
    # Every name and value that we read is ASCII, so a wrong guess can spoil only notes, or cause an error.
    if encoding := _wide_encoding(data):
        return data.decode(encoding, errors="replace")
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        return data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")


def _wide_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as a zero beside each ASCII character.
    if re.match(rb"([^\0]\0){4}", data):
        return "utf-16-le"
    if re.match(rb"(\0[^\0]){4}", data):
        return "utf-16-be"
    return None
