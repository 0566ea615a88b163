import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache, unless they chose one."""
    with pytest.MonkeyPatch.context() as patch:
        if "DFLOWC_CACHE_DIR" not in os.environ:
            patch.setenv("DFLOWC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
