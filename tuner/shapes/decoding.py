"""Turn a stream of bytes into blocks of clean text, however it was saved."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from typing import IO, Any

BLOCK_BYTES = 2**18

_GZIP_MARK = b"\x1f\x8b"
# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
# Without a mark, UTF-16 shows as a zero beside each ASCII character.
_WIDE_ENCODINGS = {
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32",
    rb"\xff\xfe|\xfe\xff": "utf-16",
    rb"([^\0]\0){4}": "utf-16-le",
    rb"(\0[^\0]){4}": "utf-16-be",
}
_INVISIBLE_CHARACTER = re.compile("[\ufeff\u200b\u200e\u200f\u2060]")
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,32}[A-Za-z]")
# A block may end within a line ending, a colour, or the marks with which DOS ends a file.
_UNFINISHED = re.compile(r"\r?(\x1b(\[[0-9;]{0,32})?|\x1a*)\Z")
_LONGEST_UNFINISHED = 256
_AS_WINDOWS = "tuner.cp1252"


def _as_windows(error: Any) -> tuple[str, int]:
    # Every name and value that we read is ASCII, so a wrong guess can spoil only notes, or cause an error.
    return error.object[error.start : error.end].decode("cp1252", errors="replace"), error.end


codecs.register_error(_AS_WINDOWS, _as_windows)


class _Rewound(io.RawIOBase):
    """A pipe cannot seek, so what was read from it is put back in front."""

    def __init__(self, start: bytes, rest: IO[bytes]) -> None:
        self._start, self._rest = io.BytesIO(start), rest

    def read(self, size: int = -1) -> bytes:
        return self._start.read(size) or self._rest.read(size)


def text_blocks(stream: IO[Any]) -> Iterator[str]:
    """With `\\n` for every line ending, and without colours and invisible characters."""
    held = ""
    for decoded in _decoded(stream):
        text = held + decoded
        unfinished = _UNFINISHED.search(text, max(len(text) - _LONGEST_UNFINISHED, 0))
        end = unfinished.start() if unfinished else len(text)
        held = text[end:]
        yield _cleaned(text[:end])
    yield _cleaned(held.rstrip("\x1a"))


def _decoded(stream: IO[Any]) -> Iterator[str]:
    data = stream.read(BLOCK_BYTES)
    if isinstance(data, str):
        yield data
        yield from iter(lambda: stream.read(BLOCK_BYTES), "")
        return
    source: IO[Any] | gzip.GzipFile = stream
    if data.startswith(_GZIP_MARK):
        source = gzip.GzipFile(fileobj=_Rewound(data, stream), mode="rb")
        data = source.read(BLOCK_BYTES)
    wide = next((name for start, name in _WIDE_ENCODINGS.items() if re.match(start, data)), None)
    decoder = codecs.getincrementaldecoder(wide or "utf-8")("replace" if wide else _AS_WINDOWS)
    # Only the last read is short. Another would make a terminal wait for a second end of input.
    while len(data) == BLOCK_BYTES:
        yield decoder.decode(data)
        data = source.read(BLOCK_BYTES)
    yield decoder.decode(data, final=True)


def _cleaned(text: str) -> str:
    if not text.isascii():
        text = _INVISIBLE_CHARACTER.sub("", text)
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
