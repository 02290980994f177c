"""Implements `tuner.torch.tune`. Its functions import the tuner, which an install for serving lacks."""

import os
import warnings
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from tuner.api.defaults import DEFAULT_TRIALS
from tuner.database import DEFAULT_PATH
from tuner.errors import InputError, NoGpuError
from tuner.integrations.torch.applying import Applied, apply
from tuner.integrations.torch.layers import abridged, layers_of, weights_of
from tuner.integrations.torch.recording import Mode, record
from tuner.integrations.torch.router import name_of
from tuner.requirements import naming_missing_packages
from tuner.shapes import m_ranges
from tuner.workload import Gemm

if TYPE_CHECKING:
    from tuner.api.result import Result
    from tuner.api.run import Settings


def tune(
    model: nn.Module,
    inputs: Any,
    db: str | os.PathLike[str] = DEFAULT_PATH,
    *,
    m: str | int | Iterable[int] | None = None,
    mode: Mode = "both",
    constant_b: bool = False,
    batch_invariant: bool = False,
    skip: Collection[str] = (),
    trials: int = DEFAULT_TRIALS,
    budget: float | None = None,
    devices: str | int | Iterable[int] | None = None,
) -> Applied:
    """Records a model's workloads, tunes them on this machine's GPU, and applies the database `db`.

    `inputs` is as for `record`, or is a list of workloads that has been recorded. `m`, such as `"1..8192"`,
    takes the place of the recorded M. `mode` is `eager` or `compiled` for a model that runs only that way.
    The other options are those of `apply` and `tuner.tune`. What `db` already has is not tuned again.
    """
    with naming_missing_packages():
        from tuner.api.run import Settings
        from tuner.rules.families import families_named
    options: dict[str, Any] = {"constant_b": constant_b, "batch_invariant": batch_invariant, "skip": skip}
    name, ranges = name_of(db), None if m is None else m_ranges(m)
    settings, ordinals = Settings(families_named(None), trials, budget), _gpus_for(model, devices)
    if isinstance(inputs, list) and all(isinstance(each, Gemm) for each in inputs):
        gemms = _checked(inputs, constant_b, batch_invariant)
    else:
        gemms = record(model, inputs, mode=mode, **options)
    if not gemms:
        raise InputError("the model has no product that can be tuned, or none of them ran")
    results = _tuned(gemms, name, ranges, settings, ordinals)
    if failed := [f"{each.gemm} ({each.reason})" for each in results if each.schedule is None]:
        warnings.warn(f"there is no kernel for {abridged(failed)}", stacklevel=2)
    return apply(model, name, **options)


def _gpus_for(model: nn.Module, devices: str | int | Iterable[int] | None) -> tuple[int, ...]:
    """The GPUs to measure on. By default that is the first that holds a weight, or else GPU 0."""
    from tuner.api.machine import find_machine

    weights = (weight for layer in layers_of(model, ()) for weight in weights_of(layer.module))
    first = next((weight.get_device() for weight in weights if weight.is_cuda), None)
    machine = find_machine(None, first if devices is None else devices)
    if machine.absence:
        raise NoGpuError(
            f"tuner.torch.tune needs a GPU, but {machine.absence}. "
            "To tune on another machine, give tune-gemm there the list of tuner.torch.record"
        )
    return machine.devices


def _checked(gemms: list[Gemm], constant_b: bool, batch_invariant: bool) -> list[Gemm]:
    """Refuses a list whose records the model could not use."""
    for gemm in gemms:
        if gemm.batch_invariant != batch_invariant or (gemm.constant_b and not constant_b):
            raise InputError(f"give tune the constant_b and batch_invariant that {gemm} was recorded with")
    return gemms


def _tuned(
    gemms: list[Gemm], db: str, ranges: list[range] | None, settings: "Settings", devices: Iterable[int]
) -> "list[Result]":
    """Tunes with a progress bar. A batched product keeps its M, since its other sizes may follow that."""
    with naming_missing_packages():
        from tuner.api.tuning import open_run, tune_with
        from tuner.cli.progress import ProgressBar
    resized = [gemm for gemm in gemms if ranges and gemm.batch == 1]
    lists = ([gemm for gemm in gemms if gemm not in resized], None), (resized, ranges)
    torch.cuda.empty_cache()  # another process measures, and needs the memory
    bar = ProgressBar(settings.trials)
    with open_run(settings, bar, None, devices, None) as (run, backend), bar:
        needed = ((run.needed(own), sizes) for own, sizes in lists if own)
        results = [each for own, sizes in needed for each in tune_with(run, backend, own, db, sizes)]
    if run.budget.interrupted:
        raise KeyboardInterrupt
    return results
