"""Finds the first record on offer whose guards take a call. It loads and launches nothing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tuner.database import Status
from tuner.errors import InputError
from tuner.hardware import Gpu
from tuner.plan import Schedule
from tuner.runtime.binding import Binding, padded_pitch
from tuner.runtime.catalogue import Catalogue, Offer, Wanted
from tuner.runtime.readings import A, B, C, Reading
from tuner.runtime.spans import refusal_at
from tuner.workload import CHAINED, Gemm


@dataclass(frozen=True)
class Explanation:
    """The record that a call would use."""

    gemm: Gemm  # as it was tuned
    gpu: str  # the name of the card that it was tuned for
    status: Status  # a text: measured, predicted, or safe for the slow kernel of last resort
    time_us: float | None  # at its own M
    schedule: Schedule
    first_m: int  # it is the pick from this M
    last_m: int  # up to this one
    is_tuned: bool  # it was chosen for this M, and is not only borrowed from another
    library_is_faster: bool  # the latest report found cuBLASLt's default faster


class Choice(NamedTuple):
    offer: Offer
    reading: Reading  # with the record's workload
    pads_a: bool  # a copy of A must have its rows padded


def choose_for_copies(catalogue: Catalogue, readings: Sequence[Reading], gpu: Gpu) -> Choice:
    """For tensors that can be copied, so that only a guard on M can refuse."""
    wanted = _wanted(readings)
    offer = _first_for_dense(catalogue, list(wanted), gpu)
    gemm = offer.span.record.gemm
    pads_a = gemm.a_layout == "km" and refusal_at(offer.wanted.m, offer.span.record) is not None
    return Choice(offer, wanted[offer.wanted]._replace(gemm=gemm), pads_a)


def choose_in_place(
    catalogue: Catalogue, readings: Sequence[Reading], gpu: Gpu, values: Mapping[str, int]
) -> Choice:
    """For tensors that must be taken as they lie. `values` has their addresses, and the numbers' bits."""
    wanted = _wanted(readings)

    def need_of(offer: Offer) -> str | None:
        reading = wanted[offer.wanted]
        return _unfit(reading) or Binding(reading, (), gpu.multiprocessors).need(
            offer.span.record.kernel.plan, values
        )

    offer, need = _first(catalogue, list(wanted), gpu, need_of)
    if need is None:
        return Choice(offer, wanted[offer.wanted]._replace(gemm=offer.span.record.gemm), pads_a=False)
    _first_for_dense(catalogue, list(wanted), gpu)  # which raises where copies would not help either
    raise InputError(f"the tuned kernel needs {need}; pass contiguous, aligned copies")


def offer_for(catalogue: Catalogue, gemm: Gemm, gpu: Gpu) -> Offer:
    """For dense PyTorch tensors. As in a call, a transposed A may be copied into rows."""
    families = [gemm.any_m]
    if gemm.a_layout == "km":
        families.insert(0 if gemm.batch_invariant else 1, replace(gemm.any_m, a_layout="mk"))
    return _first_for_dense(
        catalogue, [Wanted(each, gemm.m, turn) for turn, each in enumerate(families)], gpu
    )


def explanation_of(catalogue: Catalogue, offer: Offer, gpu: Gpu) -> Explanation:
    first_m, last_m, record, is_tuned = offer.span
    stored = record.gemm, record.gpu.name, record.status, record.time_us, record.schedule
    return Explanation(*stored, first_m, last_m, is_tuned, catalogue.library_is_faster(offer, gpu))


def _wanted(readings: Sequence[Reading]) -> dict[Wanted, Reading]:
    """`readings` come in the order of their ranks, and equals share a turn."""
    ranks = [reading.rank for reading in readings]
    pairs = zip(readings, ranks, strict=True)
    return {Wanted(reading.gemm, reading.m, ranks.index(rank)): reading for reading, rank in pairs}


def _first(
    catalogue: Catalogue, wanted: Sequence[Wanted], gpu: Gpu, need_of: Callable[[Offer], str | None]
) -> tuple[Offer, str | None]:
    """The first offer that needs nothing more. If there is none, the very first and its need."""
    refused = []
    for offer in catalogue.offers(wanted, gpu):
        if (need := need_of(offer)) is None:
            return offer, None
        refused.append((offer, need))
    return refused[0]


def _first_for_dense(catalogue: Catalogue, wanted: Sequence[Wanted], gpu: Gpu) -> Offer:
    offer, need = _first(catalogue, wanted, gpu, _need_when_dense)
    if need is not None:
        raise catalogue.refused(offer.wanted, gpu, need)
    return offer


def _need_when_dense(offer: Offer) -> str | None:
    m, record = offer.wanted.m, offer.span.record
    guard = refusal_at(m, record)
    if guard is not None and record.gemm.a_layout == "km":
        guard = refusal_at(m, record, a_pitch=padded_pitch(m))
    return None if guard is None else guard.needs


def _unfit(reading: Reading) -> str | None:
    for role, matrix in reading.matrices.items():
        if matrix.strides is None:
            names = " times ".join(matrix.sources)
            if role in (A, B, C, CHAINED):
                return f"the rows of each matrix contiguous and evenly spaced, unlike those of {names}"
            return f"{names} as one {matrix.view.dtype} tensor, with even strides that are not negative"
    return None
