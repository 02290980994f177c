"""Says which calls are ours and which are PyTorch's, gives the native operator its routes, and counts."""

import bisect
import contextlib
import functools
import hashlib
import os
import threading
from collections import Counter
from contextvars import ContextVar, Token
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tuner.errors import CudaError, InputError, TunerError
from tuner.hardware import Gpu
from tuner.integrations.torch.native import Native
from tuner.integrations.torch.routes import Verdict, encode_routes, verdicts
from tuner.integrations.torch.workloads import Promises, allows_tf32, is_product, named_workload, workload_of
from tuner.runtime.catalogue import Catalogue
from tuner.runtime.devices import gpu_at
from tuner.runtime.selection import Wanted
from tuner.runtime.server import MAX_REMEMBERED
from tuner.runtime.sources import Served, read_served
from tuner.workload import Gemm, untunable

NO_RECORD = "no record"
BORROWED = "its record was tuned for another M"
UNTUNED = NO_RECORD, BORROWED
SLOWER = "PyTorch's kernel was measured to be faster"


class Calls(NamedTuple):
    gemm: Gemm  # its `count` is how many there were
    reason: str | None  # why PyTorch's kernel ran them; None if ours did


class Recorder(Protocol):
    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, promises: Promises) -> Tensor: ...

    def product(self, gemm: Gemm) -> None:
        """Learns of a call that is no plain linear layer's."""

    def note(self, weight: Tensor) -> None:
        """Learns that the operator was given this weight, or a view of it."""


@dataclass(slots=True)
class Tally:
    count: int = 0


class Choice(NamedTuple):
    workload: str  # as `tuner::matmul` takes it; empty for PyTorch's kernel
    tally: Tally  # of the calls that PyTorch's kernel ran


class _Route(NamedTuple):
    any_m: Gemm
    device: torch.device
    native: Native


class Router:
    """Routes the calls for one database."""

    def __init__(self, path: str, allow_predicted: bool, served: Served | None = None) -> None:
        self._tallies: dict[Calls, Tally] = {}
        self._handles: dict[tuple[bytes, int], int] = {}  # by the index's digest and the device
        self._routes: dict[int, _Route] = {}
        self._counting = threading.Lock()
        self.read(path, allow_predicted, served)

    def read(self, path: str, allow_predicted: bool, served: Served | None = None) -> None:
        """`served` is the file's content, if the caller has just read it."""
        records, safe, slower = served or read_served(path)
        self.counts()  # while the records that explain them are still known
        self.catalogue = Catalogue(records, path, allow_predicted, safe, slower)
        self.has_groups = any(each.gemm.experts and not each.gemm.is_expert_layer for each in records)
        self._policy = allow_predicted, sorted((gemm.key, gpu) for gemm, gpu in slower)
        self._verdicts: dict[tuple[Gemm, Gpu], list[Verdict]] = {}
        self._choices: dict[tuple[object, ...], Choice] = {}
        vars(self).pop("digest", None)

    def served(self, gemm: Gemm, device: torch.device) -> list[range]:
        """The M at which our kernel is tuned for a workload, and not known to lose to the library's."""
        found: list[range] = []
        if gpu := gpu_of(device):
            for sizes in (each.sizes for each in self._judged(gemm.any_m, gpu) if each.wins):
                start = found.pop().start if found and found[-1].stop == sizes.start else sizes.start
                found.append(range(start, sizes.stop))
        return found

    def is_tuned_up_to(self, last_m: int, gemm: Gemm, device: torch.device) -> bool:
        """Whether it has a record that was tuned for each M from 1 on, however the library compares."""
        known = self._judged(gemm.any_m, gpu) if (gpu := gpu_of(device)) else []
        return bool(known) and all(each.is_tuned for each in known if each.sizes.start <= last_m)

    def objection(self, gemm: Gemm, device: torch.device) -> str | None:
        """Why `served` lacks the workload's M, or None if it has it."""
        try:
            known = self._judged(gemm.any_m, checked_gpu(device))
        except (CudaError, InputError) as error:
            return str(error)
        if not known:
            return next(untunable(gemm), NO_RECORD)
        verdict = known[bisect.bisect_right(known, gemm.m, key=lambda each: each.sizes.stop)]
        return None if verdict.wins else SLOWER if verdict.is_tuned else BORROWED

    @functools.cached_property
    def digest(self) -> str:
        """A hash of all in the database that `served` can depend on."""
        records = sorted(
            repr((each.gemm.key, each.gpu.key, each.status, each.first_m, each.rank, str(each.schedule)))
            for each in self.catalogue.records
        )
        return hashlib.sha256(repr((self._policy, records)).encode()).hexdigest()

    def choice(self, x: Tensor, weight: Tensor, bias: Tensor | None, promises: Promises) -> Choice:
        """Whose kernel runs a linear layer's call. A call that we lose need not enter our operator."""
        dtype = x.dtype
        key = (
            x.shape,
            dtype,
            x.device,
            weight.shape,
            weight.stride(),
            weight.dtype,
            bias is None or (bias.shape, bias.dtype),
            promises,
            dtype is torch.float32 and allows_tf32(),
        )
        if (found := self._choices.get(key)) is None:
            if len(self._choices) >= MAX_REMEMBERED:
                self._choices.clear()
            found = self._choices[key] = self._choose(x, weight, bias, promises)
        return found

    def choice_for(self, gemm: Gemm, device: torch.device) -> Choice:
        if reason := self.objection(gemm, device):
            return Choice("", self.left_to_pytorch(gemm, device, reason))
        return Choice(gemm.any_m.key, Tally())

    def left_to_pytorch(self, gemm: Gemm, device: torch.device, reason: str) -> Tally:
        """The tally of such calls. PyTorch never stands in for a batch-invariant kernel, so that raises."""
        if not gemm.batch_invariant:
            return self._tallies.setdefault(Calls(gemm, reason), Tally())
        self.check_has_records(gemm, device)
        raise InputError(f"no batch-invariant kernel takes this call of {gemm}: {reason}")

    def check_has_records(self, gemm: Gemm, device: torch.device) -> None:
        if not self._judged(gemm.any_m, gpu := checked_gpu(device)):
            raise self.catalogue.miss([Wanted(gemm.any_m, gemm.m)], gpu)

    def route(self, any_m: Gemm, device: torch.device, native: Native) -> int:
        """The handle of a workload's route. One that a database had before it was read again is reused."""
        gpus = []
        if gpu := gpu_of(device):  # PyTorch serves one that we do not support
            gpus.append((None, gpu))
            if best := next(self.catalogue.offers([Wanted(any_m, 1)], gpu), None):
                self.catalogue.warn_of_other_gpu(best.span.record, gpu)
        index = encode_routes({any_m: self.catalogue}, gpus)
        if (key := (hashlib.sha256(index).digest(), device.index)) not in self._handles:
            self._handles.setdefault(key, native.load(index))
        self._routes[self._handles[key]] = _Route(any_m, device, native)
        return self._handles[key]

    def counts(self) -> Counter[Calls]:
        """The calls of both operators, and of the layers that needed neither."""
        with self._counting:
            for handle, (any_m, device, native) in list(self._routes.items()):
                for m, is_ours, count in native.take_counts(handle):
                    gemm = replace(any_m, m=m)
                    reason = None if is_ours else self.objection(gemm, device) or BORROWED
                    self._tallies.setdefault(Calls(gemm, reason), Tally()).count += count
        return Counter({calls: tally.count for calls, tally in list(self._tallies.items())})

    def _judged(self, any_m: Gemm, gpu: Gpu) -> list[Verdict]:
        known, catalogue = self._verdicts, self.catalogue
        if (any_m, gpu) not in known:
            table = catalogue.table(any_m, gpu)
            known[any_m, gpu] = list(verdicts(catalogue, table, any_m, gpu)) if table else []
        return known[any_m, gpu]

    def _choose(self, x: Tensor, weight: Tensor, bias: Tensor | None, promises: Promises) -> Choice:
        try:
            gemm = workload_of(x, weight, bias, promises) if is_product(x, weight, bias) else None
        except InputError:
            gemm = None
        if gemm is None:
            # PyTorch names what is wrong, or makes the empty result.
            if promises.batch_invariant and torch.nn.functional.linear(x, weight, bias).numel() * x.numel():
                raise InputError(
                    "batch_invariant needs a weight of [n, k] and a bias of [n], in a type that tuner knows"
                )
            return Choice("", Tally())
        return self.choice_for(gemm, x.device)


class _CurrentRecorder:
    """A context variable for the recorder, which also tells the native operator whether there is one."""

    def __init__(self, routers: "Routers") -> None:
        self._routers = routers
        self._variable: ContextVar[Recorder | None] = ContextVar("recorder", default=None)
        self.get = self._variable.get

    def set(self, recorder: Recorder | None) -> Token[Recorder | None]:
        token = self._variable.set(recorder)
        self._tell()
        return token

    def reset(self, token: Token[Recorder | None]) -> None:
        self._variable.reset(token)
        self._tell()

    def _tell(self) -> None:
        if self._routers.native:
            self._routers.native.record(self.get() is not None)


class Routers:
    """The databases that this process has opened, by absolute path. Layers and graphs hold only that text."""

    def __init__(self) -> None:
        self.recorder = _CurrentRecorder(self)
        self.native: Native | None = None  # there is none without a GPU
        self.openings = 0  # each may change a choice
        self._opened: dict[str, Router] = {}
        self._in_use: Router | None = None

    def open(
        self,
        db: str | os.PathLike[str],
        allow_predicted: bool,
        served: Served | None = None,
        *,
        for_all: bool = False,
    ) -> Router:
        """Reads a database, perhaps again, and makes it the one for calls that name none."""
        name = name_of(db)
        if name in self._opened:
            self._opened[name].read(name, allow_predicted, served)
        else:
            self._opened[name] = Router(name, allow_predicted, served)
        self._opened[""] = router = self._opened[name]
        if for_all:
            self._in_use = router
        self.openings += 1
        if self.native:
            self.native.forget()
        return router

    def use(self, db: str | os.PathLike[str], allow_predicted: bool) -> Router:
        """Opens a database, which then also stands in for any that has not been opened."""
        return self.open(db, allow_predicted, for_all=True)

    def router(self, name: str) -> Router:
        return self._opened.get(name) or self._in_use or self._found(name)

    def name_without_path(self, router: Router) -> str:
        """Another name for an open database, which tells only its content."""
        self._opened[name := f"<{router.digest[:16]}>"] = router
        return name

    def route(self, name: str, workload: str, device: int) -> int:
        """What the native operator asks for, on a workload's first call."""
        assert self.native is not None
        return self.router(name).route(named_workload(workload), torch.device("cuda", device), self.native)

    def _found(self, name: str) -> Router:
        advice = "call tuner.torch.use(db) first"
        if not name:
            raise InputError(f"torch.ops.tuner.linear has no database: {advice}")
        try:
            router = self._opened.get(name_of(name)) or Router(name, allow_predicted=False)
        except TunerError as error:
            raise type(error)(f"{error}. To serve this model from another database, {advice}") from error
        return self._opened.setdefault(name, self._opened.setdefault(name_of(name), router))


def gpu_of(device: torch.device) -> Gpu | None:
    """The GPU behind a device of PyTorch's, or None if our kernels cannot run there."""
    with contextlib.suppress(CudaError, InputError):
        return _gpu_behind(device)
    return None


def checked_gpu(device: torch.device) -> Gpu:
    return gpu_of(device) or _gpu_behind(device)


def _gpu_behind(device: torch.device) -> Gpu:
    if device.type != "cuda":
        raise InputError(f"its tensors must be on a CUDA device, and are on {device}")
    return gpu_at(torch.cuda.current_device() if device.index is None else device.index)


def name_of(db: str | os.PathLike[str]) -> str:
    if not isinstance(db, str | os.PathLike):
        raise InputError(f"db must be the path of a database or a bundle, not {type(db).__name__}")
    try:
        return str(Path(db).expanduser().absolute())
    except RuntimeError as error:
        raise InputError(f"cannot find the home folder in {db}") from error


ROUTERS = Routers()
