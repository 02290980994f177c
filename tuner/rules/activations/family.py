"""Puts the kernel that prepares A before a family's product, which reads its rows from the workspace."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from tuner.hardware import Gpu
from tuner.plan import Call, Guard, Plan, Schedule
from tuner.plan.schedule import FOLD_NORM
from tuner.rules.activations.launch import Preparation
from tuner.rules.composition import Wrapped, substituted
from tuner.rules.family import Footprint, Knobs, Program
from tuner.workload import Gemm

if TYPE_CHECKING:
    from tvm.s_tir import Trace


class WithFirstKernel(Wrapped):
    """A family, and workloads with `rms_norm` or `quantise_a` besides."""

    def refusals(self, gemm: Gemm, gpu: Gpu) -> Iterator[str]:
        return self._family.refusals(_product_of(gemm), gpu)

    def knobs(self, gemm: Gemm, gpu: Gpu) -> Knobs:
        return self._family.knobs(_product_of(gemm, FOLD_NORM in self.decisions.table()), gpu)

    def seeds(self, gemm: Gemm, gpu: Gpu) -> Iterator[Schedule]:
        return self._family.seeds(_product_of(gemm, FOLD_NORM in self.decisions.table()), gpu)

    def violations(self, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> Iterator[str]:
        return self._family.violations(_product_under(gemm, schedule), schedule, gpu)

    def footprint(self, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> Footprint:
        return self._family.footprint(_product_under(gemm, schedule), schedule, gpu)

    def plan(self, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> Plan:
        plan = self._family.plan(product := _product_under(gemm, schedule), schedule, gpu)
        return plan if product == gemm else _after_first_kernel(gemm, plan)

    def program(self, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> Program:
        program = self._family.program(product := _product_under(gemm, schedule), schedule, gpu)
        if product == gemm:
            return program
        from tuner.rules.activations.kernel import first_program

        plan = _after_first_kernel(gemm, program.plan)
        return replace(program, plan=plan, before=first_program(gemm, gpu, plan.steps[0]))

    def trace(self, gemm: Gemm, schedule: Schedule, gpu: Gpu) -> "Trace":
        """Returns the trace of the product, which holds every decision."""
        return self._family.trace(_product_under(gemm, schedule), schedule, gpu)


def _product_under(gemm: Gemm, schedule: Schedule) -> Gemm:
    return _product_of(gemm, schedule.folds_norm)


def _product_of(gemm: Gemm, folds: bool = False) -> Gemm:
    """What a first kernel leaves to the family. A folded norm sums in an order that depends on the tile."""
    if gemm.quantise_a or not gemm.is_normalised:
        return gemm.after_quantiser
    return gemm if folds and not gemm.batch_invariant else _without_prologue(gemm)


@functools.lru_cache(maxsize=256)
def _without_prologue(gemm: Gemm) -> Gemm:
    return replace(gemm, a_prologue="")


def _after_first_kernel(gemm: Gemm, product: Plan) -> Plan:
    """The product's own workspace follows the first kernel's."""
    first = Preparation(gemm)
    product = substituted(product, first.results | {Call.workspace: Call.workspace + first.workspace_bytes})
    return Plan(
        (first.launch(product.steps[0].dependent), *product.steps),
        tuple(dict.fromkeys((Guard(Call.k.equals(gemm.k), f"K = {gemm.k}"), *product.guards))),
        first.workspace_bytes + product.workspace_bytes,
    )
