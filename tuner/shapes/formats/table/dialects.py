"""The columns that other tools add to a table, and how to tell whose table it is."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from tuner.shapes.formats.table.names import advice_on, known_column, squeezed

# Columns that are translated into ours.
BIAS, SCALE, LAYOUT = "bias", "scaleAB", "layout"


@dataclass(frozen=True)
class Dialect:
    name: str
    title: str
    columns: Mapping[str, str]  # by squeezed name
    ignored: tuple[str, ...] = ()  # though their names would be suspect
    assumes: Mapping[str, str] = field(default_factory=dict)


OURS = Dialect("csv", "a table", {"bias": BIAS})
AITER = Dialect(
    "aiter",
    "an aiter table",
    {"b": "batch", "qdtypew": "dtype", "bias": BIAS, "scaleab": SCALE},
    ignored=("libtype",),
    assumes={"b_layout": "nk"},
)
TRITONBENCH = Dialect("tritonbench", "a tritonbench table", {"bias": BIAS}, assumes={"b_layout": "nk"})
NVFUSER = Dialect("nvfuser", "an nvFuser table", {"layout": LAYOUT})

_FLAG_WORDS = ("true", "false", "yes", "no", "0", "1")


def dialect_of(names: Collection[str], rows: Iterable[Mapping[str, object]]) -> Dialect:
    """Only by a column that is not ours: a plain `M,N,K` is always our table, whoever wrote it."""
    telling = {squeezed(name) for name in names if known_column(name) or advice_on(name)} - set("mnk")
    if telling & {"qdtypew", "scaleab"} or telling - {"libtype"} == {"b"}:
        return AITER
    if "bias" in telling and "outdtype" in map(str.lower, names):  # its own spelling
        return AITER
    if telling == {"layout"}:
        return NVFUSER
    if telling == {"bias"}:
        cells = (cell for row in rows for name, cell in row.items() if squeezed(name) == "bias")
        return OURS if any(str(cell).lower() in _FLAG_WORDS for cell in cells) else TRITONBENCH
    return OURS
