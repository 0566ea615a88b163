import os

import pytest

import dflowc as df


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache, unless they chose one."""
    with pytest.MonkeyPatch.context() as patch:
        if "DFLOWC_CACHE_DIR" not in os.environ:
            patch.setenv("DFLOWC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def healthy_runs(monkeypatch):
    """Every run of every test must account for its transactions, and need no rescue."""
    closed = []
    close = df.Run.close

    def close_and_note(run, *args, **kwargs):
        close(run, *args, **kwargs)
        closed.append(run.stats())

    monkeypatch.setattr(df.Run, "close", close_and_note)
    yield
    for stats in closed:
        assert stats["debug"]["rescues"] == 0
        assert stats["pushed"] == stats["finished"] + stats["failed"] + stats["dropped"]
