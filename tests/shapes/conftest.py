import pytest

from tuner.shapes import read_shapes


@pytest.fixture
def notices():
    return []


@pytest.fixture
def read(tmp_path, monkeypatch, notices):
    """Save the content as `list.csv`, and read it with the given flags."""
    monkeypatch.chdir(tmp_path)

    def read(content, **flags):
        (tmp_path / "list.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_shapes(["list.csv"], flags, notices.append)

    return read
