"""Starts vLLM on a saved model with the plugin off and on, for the workloads that its config lists."""

from contextlib import contextmanager
from dataclasses import replace

from scripts.benchmarks.vllm_engine import Engine
from tests.gpu import test_vllm as plain
from tests.gpu.test_pytorch import stored
from tuner.shapes.rows import Options
from tuner.shapes.sources import read_list


def listed(model):
    options = Options(m=[range(1, 2)], engine="vllm")
    gemms = read_list([str(model / "config.json")], {}, print, print, options=options).gemms
    return [replace(each, m=plain.MOST_TOKENS, count=1) for each in gemms]


@contextmanager
def off_and_on(model, gemms, folder, gpu, jobs):
    """Yields both engines and the database. An engine takes a minute to start, so both start at once."""
    with Engine(model, None, folder / "stock", **plain.OPTIONS) as stock:
        db = stored(folder / "a.db", gemms, gpu, jobs, first_m=1)
        with Engine(model, db, folder, **plain.OPTIONS, enable_sleep_mode=True) as engine:
            yield stock, engine, db
