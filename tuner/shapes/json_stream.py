"""The elements of a list in a JSON document that is too large to hold."""

from collections.abc import Iterable, Iterator
from typing import Any

from tuner.errors import InputError
from tuner.shapes.json_values import past_gap
from tuner.shapes.limits import MAX_JSON_CHARACTERS, MAX_OPEN_BRACKETS
from tuner.shapes.rows import BadRow

_PIECE_CHARACTERS = 2**13  # the parser's memory grows with the square of the nesting within one


def streamed_items(blocks: Iterable[str], path: str) -> Iterator[Any]:
    """The values at ijson's path, such as `events.item`. A fraction comes as a `Decimal`."""
    import ijson  # only a trace needs it

    file = _File(blocks)
    try:
        for value in ijson.items(file, path):
            file.has_given_a_value = True
            yield value
    except InputError:
        raise
    except (ijson.JSONError, ArithmeticError, ValueError) as error:
        cause = " ".join(str(error).partition("(right here)")[0].split())
        if "premature EOF" in cause:
            raise BadRow(file.line, "the JSON is cut short; its writer may have been stopped") from error
        raise BadRow(file.line, f"not valid JSON, here or a little below: {cause}") from error


class _File:
    """A document as the file that ijson reads. It holds what comes between two values to the limits."""

    def __init__(self, blocks: Iterable[str]) -> None:
        self.line, self.has_given_a_value = 1, False
        self._pieces = self._checked(blocks)

    def read(self, size: int) -> bytes:
        return next(self._pieces, "").encode() if size else b""

    def _checked(self, blocks: Iterable[str]) -> Iterator[str]:
        held = opened = 0
        for number, block in enumerate(blocks):
            for start in range(0 if number else past_gap(block, 0), len(block), _PIECE_CHARACTERS):
                yield (piece := block[start : start + _PIECE_CHARACTERS])
                self.line += piece.count("\n")
                if self.has_given_a_value:
                    held, opened, self.has_given_a_value = 0, 0, False
                    continue
                held += len(piece)
                opened += sum(map(piece.count, "[{")) - sum(map(piece.count, "]}"))
                if held > MAX_JSON_CHARACTERS:
                    limit = f"{MAX_JSON_CHARACTERS // 2**20} MiB"
                    raise BadRow(self.line, f"there is no event in {limit}, which is the limit")
                if opened > MAX_OPEN_BRACKETS:
                    raise BadRow(self.line, f"JSON is nested deeper than the limit of {MAX_OPEN_BRACKETS:,}")
