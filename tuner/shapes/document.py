"""The lines of a file, read as they are needed."""

import io
import sys
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

from tuner.errors import InputError
from tuner.shapes.decoding import text_blocks
from tuner.shapes.limits import MAX_LINE_CHARACTERS

HEAD_LINES = 1000

_TEXT_BYTES = bytes([*range(0x09, 0x0E), *range(0x20, 0x100)])
_BATCH_LINES = 2**17
_BATCH_CHARACTERS = 2**22


class Document:
    """Text that can be read once, by `lines` or by `text`, and the name that messages call it by.

    `head` holds the first lines, to tell the format by: at most `HEAD_LINES`, and about a mebibyte, so
    that the last of them may be cut short. Looking at it uses nothing up.
    """

    def __init__(self, name: str, blocks: Iterator[str]) -> None:
        self.name = name
        self.characters_read = 0
        self._blocks: Iterator[str] = self._checked(blocks)
        self.head = self.first_lines(MAX_LINE_CHARACTERS)

    def first_lines(self, characters: int) -> list[str]:
        """As `head`, but cut short only after about so many characters."""
        taken, size, endings = [], 0, 0
        for block in self._blocks:
            taken.append(block)
            size, endings = size + len(block), endings + block.count("\n")
            if size > characters or (size > MAX_LINE_CHARACTERS and endings >= HEAD_LINES):
                break
        self._blocks = chain(taken, self._blocks)
        return "".join(taken).split("\n", HEAD_LINES)[:HEAD_LINES]

    def locate(self, line: int, message: object) -> str:
        return f"{self.name}:{line}: {message}"

    def lines(self, longest: int = MAX_LINE_CHARACTERS) -> Iterator[tuple[int, str]]:
        """Each line's number, from 1, and its text without the ending."""
        return enumerate(chain.from_iterable(self._split_blocks(longest)), start=1)

    def text(self, most: int) -> str:
        """All of it, unless that is more than so many characters."""
        blocks, size = [], 0
        for block in self._blocks:
            blocks.append(block)
            if (size := size + len(block)) > most:
                cause = f"is over {most // 2**20} MiB, the limit for a file that is not read line by line"
                raise InputError(f"{self.name}: {cause}")
        return "".join(blocks)

    def _split_blocks(self, most: int) -> Iterator[list[str]]:
        unfinished: list[str] = []
        done = 0
        for block in self._blocks:
            *lines, last = block.split("\n")
            if lines:
                lines[0], unfinished = "".join([*unfinished, lines[0]]), []
            unfinished.append(last)
            if max(lengths := [*map(len, lines), sum(map(len, unfinished))]) > most:
                cause = f"the line is longer than the limit of {most:,} characters"
                raise InputError(self.locate(done + lengths.index(max(lengths)) + 1, cause))
            done += len(lines)
            yield lines
        yield ["".join(unfinished)] if any(unfinished) else []

    def _checked(self, blocks: Iterator[str]) -> Iterator[str]:
        line = 1
        try:
            for block in blocks:
                if control := block.encode(errors="replace").translate(None, _TEXT_BYTES):
                    line += block.count("\n", 0, block.index(chr(control[0])))
                    raise InputError(self.locate(line, "holds binary data, not text; save the list as CSV"))
                line += block.count("\n")
                self.characters_read += len(block)
                yield block
        except (OSError, EOFError, zlib.error) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"{self.name}: cannot be read: {cause}") from error


def read_file(name: str) -> Document:
    def blocks() -> Iterator[str]:
        with Path(name).open("rb") as stream:
            yield from text_blocks(stream)

    return Document(name, blocks())


def read_standard_input() -> Document:
    if sys.stdin is None:
        raise InputError("<stdin>: cannot be read: it is closed")
    # Notebooks and embedding programs replace stdin with a stream that has no bytes beneath it.
    stream: IO[Any] = getattr(sys.stdin, "buffer", sys.stdin)
    return Document("<stdin>", text_blocks(stream))


def decode(name: str, data: bytes) -> Document:
    return Document(name, text_blocks(io.BytesIO(data)))


def tally(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str, int]]:
    """Each text with the number of its first line and how often it came, so that it is parsed once.

    It counts in batches, which bound the memory and the wait for an error, so a text may come again.
    """
    seen: dict[str, list[int]] = {}
    characters, last = 0, _BATCH_LINES
    for number, text in lines:
        if entry := seen.get(text):
            entry[1] += 1
        else:
            seen[text] = [number, 1]
            characters += len(text)
        if number >= last or characters > _BATCH_CHARACTERS:
            yield from ((first, each, times) for each, (first, times) in seen.items())
            seen, characters, last = {}, 0, number + _BATCH_LINES
    yield from ((first, each, times) for each, (first, times) in seen.items())
