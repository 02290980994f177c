from scripts.benchmarks import large_database
from tests.api.stored import FAST
from tuner.database import Database
from tuner.hardware import H200


def test_each_lookup_finds_its_rows_and_none_scans_the_trials(tmp_path):
    large_database.make(path := tmp_path / "large.db", shapes=3, trials=30, schedules=[FAST])
    found = {name: lookup(path, H200) for name, lookup in large_database.LOOKUPS.items()}
    assert [len(each) for each in found.values() if isinstance(each, list)] == [10, 2, 30, 1, 3]
    with Database(path) as database:
        connection, statements = database.tables.connection, []
        connection.set_trace_callback(statements.append)
        database.trials(large_database.gemm_at(1), H200), database.trials(gpu=H200, newest=5)
        connection.set_trace_callback(None)
        plans = [str([*map(tuple, connection.execute(f"EXPLAIN QUERY PLAN {each}"))]) for each in statements]
    assert ("trials_by_workload" in plans[0], "trials_by_gpu" in plans[1]) == (True, True)
    assert "TEMP B-TREE" not in plans[1]


def test_a_command_is_timed_in_a_process_of_its_own_on_the_database(tmp_path):
    large_database.make(path := tmp_path / "large.db", shapes=3, trials=3, schedules=[FAST], comparisons=True)
    with Database(path) as database:
        assert [gemm.m for gemm, _ in database.latest_comparisons()] == [16, 32, 48]
    bare, load = large_database.command_rows(path, ["python", "tuner.load"])
    assert bare["status"] == load["status"] == 0 < bare["processor_s"] < load["processor_s"]
