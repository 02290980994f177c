"""The PyTorch profiler's trace, which is streamed, since it can reach gigabytes."""

import functools
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from tuner.shapes.document import Document, Head
from tuner.shapes.formats.pytorch.arguments import FIELDS, arguments_of
from tuner.shapes.formats.pytorch.labels import without_broken_labels
from tuner.shapes.formats.pytorch.operators import MULTIPLIES, PARAMETERS, call_items
from tuner.shapes.json_stream import streamed_items
from tuner.shapes.json_values import json_start
from tuner.shapes.limits import MAX_SHAPES
from tuner.shapes.rows import BadRow, Format, Item, Notice, Options, Unsupported

_SIGNS = re.compile(r'"(traceEvents|deviceProperties)"\s*:\s*\[|"ph"\s*:\s*"[XMi]"')
_OPERATORS = ("cpu_op", "Operator", None)  # their category, from the newest release to the oldest
_GRAPH_LAUNCHES = ("cudaGraphLaunch", "cuGraphLaunch", "hipGraphLaunch")
_LATEST_US = 2**63 // 1000
_LINEAR = "aten::linear"
_EXPERTS = "moe_forward"  # vLLM's operator, which has products of its own beside any call inside it
_HOW = "record it with torch.profiler.profile(record_shapes=True), and with the CPU among its activities"
_GRAPHS = "a CUDA graph's replays show no products; record its capture, or a run without graphs"


class _Thread:
    """A thread's calls. Arrays hold them, since there may be millions, in any order."""

    def __init__(self) -> None:
        self.starts, self.ends, self.calls = array("q"), array("q"), array("i")

    def in_order(self) -> Iterator[tuple[int, int, int]]:
        """Each call's start, end and number, with a call before those inside it."""
        import numpy as np  # the commands start without it

        for at in np.lexsort((-np.asarray(self.ends), np.asarray(self.starts))).data:
            yield self.starts[at], self.ends[at], self.calls[at]


class _Trace:
    """The calls that may be products, and when each ran."""

    def __init__(self) -> None:
        self.calls: list[tuple[str, list[Any]]] = []  # the distinct ones: a name, and the lists of `FIELDS`
        self.has_graphs = False
        self._numbers: dict[str, int] = {}
        self._threads: dict[tuple[Any, Any], _Thread] = defaultdict(_Thread)

    def add(self, event: dict[str, Any]) -> None:
        name = event.get("name", "")
        if name in _GRAPH_LAUNCHES:
            self.has_graphs = True
        elif event.get("cat") in _OPERATORS and _multiplies(name) and event.get("ph") == "X":
            given = event.get("args") or {}
            call = name, [given.get(field) for field in FIELDS] if name in PARAMETERS else []
            if (number := self._numbers.setdefault(repr(call), len(self.calls))) == len(self.calls):
                self.calls.append(call)
                if number >= MAX_SHAPES:
                    raise BadRow(1, f"there are more distinct calls than the limit of {MAX_SHAPES:,}")
            thread, start = self._threads[event.get("pid"), event.get("tid")], _nanoseconds(event["ts"])
            thread.starts.append(start)
            thread.ends.append(start + _nanoseconds(event["dur"]))
            thread.calls.append(number)

    def products(self) -> Counter[tuple[int, bool]]:
        """How often each call did the work itself, and whether that was inside a linear.

        A linear, autocast or a tensor's subclass passes its work to a call inside it.
        """
        counts: Counter[tuple[int, bool]] = Counter()
        for thread in self._threads.values():
            around: list[tuple[int, int, bool]] = []  # the end and the key of each call that is under way
            is_counted = False  # the innermost of those
            for start, end, number in thread.in_order():
                while around and around[-1][0] <= start:
                    around.pop()
                    is_counted = False
                in_linear = False
                if around:
                    _, outer, outer_in_linear = around[-1]
                    if _is_a_step_of(self.calls[outer][0], self.calls[number][0]):
                        continue
                    counts[outer, outer_in_linear] -= is_counted and _EXPERTS not in self.calls[outer][0]
                    in_linear = outer_in_linear or self.calls[outer][0] == _LINEAR
                around.append((end, number, in_linear))
                counts[number, in_linear] += 1
                is_counted = True
        return +counts


@functools.lru_cache(maxsize=4096)
def _multiplies(name: str) -> bool:
    is_operator = "::" in name and not name.startswith("autograd::")
    return (
        name in PARAMETERS
        or name.startswith("triton_tem_")
        or (is_operator and bool(MULTIPLIES.search(name)))
    )


@functools.lru_cache(maxsize=256)
def _is_a_step_of(outer: str, inner: str) -> bool:
    """Whether the inner call only helps to compute the outer, as on a CPU, whose types or batch it lacks."""
    if outer in PARAMETERS and ("scaled_mm" in outer or "int_mm" in outer):
        return inner != outer and inner.startswith("aten::")
    return outer in PARAMETERS and "bmm" in outer and inner.startswith("aten::addmm")


def _nanoseconds(microseconds: Any) -> int:
    if not -_LATEST_US < microseconds < _LATEST_US:  # a huge exponent would take long to write out
        raise OverflowError
    return int(microseconds * 1000)


def _read(document: Document, options: Options) -> Iterator[Item]:
    trace = _Trace()
    path = "item" if json_start(document.head).startswith("[") else "traceEvents.item"
    for number, event in enumerate(streamed_items(without_broken_labels(document.blocks()), path), 1):
        try:
            trace.add(event)
        except (AttributeError, KeyError, TypeError, OverflowError) as error:
            cause = "is not an object with a name, numbers as ts and dur, and an object as args"
            raise BadRow(1, f"event {number:,} {cause}") from error
    products, shapeless = trace.products(), 0
    if not products:
        raise BadRow(1, f"the trace has no matrix products; {_GRAPHS if trace.has_graphs else _HOW}")
    for (number, in_linear), times in products.items():
        name, lists = trace.calls[number]
        if name in PARAMETERS and not lists[0]:
            shapeless += times
        else:
            yield from call_items(
                1, times, name, functools.partial(arguments_of, *lists), in_linear=in_linear
            )
    if shapeless and not any(lists and lists[0] for _, lists in trace.calls):
        raise BadRow(1, f"the trace has no shapes; {_HOW}")
    if shapeless:
        yield Unsupported(1, "calls that were recorded without record_shapes=True", shapeless)
    if trace.has_graphs:
        yield Notice(_GRAPHS)


def _detect(head: Head) -> bool:
    return bool(_SIGNS.search(json_start(head)))


FORMAT = Format("torch-profiler", "a PyTorch profiler trace", _detect, _read)
