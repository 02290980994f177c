"""The install for serving that docs/serving.md gives, in an environment with nothing else."""

import json
import os
import re
import subprocess
import sys
import venv
from dataclasses import replace
from pathlib import Path

import pytest

from tests.runtime.host_kernel import record_of
from tuner.database import Database
from tuner.plan import Call, Kernel, Launch, Plan, Scalar
from tuner.workload import Gemm

ROOT = Path(__file__).parents[2]
PROGRAM = """
import ctypes, importlib.metadata, json, struct, sys, tuner

new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_char_p] * 3)(("PyCapsule_New", ctypes.pythonapi))

class Tensor:
    name = b"dltensor"
    def __init__(self, address, *shape):
        self.shape = (ctypes.c_int64 * 2)(*shape)  # dense float16, 256 bytes into its memory
        fields = address - 256, 2, 0, 2, 2, 16, 1, ctypes.addressof(self.shape), 0, 256
        self.header = struct.pack("QiiiBBHQQQ", *fields)
    def __dlpack_device__(self):
        return 2, 0
    def __dlpack__(self, *, stream):
        assert stream == 7
        return new_capsule(self.header, self.name, None)

tuner.load(sys.argv[1]).mm(Tensor(4096, 5, 8), Tensor(8192, 8, 8), out=Tensor(12288, 5, 8), stream=7)
print(json.dumps([each.name for each in importlib.metadata.distributions()]))
"""


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("install")
    venv.create(folder / "venv", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    offline = ["--no-deps", "--no-index"]
    subprocess.run([*pip, "wheel", *offline, "--no-build-isolation", ROOT, "-w", folder], check=True)
    python = folder / "venv/bin/python"
    subprocess.run([*pip, "--python", python, "install", *offline, *folder.glob("tuner-*.whl")], check=True)
    return python.parent


def run(*command, cwd, **settings):
    """With no PATH, so with no compiler, and with nowhere to keep a build."""
    settings |= {"PATH": "", "TUNER_CACHE": os.devnull}
    return subprocess.run(command, env=settings, cwd=cwd, capture_output=True, text=True)


def test_the_wheel_alone_serves_from_a_read_only_database(programs, driver, tmp_path):
    launch = Launch("gemm", (1, 1, 1), (32, 1, 1), (Scalar("a", Call.a, 64), Scalar("m", Call.m)))
    record = replace(record_of(Gemm(16, 8, 8)), kernel=Kernel(b"won", Plan((launch,))))
    with Database(path := tmp_path / "records.db", create=True) as database:
        database.replace_records(record.gemm, record.gpu, record.status, [record])
    stored = path.read_bytes()
    path.chmod(0o444)
    tmp_path.chmod(0o555)
    done = run(programs / "python", "-c", PROGRAM, path, cwd=tmp_path, LD_LIBRARY_PATH=str(driver))
    tmp_path.chmod(0o755)
    assert done.returncode == 0, done.stderr
    _, launched, packages = map(json.loads, done.stdout.splitlines())
    assert (launched["arguments"], packages) == ([4096, 5], ["tuner"])
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], stored)


@pytest.mark.parametrize(
    "command", [("tuner", "db", "list"), ("tune-gemm", "8x8x8"), ("python", "-c", "import tuner; tuner.tune")]
)
def test_what_needs_more_says_what_to_install(programs, tmp_path, command):
    done = run(programs / command[0], *command[1:], cwd=tmp_path)
    assert done.returncode == 1
    assert re.search(
        r"is not installed.*pip install .*apache-tvm==.*xgboost-cpu", done.stderr.splitlines()[-1]
    )
    assert ("Traceback" in done.stderr) == (command[0] == "python")
