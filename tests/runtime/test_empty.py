"""A product with no rows, beside a record that serves every other M."""

import numpy as np
import pytest

import tuner
from tests.runtime.caller import Tensor
from tests.runtime.host_kernel import record_of
from tuner.hardware import H100
from tuner.runtime import server
from tuner.runtime.catalogue import Catalogue


def test_no_rows_load_and_launch_nothing(monkeypatch):
    monkeypatch.setattr(server, "gpu_at", lambda _: H100)
    monkeypatch.setattr(server, "LoadedKernel", lambda *_: pytest.fail("a kernel was loaded"))
    kernels = tuner.Kernels(Catalogue([record_of(tuner.Gemm(16, 40, 30))], "my.db", allow_predicted=False))
    a, b, out = (Tensor.of(np.ones(shape, "float16")) for shape in ((0, 30), (30, 40), (0, 40)))
    assert kernels.matmul(a, b, out=out, stream=0) is out
