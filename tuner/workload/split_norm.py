"""An RMSNorm that is split between the products on either side, since a row's factor commutes with B.

The first product ends its epilogue with a step that starts the norm. Beside C, it then writes `next_a`, which
is C times the norm's weight, and `next_rms`, the root mean square of each 16 elements of C's rows.
The second takes those as A and `a_rms`. Its first step finishes the norm, by scaling each row of the sums.

A is rounded before it is normalised, so it must be bfloat16, which has float32's range.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from tuner.workload import steps
from tuner.workload.gemm import Gemm
from tuner.workload.support import untunable

_NORM = f"{steps.RMS_NORM}+{steps.NORM_WEIGHT}"
_STARTS = {_NORM: steps.START_NORM, f"residual+{_NORM}": steps.START_SUMMED_NORM}  # by the prologue


def halves_of(first: Gemm, second: Gemm) -> tuple[Gemm, Gemm] | None:
    """The two workloads with the norm split between them, if the second normalises the first's result."""
    if second.a_prologue not in _STARTS or (first.m, first.out_n) != (second.m, second.k):
        return None
    started = replace(first, epilogue=steps.joined(first.epilogue, _STARTS[second.a_prologue]))
    finished = replace(second, a_prologue="", epilogue=steps.joined(steps.FINISH_NORM, second.epilogue))
    return None if any(untunable(started)) or any(untunable(finished)) else (started, finished)


def wholes_of(gemm: Gemm) -> list[Gemm]:
    """The workloads that a half may run in place of. Any other stands for itself."""
    if gemm.finishes_norm:
        return [replace(gemm, a_prologue=norm, epilogue=gemm.epilogue.partition("+")[2]) for norm in _STARTS]
    return [replace(gemm, epilogue=gemm.epilogue.rpartition("+")[0]) if gemm.starts_norm else gemm]


def with_halves_if(is_wanted: Callable[[Gemm], bool], gemms: Iterable[Gemm]) -> list[Gemm]:
    """A model's list does without any of its halves. One that has nothing else stays as it is."""
    listed = list(gemms)
    return [each for each in listed if not each.splits_norm or is_wanted(each)] or listed
