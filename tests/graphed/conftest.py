import gc

import pytest

from tests.support.cpu_graphs import graphs_on


@pytest.fixture
def replays(device):
    with graphs_on(device) as seen:
        yield seen


@pytest.fixture(scope="module", autouse=True)
def _free_graphs():
    """Collected during a later test's capture, a graph would fail it."""
    yield
    gc.collect()
