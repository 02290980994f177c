"""What the compiled graphs depend on, and what became of their products. It imports no compiler."""

import sys
from collections import Counter

import torch

from tuner.errors import TunerError
from tuner.integrations.torch.router import ROUTERS, Calls, Router
from tuner.workload import Gemm

_NOTE, _FORGONE = "tuner", "tuner forgone"  # these start our keys among Inductor's counters
TRACED: set[str] = set()  # the databases that graphs have named
_compiled: dict[str, str] = {}  # their digests, when a graph was last compiled


def router_of(db: str) -> Router | None:
    """None if the database cannot be read. Its calls then stay in the graph, and say so when they run."""
    try:
        return ROUTERS.router(db)
    except TunerError:
        return None


def digests() -> list[tuple[str, str]]:
    """All in the databases that a graph compiled now may depend on."""
    _compiled.update((db, _digest(db)) for db in TRACED)
    return sorted(_compiled.items())


def refresh() -> None:
    """Has every graph compiled again if one of them was made for a database that has since changed."""
    if changed := [db for db, digest in _compiled.items() if _digest(db) != digest]:
        for key in [key for db in changed for kind in (_NOTE, _FORGONE) for key in _notes(kind, db)]:
            del _counters()[key]
        _compiled.clear()
        torch._dynamo.reset_code_caches()


def note(db: str, gemm: Gemm, reason: str | None) -> None:
    """Counts a product among Inductor's counters, which a graph from its cache brings along."""
    _count(_NOTE, db, gemm, reason)


def note_forgone(db: str, gemm: Gemm, reason: str | None) -> None:
    _count(_FORGONE, db, gemm, reason)


def compiled_products(db: str) -> Counter[Calls]:
    """The products of the graphs compiled so far, at the M that was traced.

    One that stayed with PyTorch counts as its most fused workload, and has a reason.
    """
    return _counted(_NOTE, db)


def forgone_workloads(db: str) -> Counter[Calls]:
    """The untuned workloads in whose place those graphs run less fused ones."""
    return _counted(_FORGONE, db)


def _count(kind: str, db: str, gemm: Gemm, reason: str | None) -> None:
    _counters()["\n".join((kind, db, gemm.key, " ".join((reason or "").split())))] += 1


def _counted(kind: str, db: str) -> Counter[Calls]:
    rows = ((key.split("\n")[-2:], _counters()[key]) for key in _notes(kind, db))
    return Counter({Calls(Gemm.from_key(key), reason or None): count for (key, reason), count in rows})


def _notes(kind: str, db: str) -> list[str]:
    return [key for key in _counters() if key.startswith(f"{kind}\n{db}\n")]


def _counters() -> Counter[str]:
    utilities = sys.modules.get("torch._dynamo.utils")
    return utilities.counters["inductor"] if utilities else Counter()


def _digest(db: str) -> str:
    return router.digest if (router := router_of(db)) else ""
