"""The file format, and how a file is opened. `docs/database.md` describes both."""

import shlex
import sqlite3
from contextlib import closing
from pathlib import Path

from tuner.database.checks import COVERED
from tuner.database.locations import check_writable, is_staged, mount_with_local_locks
from tuner.errors import DatabaseError

APPLICATION_ID = int.from_bytes(b"GEMM")
FORMAT_VERSION = 6
_FIRST_RELEASED_FORMAT = 5
BUSY_TIMEOUT_S = 60
_SMALLEST_PAGE_BYTES = 512

_CONTEXT = """
    workload INTEGER NOT NULL REFERENCES workloads,
    gpu INTEGER NOT NULL REFERENCES gpus,
    environment INTEGER NOT NULL REFERENCES environments,
    schedule TEXT NOT NULL,
    created TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ', 'now'))
"""
# SQLite uses a partial index only for a query that repeats its condition. A damaged outcome meets this one.
FAILED_ON_GPU = "outcome NOT IN ('timed', 'build_failed', 'rejected', 'aborted')"
SUBJECT_KEYS = "(SELECT key FROM workloads WHERE id = workload), (SELECT key FROM gpus WHERE id = gpu)"
_UPGRADE_FROM_5 = (
    f"CREATE INDEX IF NOT EXISTS failed_trials ON trials (workload) WHERE {FAILED_ON_GPU}",
    *(f"ALTER TABLE {table} ADD COLUMN row_crc INTEGER" for table in COVERED),
    *(f"ALTER TABLE {table} ADD COLUMN isolated_us REAL" for table in ("records", "unbuilt")),
    *(f"ALTER TABLE {table} ADD COLUMN is_burst INTEGER" for table in ("records", "unbuilt")),
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_STATEMENTS = (
    "CREATE TABLE workloads (id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE)",
    "CREATE TABLE gpus (id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, description TEXT NOT NULL)",
    "CREATE TABLE environments (id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE)",
    "CREATE TABLE binaries (id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, cubin BLOB NOT NULL)",
    f"""CREATE TABLE trials (
        id INTEGER PRIMARY KEY, {_CONTEXT}, outcome TEXT NOT NULL, time_us REAL, detail TEXT NOT NULL,
        rules TEXT NOT NULL
    )""",
    "CREATE INDEX trials_by_workload ON trials (workload, gpu)",
    "CREATE INDEX trials_by_gpu ON trials (gpu)",
    f"""CREATE TABLE records (
        id INTEGER PRIMARY KEY, {_CONTEXT}, status TEXT NOT NULL, time_us REAL, trials INTEGER NOT NULL,
        binary INTEGER NOT NULL REFERENCES binaries, plan TEXT NOT NULL, plan_checksum TEXT NOT NULL,
        first_m INTEGER, crc INTEGER, card_uuid TEXT
    )""",
    "CREATE INDEX records_by_workload ON records (workload, gpu)",
    "CREATE INDEX safe_records ON records (workload, gpu) WHERE status = 'safe'",
    f"""CREATE TABLE unbuilt (
        id INTEGER PRIMARY KEY, {_CONTEXT}, status TEXT NOT NULL, time_us REAL, trials INTEGER NOT NULL,
        first_m INTEGER, card_uuid TEXT
    )""",
    "CREATE INDEX unbuilt_by_workload ON unbuilt (workload, gpu)",
    """CREATE TABLE comparisons (
        id INTEGER PRIMARY KEY, workload INTEGER NOT NULL REFERENCES workloads,
        gpu INTEGER NOT NULL REFERENCES gpus, data TEXT NOT NULL
    )""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    *_UPGRADE_FROM_5,
)


def connect(path: Path, create: bool) -> sqlite3.Connection:
    """Opens a database of ours. Any other file is refused, and left as it is."""
    if path.is_dir():
        raise DatabaseError(f"{path} is a directory, not a database")
    if path.exists() and 0 < path.stat().st_size < _SMALLEST_PAGE_BYTES:  # SQLite takes one byte for none
        raise DatabaseError(f"{path} is not a tuner database")
    if create:
        check_writable(path)
        path.parent.mkdir(parents=True, exist_ok=True)
    elif not path.exists():
        raise _absence(path)
    _check_without_checkpoint(path)
    address = f"{path.resolve().as_uri()}?{_access(path, create)}"
    connection = sqlite3.connect(address, uri=True, timeout=BUSY_TIMEOUT_S, isolation_level=None)
    try:
        if create:
            _create_if_blank(connection)
        elif not _pragma(connection, "page_count"):  # its first writer was killed, or found no room
            raise _absence(path)
        _check_format(connection, path)
    except BaseException:
        connection.close()
        raise
    connection.row_factory = sqlite3.Row
    return connection


def _access(path: Path, create: bool) -> str:
    # `rw` falls back to reading where the file is write-protected, and unlike `ro` it can roll back what a
    # killed writer left. The rollback journal, unlike WAL, needs no writable folder for reading.
    mode = "rwc" if create else "rw"
    if mount_with_local_locks(path) is None:
        return f"mode={mode}"
    # Here a live writer on another machine looks like a killed one, and asking for a lock may even fail.
    return f"mode={mode if is_staged(path) else 'ro'}&nolock=1"


def mark_current(connection: sqlite3.Connection, path: Path) -> None:
    """Upgrades a file of format 5. Call it within a write's transaction."""
    if _check_format(connection, path) < FORMAT_VERSION:  # a newer release may have written since the opening
        for statement in _UPGRADE_FROM_5:
            connection.execute(statement)


def _absence(path: Path) -> DatabaseError:
    command = f"tune-gemm SHAPES --db {shlex.quote(str(path))}"
    return DatabaseError(f"there is no database at {path}; make one with: {command}")


def _check_without_checkpoint(path: Path) -> None:
    """Refuses another program's database read-only, since closing it would move its WAL into it."""
    if path.exists() and Path(f"{path.resolve()}-wal").exists():
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?immutable=1", uri=True)) as connection:
            _check_format(connection, path)


def _pragma(connection: sqlite3.Connection, name: str) -> int:
    return connection.execute(f"PRAGMA {name}").fetchone()[0]


def _create_if_blank(connection: sqlite3.Connection) -> None:
    if _pragma(connection, "page_count"):
        return
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        if not _pragma(connection, "schema_version"):  # another process may have come first
            for statement in _STATEMENTS:
                connection.execute(statement)


def _check_format(connection: sqlite3.Connection, path: Path) -> int:
    if _pragma(connection, "application_id") != APPLICATION_ID:
        raise DatabaseError(f"{path} is not a tuner database")
    if (version := _pragma(connection, "user_version")) > FORMAT_VERSION:
        raise DatabaseError(
            f"{path} has format {version}, and this release reads {FORMAT_VERSION}: upgrade tuner"
        )
    if version < _FIRST_RELEASED_FORMAT:
        raise DatabaseError(
            f"{path} has format {version}, which was never released. "
            "Convert it with tuner 0.1.0: tuner db merge FILE --db NEW.db"
        )
    return version
