"""What keeps a large database fast must not change what is read or written."""

import pickle
from dataclasses import replace

import pytest

from tests.api.stored import FAST, GEMM, SLOW, record, store
from tests.support.released import released
from tuner.api.merging import merge_databases
from tuner.database import Database, kernels
from tuner.hardware import A100, H100
from tuner.plan import Kernel, Plan
from tuner.plan.storage import plan_to_json


def records_in(path):
    with Database(path) as database:
        return database.records()


def test_a_merge_copies_kernels_without_decoding_or_compressing_them(tmp_path, monkeypatch):
    records = [record(), record(schedule=SLOW)]
    source, target = store(tmp_path / "a.db", *records), tmp_path / "b.db"
    with monkeypatch.context() as patch:
        patch.delattr(kernels, "plan_from_json")
        patch.delattr(kernels.zlib, "compress")
        counts = [counts for _, counts in merge_databases(target, [source, source], pytest.fail)]
    assert counts == [{("records", True): 2}, {("records", False): 2}]
    assert records_in(target) == records


def test_a_plan_of_an_earlier_version_is_stored_in_todays(tmp_path):
    old = records_in(released(1, tmp_path / "old.db"))
    with Database(store(tmp_path / "new.db", *old)) as database:
        stored = [text for (text,) in database.tables.run("SELECT plan FROM records ORDER BY id")]
    assert stored == [plan_to_json(each.kernel.plan) for each in old]


def test_a_stored_kernel_is_a_value_like_any_other(tmp_path):
    path, plain = store(tmp_path / "a.db", record()), record().kernel
    (first,), (second,) = records_in(path), records_in(path)
    assert plain == first.kernel == second.kernel == pickle.loads(pickle.dumps(first.kernel))
    assert hash(first.kernel) == hash(plain) and first.kernel.plan is second.kernel.plan
    changed = replace(first, kernel=replace(first.kernel, plan=Plan((), workspace_bytes=8)))
    assert changed.kernel != first.kernel
    (read,) = records_in(store(path, changed))
    assert read.kernel == Kernel(plain.cubin, changed.kernel.plan)


def test_a_write_that_is_rolled_back_leaves_no_id_behind(tmp_path):
    wanted, other = record(), record(replace(GEMM, m=1), FAST, gpu=A100)
    with Database(tmp_path / "a.db", create=True) as database:
        with pytest.raises(KeyboardInterrupt), database.tables.transaction():
            database.tables.insert_record(wanted)
            raise KeyboardInterrupt
        for each in (other, wanted):
            database.replace_records(each.gemm, each.gpu, each.status, [each])
        assert database.records() == [other, wanted]


def test_the_latest_comparison_is_found_without_a_scan_and_follows_other_writers(tmp_path):
    gemms, steps = [replace(GEMM, m=m) for m in range(1, 101)], []
    with Database(path := tmp_path / "a.db", create=True) as writer, Database(path) as reader:
        assert reader.latest_comparison(gemms[0], H100) is None
        for gemm in gemms:
            writer.add_comparison(gemm, H100, {"m": gemm.m})
        assert [reader.latest_comparison(gemm, H100)["m"] for gemm in gemms] == [gemm.m for gemm in gemms]
        reader.tables.connection.set_progress_handler(lambda: steps.append(1), 1)
        assert reader.latest_comparison(gemms[0], H100) == {"m": 1} and len(steps) < 2 * len(gemms)
        writer.add_comparison(gemms[0], H100, {"m": 0})
        assert [reader.latest_comparison(gemms[0], gpu) for gpu in (H100, A100)] == [{"m": 0}, None]
