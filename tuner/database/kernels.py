"""A record's binary and launch plan as columns, with their checksums."""

import functools
import hashlib
import operator
import sqlite3
import weakref
import zlib
from typing import Any

from tuner.database.rows import NO_KERNEL
from tuner.plan import Kernel, Plan
from tuner.plan.storage import PLAN_VERSION, plan_from_json, plan_to_json

_COLUMNS = "cubin", "plan", "checksum", "plan_checksum"
PACKED = operator.itemgetter(*_COLUMNS)
_PURPOSE = operator.itemgetter("workload_key", "schedule", "status")
_CURRENT_PLAN = f'{{"version":{PLAN_VERSION},'
_PLANS_IN_USE = weakref.WeakValueDictionary[str, Plan]()  # by checksum


class _StoredKernel(Kernel):
    """A kernel that decodes each part at its first use, and is stored again as it was read."""

    @functools.cached_property
    def cubin(self) -> bytes:
        return zlib.decompress(vars(self)["packed"]["cubin"])

    @functools.cached_property
    def plan(self) -> Plan:
        text, checksum = (vars(self)["packed"][name] for name in ("plan", "plan_checksum"))
        return _PLANS_IN_USE.get(checksum) or _PLANS_IN_USE.setdefault(checksum, plan_from_json(text))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Kernel):
            return NotImplemented
        is_same_row = "packed" in vars(self) and vars(self)["packed"] == vars(other).get("packed")
        return is_same_row or (self.cubin, self.plan) == (other.cubin, other.plan)

    __hash__ = Kernel.__hash__


def pack(kernel: Kernel) -> dict[str, Any]:
    if (packed := vars(kernel).get("packed")) and packed["plan"].startswith(_CURRENT_PLAN):
        return dict(packed)
    plan = plan_to_json(kernel.plan)
    checksums = {"checksum": _checksum(kernel.cubin), "plan_checksum": _checksum(plan.encode())}
    return {"cubin": zlib.compress(kernel.cubin), "plan": plan, **checksums}


def crc_of(row: sqlite3.Row | dict[str, Any]) -> int:
    """The CRC that ties a binary to its record, which the binary's own SHA-256 cannot."""
    compressed, *texts = PACKED(row) + _PURPOSE(row)
    return zlib.crc32("".join(texts).encode(), zlib.crc32(compressed))


def passes_crc(row: sqlite3.Row) -> bool:
    """Whether the row's kernel is sound, which the CRC tells ten times as fast as unpacking."""
    try:
        return row["crc"] == crc_of(row)
    except (TypeError, UnicodeError):  # a value is missing, or is no text
        return False


def unpack(*packed: Any) -> Kernel:
    """The kernel of a row's `PACKED` columns, or `NO_KERNEL` if it is damaged."""
    kernel = still_packed(*packed)
    return kernel if kernel is NO_KERNEL else Kernel(kernel.cubin, kernel.plan)


def still_packed(compressed: bytes, plan: str, checksum: str, plan_checksum: str) -> Kernel:
    """As `unpack`, but only the checksums are read at once."""
    try:
        cubin = zlib.decompress(compressed)
        is_sound = (_checksum(cubin), _checksum(plan.encode())) == (checksum, plan_checksum)
    except (zlib.error, TypeError, AttributeError, UnicodeError):  # or a column is missing, or is no text
        return NO_KERNEL
    if not is_sound:
        return NO_KERNEL
    kernel = object.__new__(_StoredKernel)
    vars(kernel)["packed"] = dict(zip(_COLUMNS, (compressed, plan, checksum, plan_checksum), strict=True))
    return kernel


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
