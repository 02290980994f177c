import gc

import pytest

from tuner.errors import CudaError
from tuner.runtime.devices import gpu_at


def pytest_collection_modifyitems(items):
    try:
        gpu_at(0)
    except CudaError as error:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {error}"))


def pytest_collection_finish():
    """Each full collection of garbage would take a second over PyTorch, TVM and the tests themselves."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests compile for real, and leave the user's cache alone."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
