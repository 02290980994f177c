import subprocess
from pathlib import Path

import pytest

from tuner.toolkit import cuda_include_dir


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    """A folder for LD_LIBRARY_PATH, whose libcuda.so.1 only logs."""
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).parents[1] / "support/fake_driver.cc"
    command = ["c++", "-shared", "-fPIC", f"-I{cuda_include_dir()}", source, "-o", folder / "libcuda.so.1"]
    subprocess.run(command, check=True)
    return folder
