"""Makes a report's comparisons: by measuring, or from what a database holds."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from tuner.api.machine import Machine
from tuner.database import Database, Failure, Record, Status, Trial, best_records
from tuner.database.failures import CORRUPTING
from tuner.database.rows import families_of, grouped
from tuner.errors import DatabaseError, MissingRecordError, TunerError
from tuner.hardware import Gpu, names_gpu
from tuner.measure.device_lock import DeviceLock
from tuner.measure.measurer import Measurer, bytes_needed
from tuner.measure.worker import Worker
from tuner.report.baselines import cutlass
from tuner.report.baselines.assignment import for_cutlass, plain_products
from tuner.report.baselines.candidate import BaselineUnavailableError
from tuner.report.comparer import Comparer, as_baseline_of
from tuner.report.comparison import BASELINES, SAFE_M, SUPERSEDED, Comparison, Entry, Role, Timing
from tuner.report.profiler_csv import ProfilerResult, entry_for
from tuner.report.rivals.entries import Rivals
from tuner.report.sizes import Sampling
from tuner.report.while_tuning import binary_of, conditions_now, stored_comparison
from tuner.rules.families import completed, describe
from tuner.runtime.catalogue import Catalogue
from tuner.runtime.choice import offer_for, refusal_at
from tuner.runtime.selection import spans_of
from tuner.workload import Gemm

_CONDITIONS_TIMEOUT_S = 120
_MOST_HELD_SHARE = 0.25  # of the GPU's memory, that the measuring process may keep while rivals run


class Reporter:
    """Compares the records with baselines. `profiled` holds a user's CUTLASS figures, which replace ours.

    With `any_m`, a shape is timed with whichever record serves it. Without, it needs one of its own.
    """

    def __init__(
        self,
        database: Database,
        records: Sequence[Record],
        gpu: Gpu,
        profiled: Sequence[ProfilerResult] | None,
        note: Callable[[str], None],
        any_m: bool = False,
    ) -> None:
        self._database, self._gpu, self._profiled, self._note = database, gpu, profiled, note
        self._checked, self._catalogue = (
            Catalogue(records, str(database.path), allow_predicted, database.safe_records())
            for allow_predicted in (False, True)
        )
        self._by_sizes = grouped(self._catalogue.records, lambda record: (record.gemm.n, record.gemm.k))
        self._any_m = any_m
        self._cutlass: cutlass.CutlassBuild | None = None
        self._cutlass_absence = "it is not built"
        self._compared: dict[tuple[Gemm, str], list[int]] | None = None  # the M with a stored comparison

    def sizes_of(self, family: Gemm, sampling: Sampling) -> dict[Gemm, bool]:
        """Returns the rows that stand for the ranges, and whether each is timed in bursts only."""
        if family.only_m:
            return {replace(family, m=family.only_m): False}
        # A call may also be served from a family with fewer promises.
        alike = self._by_sizes.get((family.n, family.k), [])
        related = families_of(alike)
        edges = {span.last_m for records in related.values() for span in spans_of(records)}
        tuned = [record.gemm.m for record in alike if record.gemm.any_m == family]

        def record_m(m: int) -> int | None:
            with suppress(MissingRecordError):
                return _m_of(self._served(replace(family, m=m)))
            return None

        sizes = sampling.sizes(edges, tuned, record_m)
        if all(record_m(m) is None for m in sizes):  # one row is enough to say so
            sizes = dict.fromkeys(sampling.single_m or [min(sizes)], False)
        possible = (m for m in sizes if family.possible_m([range(m, m + 1)]))
        return {replace(family, m=m): sizes[m] for m in possible}

    def stored_sizes_of(self, family: Gemm, sampling: Sampling) -> list[Gemm]:
        """Returns each M of the ranges that a report has timed; or, with none, those that one would."""
        if self._compared is None:
            self._compared = defaultdict(list)
            for gemm, gpu_key in self._database.latest_comparisons():
                self._compared[gemm.any_m, gpu_key].append(gemm.m)
        found = set(filter(sampling.covers, self._compared[family, self._gpu.key]))
        if family.only_m or not found:
            return list(self.sizes_of(family, sampling))
        return [replace(family, m=m) for m in sorted(found.union(sampling.single_m))]

    def build_cutlass(self, gemms: Sequence[Gemm], progressed: Callable[[int, int], None]) -> None:
        if self._profiled is not None:
            return
        served = [for_cutlass(gemm).gemm for gemm in gemms if isinstance(self._record(gemm), Record)]
        try:
            self._cutlass, self._cutlass_absence = cutlass.build_for(served, self._gpu, progressed), ""
        except BaselineUnavailableError as error:
            self._cutlass_absence = str(error)
            self._note(f"Going on without CUTLASS: {error}")
        else:
            for symbol, cause in self._cutlass.failures.items():
                self._note(f"CUTLASS's {symbol} did not compile: {cause}")

    def measure(
        self,
        gemms: Sequence[Gemm],
        machine: Machine,
        bursts_only: Container[Gemm] = (),
        rivals: Rivals | None = None,
    ) -> Iterator[Comparison]:
        """Times each workload, and stores its comparison before yielding it."""
        lock = DeviceLock(0, self._note)
        with self._runner() as worker:
            with lock.turn():
                of_gpu = worker.call("conditions", timeout_s=_CONDITIONS_TIMEOUT_S)
            conditions = {
                **conditions_now(machine.driver),
                **of_gpu,
                **(self._cutlass.versions if self._cutlass else {}),
            }
            for gemm in gemms:
                record = self._record(gemm)
                if isinstance(record, Comparison):
                    yield record
                    continue
                with lock.turn():
                    measurer = Measurer(worker, self._gpu)
                    comparison = self._measure(measurer, gemm, record, conditions, gemm in bursts_only)
                    if rivals and comparison.status == Status.MEASURED:
                        if rivals.will_race(gemm) and self._is_large(gemm):
                            worker.replace()
                        comparison = rivals.added_to(comparison, gemm in bursts_only)
                yield self._finished(comparison)

    def recall(self, gemm: Gemm) -> Comparison:
        """Returns the latest report's comparison, or else the record alone."""
        record = self._record(gemm)
        if isinstance(record, Comparison):
            return record
        if (data := self._database.latest_comparison(gemm, self._gpu)) is not None:
            comparison = Comparison.from_json(data)
            comparison = replace(
                comparison, gemm=gemm, search=comparison.search or self._search(gemm, record)
            )
            ours = comparison.entries[Role.TUNER]
            record_m = gemm.m if comparison.record_m is None else comparison.record_m
            if (ours.name, record_m) != (describe(record.schedule), _m_of(record)):
                ours = replace(ours, remarks=(*ours.remarks, SUPERSEDED))
            entries = {**comparison.entries, Role.TUNER: ours}
            return self._with_profiled(
                replace(comparison, entries=entries, record_m=record_m if self._any_m else None)
            )
        if _m_of(record) != gemm.m:
            ours = Entry(describe(record.schedule), absent="no report has timed it at this M")
        elif (time_us := record.time_us) is None:
            ours = Entry(describe(record.schedule), absent="predicted, so never timed")
        else:
            isolated = Timing.single(record.isolated_us) if record.isolated_us else None
            ours = Entry(
                describe(record.schedule), Timing.single(time_us), another_run=True, isolated=isolated
            )
        entries = {Role.TUNER: ours} | dict.fromkeys(BASELINES, Entry(absent="no report has run on the GPU"))
        return self._with_profiled(self._comparison(gemm, record, entries))

    def _record(self, gemm: Gemm, any_m: bool = False) -> Record | Comparison:
        """Returns the record that is served, or the comparison that says why it is not timed."""
        try:
            if not (any_m or self._any_m):
                return self._catalogue.choose(gemm, self._gpu)
            record = self._served(gemm)
        except MissingRecordError as error:
            entries = {Role.TUNER: Entry(absent=str(error))}
            return self._with_profiled(Comparison(gemm, self._gpu, "missing", entries))
        self._catalogue.warn_of_other_gpu(record, self._gpu)
        if record.gemm.a_layout == gemm.a_layout and refusal_at(gemm.m, record) is None:
            return record
        ours = Entry(describe(record.schedule), absent="a call first copies A, and a report times no copies")
        return self._with_profiled(self._comparison(gemm, record, {Role.TUNER: ours}))

    def _served(self, gemm: Gemm) -> Record:
        """As by `tuner.load`. A predicted record is taken only where that has nothing."""
        with suppress(MissingRecordError):
            return offer_for(self._checked, gemm, self._gpu).span.record
        return offer_for(self._catalogue, gemm, self._gpu).span.record

    def _own_rival(self, gemms: Iterable[Gemm], any_m: bool = False) -> Record | None:
        """Returns the measured record of the first workload that has one."""
        records = (self._record(gemm, any_m) for gemm in gemms)
        return next((r for r in records if isinstance(r, Record) and r.status is Status.MEASURED), None)

    def _measure(
        self,
        measurer: Measurer,
        gemm: Gemm,
        record: Record,
        conditions: dict[str, str],
        bursts_only: bool = False,
    ) -> Comparison:
        plain = self._own_rival(plain_products(gemm))
        ordinary = self._own_rival([replace(gemm, batch_invariant=False)] * gemm.batch_invariant, any_m=True)
        comparer = Comparer(measurer, gemm, self._gpu, bursts_only)
        try:
            entries = comparer.run(record, self._cutlass_absence, plain=plain, ordinary=ordinary)
        except TunerError as error:
            entries = {Role.TUNER: Entry(describe(record.schedule), absent=f"measuring failed: {error}")}
        comparison = self._comparison(gemm, record, entries)
        for role, own in ((Role.TUNER, record), (Role.TUNER_PLAIN, plain), (Role.TUNER_ORDINARY, ordinary)):
            if own and (failure := comparer.failures.get(role)) and failure.outcome in CORRUPTING:
                self._withdraw(own, replace(failure, detail=f"at M = {gemm.m}: {failure.detail}"))
        return replace(
            comparison,
            status="failed" if entries[Role.TUNER].absent else comparison.status,
            conditions=conditions | {"toolchain": record.environment.toolchain},
            binary=binary_of(record),
            span_start=self._span_start(record) if record.gemm == gemm else None,
        )

    def _is_large(self, gemm: Gemm) -> bool:
        return bytes_needed(gemm, self._gpu) > _MOST_HELD_SHARE * self._gpu.memory_bytes

    def _span_start(self, record: Record) -> Comparison | None:
        """Returns what tuning found at the record's first M, which a new comparison must not hide."""
        with suppress(DatabaseError):
            if stored := stored_comparison(record, self._database):
                return stored.span_start
        return None

    def _withdraw(self, record: Record, failure: Failure) -> None:
        """Stores the failure as a trial, as `db verify` does, which withdraws the record."""
        context = record.checked_gemm, self._gpu, record.schedule, record.environment
        subject = f"The kernel for {record.gemm} failed ({failure.outcome})"
        try:
            self._database.add_trial(Trial(*context, failure.outcome, None, failure.detail), completed)
        except DatabaseError as error:
            self._note(f"{subject}, and is still served, since it cannot be withdrawn: {error}")
        else:
            self._note(f"{subject}. It is no longer served; tune-gemm replaces it.")

    def _comparison(self, gemm: Gemm, record: Record, entries: dict[Role, Entry]) -> Comparison:
        """Makes a comparison. A safe record counts as measured, since it is verified and serves calls."""
        status = Status.MEASURED if record.status is Status.SAFE else record.status
        search = self._search(gemm, record)
        record_m = _m_of(record) if self._any_m else None
        return Comparison(gemm, self._gpu, str(status), entries, search=search, record_m=record_m)

    def _finished(self, comparison: Comparison) -> Comparison:
        comparison, self._compared = self._with_profiled(comparison), None
        try:
            self._database.add_comparison(comparison.gemm, self._gpu, comparison.to_json())
        except DatabaseError as error:
            self._note(f"The result for {comparison.gemm} is not stored: {error}")
        return comparison

    def _with_profiled(self, comparison: Comparison) -> Comparison:
        if self._profiled is None:
            return comparison
        theirs = as_baseline_of(comparison.gemm, entry_for(comparison.gemm, self._profiled))
        return replace(comparison, entries={**comparison.entries, Role.CUTLASS: theirs})

    def _search(self, gemm: Gemm, record: Record) -> tuple[tuple[int, float], ...]:
        """Returns the best short timing so far, at each trial that improved it and at the last."""
        trials = self._database.trials(record.gemm, record.gpu) if _m_of(record) == gemm.m else []
        overruled = {trial.schedule for trial in trials if trial.time_us is None}
        times = [trial.time_us for trial in trials if trial.time_us and trial.schedule not in overruled]
        points: list[tuple[int, float]] = []
        for number, time_us in enumerate(times, start=1):
            best_us = min(time_us, points[-1][1]) if points else time_us
            if not points or best_us < points[-1][1] or number == len(times):
                points.append((number, best_us))
        return tuple(points)

    @contextmanager
    def _runner(self) -> Iterator[Worker]:
        worker = Worker("tuner.report.runner:ReportRunner", 0, self._cutlass)
        try:
            yield worker
        finally:
            worker.replace()


def _m_of(record: Record) -> int:
    return SAFE_M if record.status is Status.SAFE else record.gemm.m


def gpu_to_recall(records: Sequence[Record], machine: Machine, target: str | None) -> Gpu:
    """Returns the GPU that is present, or else the one with the most measured records."""
    if machine.driver:
        return machine.gpu
    served = [r for r in best_records(records) if target is None or names_gpu(target, r.gpu)]
    gpus = [record.gpu for record in served if record.status is Status.MEASURED] or [r.gpu for r in served]
    return max(dict.fromkeys(gpus), key=gpus.count, default=machine.gpu)


def tuned_workloads(records: Sequence[Record], gpu: Gpu, any_m: bool = False) -> list[Gemm]:
    gemms = (record.gemm for record in records if record.gpu.arch == gpu.arch)
    return list(dict.fromkeys(gemm.any_m if any_m else gemm for gemm in gemms))
