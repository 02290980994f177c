"""What the reader of any format is given, and what it hands back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tuner.errors import InputError
from tuner.shapes.document import Document, Head

Notify = Callable[[str], None]


class Row(NamedTuple):
    """One shape. `values` holds, under our column names, only what the file says about it.

    Flags fill in the rest. Without `m`, the row takes its M from `--m`. A row that stands for several
    equal lines says so in `times`, which multiplies its `count`.

    A row with `most_m` has a row of A for each sequence, not each token. It is called at every M up to
    that number, or up to the end of `--m` if that comes first.

    `likely` has columns that the file only suggests. A flag overrules them, and the user hears of the rest.

    A row with `first_m` is called at every M from there to its `m`, unless `--m` gives others.

    A row that `is_spare` is another workload for calls that an earlier row has counted.
    """

    line: int
    values: dict[str, Any]
    times: int = 1
    most_m: int | None = None
    likely: tuple[tuple[str, Any], ...] = ()
    first_m: int | None = None
    is_spare: bool = False


class BadRow(InputError):
    """A row that cannot be read. Yielding it lets one error list several, and raising it ends the reading."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line, self.cause = line, cause


class UnsupportedError(Exception):
    """The row is sound, but no `Gemm` can state it."""


class Unsupported(NamedTuple):
    """A sound row that no `Gemm` can hold, such as a complex product. Rows of one cause are listed as one."""

    line: int
    cause: str
    times: int = 1


class Notice(NamedTuple):
    """Something assumed or dropped. The user hears each text once, after the file's name."""

    text: str
    line: int | None = None


class Unlisted(NamedTuple):
    """The share of the work that is in no row, from a format in which calls are not the measure of that."""

    share: float


Item = Row | BadRow | Unsupported | Notice | Unlisted


@dataclass(frozen=True)
class Options:
    """What the user says about the files, apart from the columns. None stands for a flag not given."""

    format: str | None = None
    m: Sequence[range] | None = None
    tensor_parallel: int | None = None
    fused: bool | None = None  # a model's q, k and v are one product, and so are its gate and up
    engine: str | None = None  # that serves a model, and so decides its workloads
    dtype: str | None = None  # to which the engine casts the model
    chain: int | None = None  # the hidden size, for experts whose file lacks it
    top_k: int | None = None


@dataclass(frozen=True)
class Format:
    name: str  # for --format
    title: str  # follows "read as"
    detect: Callable[[Head], bool]
    read: Callable[[Document, Options], Iterator[Item]]
    describes_a_model: bool = False  # only then do `tensor_parallel`, `fused` and `engine` have an effect
    assumes: Mapping[str, str] = field(default_factory=dict)  # columns, unless a row or a flag gives them
