import pytest

from cfxlab.utils.cache import Cache


@pytest.fixture
def private_cache(tmp_path, monkeypatch):
    """Give the test an empty default cache that it may clear, but which shares the session's trained networks."""
    directory = tmp_path / "private_cache"
    directory.mkdir()
    for namespace in ("networks", "locks"):  # the locks keep two workers from training in the same directory
        shared_directory = Cache().get_directory(namespace)
        shared_directory.mkdir(parents=True, exist_ok=True)
        (directory / shared_directory.name).symlink_to(shared_directory)
    monkeypatch.setenv("CFXLAB_CACHE", str(directory))
