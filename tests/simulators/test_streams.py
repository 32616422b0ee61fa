"""Launches that share a workspace never overlap, whatever their streams. Needs no GPU."""

import pytest

from tests.simulators.harness import Simulator

SOURCES = ["streams.cpp", "batch_norm/comm/workspace.cu", "common/launch_order.cu"]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    simulator = Simulator("streams", tmp_path_factory.mktemp("streams"))
    simulator.build("streams", SOURCES)
    return lambda name: simulator.sweep("streams", name, "sm_90-H100")


def test_threads_share_a_handle_but_not_a_stream(sweep):
    assert sweep("threads") == {"any"}


def test_a_destroyed_stream_is_waited_for_and_never_used_again(sweep):
    assert sweep("destroyed streams") == {"any"}


def test_no_event_crosses_the_edge_of_a_capture(sweep):
    assert sweep("captures") == {"any"}


def test_one_of_torchs_own_streams_needs_no_event(sweep):
    assert sweep("own stream") == {"any"}
