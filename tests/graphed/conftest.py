import pytest

from tests.support.cpu_graphs import graphs_on


@pytest.fixture
def replays(device):
    with graphs_on(device) as seen:
        yield seen
