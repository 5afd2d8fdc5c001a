import pytest
import tensorflow

if tensorflow.__version__.startswith("1."):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="package")
def groups():
    from tests.distributed.ranks import Groups

    groups = Groups()
    yield groups
    groups.close()


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    """The suite itself may be running under SLURM."""
    from tests.distributed.ranks import launcher_variables

    for name in launcher_variables():
        monkeypatch.delenv(name)
