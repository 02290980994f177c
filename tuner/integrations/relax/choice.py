"""Which records serve a product on an architecture."""

import contextlib
import itertools
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from tuner.database import Record, Status, best_records
from tuner.errors import CudaError, MissingRecordError
from tuner.integrations.relax.product import Product
from tuner.runtime.devices import gpu_at
from tuner.runtime.sources import read_served
from tuner.runtime.spans import Span, in_turn, refusal_at, span_at, spans_of
from tuner.workload import Gemm, flag_text
from tuner.workload.gemm import MAX_SIZE

_SWITCHES = ("constant_b", "fast_math", "batch_invariant")


class Turns(NamedTuple):
    """Up to `last_m`, the first of these whose guards take the call serves it."""

    last_m: int
    records: list[Record]


@dataclass(frozen=True)
class Choice:
    turns: list[Turns]
    detail: str


class Chooser:
    def __init__(self, path: str, allow_predicted: bool) -> None:
        self._path, self._allow_predicted = path, allow_predicted
        served = read_served(path)
        self.records, self._safe = best_records(served.records), served.safe

    def choose(self, product: Product, arch: str) -> Choice:
        """Raises MissingRecordError. `arch` may be `sm_90`, whose only cards run `sm_90a`."""
        gemm = product.gemm
        permitted = _permitted(gemm)
        known = [record for record in self.records if record.gemm.any_m in permitted]
        runnable = [record for record in known if _runs_on(record, arch)]
        families: dict[tuple[Gemm, str], list[Record]] = {}
        for record in runnable:
            if self._allow_predicted or record.status is Status.MEASURED:
                families.setdefault((record.gemm.any_m, record.gpu.key), []).append(record)
        if not families:
            raise self._miss(product, f"has no record for {arch}{self._nearest(gemm, known, runnable)}")
        spans = min(map(spans_of, families.values()), key=lambda each: _precedence(each, product))
        safe = [record for record in self._safe if record.gemm in permitted and _runs_on(record, arch)][:1]
        if product.is_symbolic:
            turns = [Turns(span.last_m, [*in_turn(span, spans), *safe]) for span in spans]
            count = len(in_turn(spans[0], spans))
            return Choice(turns, f"M is symbolic, and chooses among {count} record{'s' * (count > 1)}")
        span = span_at(gemm.m, spans)
        able = [record for record in (*in_turn(span, spans), *safe) if refusal_at(gemm.m, record) is None]
        if not able:
            needs = getattr(refusal_at(gemm.m, span.record), "needs", "")
            raise self._miss(product, f"has no record that takes M = {gemm.m}: the nearest needs {needs}")
        first = able[0]
        turns = [Turns(MAX_SIZE, [first, *(record for record in safe if record is not first)])]
        return Choice(turns, _described(first, span.is_tuned and first is span.record))

    def _nearest(self, gemm: Gemm, known: list[Record], runnable: list[Record]) -> str:
        if runnable:
            return ", but a predicted one, never run or checked, which allow_predicted=True would serve"
        if known:
            return f", but one for {', '.join(sorted({record.gpu.arch for record in known}))}"
        stored = {record.gemm.any_m for record in self.records}
        for switch in _SWITCHES:
            if not getattr(gemm, switch) and replace(gemm.any_m, **{switch: True}) in stored:  # type: ignore[arg-type]
                return f", but one tuned with {flag_text(switch)}, which {switch}=True would serve"
        return ""

    def _miss(self, product: Product, cause: str) -> MissingRecordError:
        arguments = product.gemm.arguments
        if product.is_symbolic:
            arguments = f"{arguments.partition('x')[2]} --m 1..8192"
        command = f"tune-gemm {arguments} --db {shlex.quote(self._path)}"
        return MissingRecordError(f"{self._path} {cause}. Tune it with: {command}")


def _permitted(gemm: Gemm) -> set[Gemm]:
    """An ordinary record also serves `constant_b` and `fast_math`."""
    switches = itertools.product({gemm.constant_b, False}, {gemm.fast_math, False})
    return {replace(gemm.any_m, constant_b=constant, fast_math=fast) for constant, fast in switches}


def _runs_on(record: Record, arch: str) -> bool:
    return arch in (record.gpu.arch, record.gpu.arch.removesuffix("a"))


def _precedence(spans: Sequence[Span], product: Product) -> tuple[Any, ...]:
    """Measured first; then tuned for this M, with the permissions, for the card at hand, and most records."""
    span = span_at(product.gemm.m, spans)
    is_measured = span.record.status is Status.MEASURED
    if product.is_symbolic:
        is_measured = any(each.record.status is Status.MEASURED for each in spans)
    is_tuned = any(each.is_tuned and each.first_m < each.last_m for each in spans)
    gemm, is_here = span.record.gemm, False
    with contextlib.suppress(CudaError):
        is_here = span.record.gpu.key == gpu_at(0).key
    wishes = is_measured, is_tuned if product.is_symbolic else span.is_tuned, gemm.fast_math, gemm.constant_b
    return *(not wish for wish in (*wishes, is_here)), -len(spans)


def _described(record: Record, is_tuned: bool) -> str:
    kind = f"{record.status} {record.schedule.rule} record"
    if record.status is Status.SAFE:
        return f"the slow, {kind} of {record.gpu.name}"
    return f"the {kind} of {record.gemm.size_text} on {record.gpu.name}{'' if is_tuned else ', borrowed'}"
