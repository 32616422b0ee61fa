"""Streams that torch didn't make, and a first backward beside a running kernel.

Each runs in a process of its own, since a fault would hang it.
"""

import copy
import ctypes
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import syncnorm
from tests.batch_norm.paths import in_stages
from tests.support import jobs

pytestmark = pytest.mark.gpu

PER_THREAD, NON_BLOCKING = 2, 1  # cudaStreamPerThread and cudaStreamNonBlocking
STEPS = 50


def run_alone(function, *arguments):
    call = f"from {__name__} import {function.__name__} as run; run(*{arguments!r})"
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    status, output = jobs.run(
        [sys.executable, "-c", call], "cuda", CUDA_MODULE_LOADING="LAZY", **loopback
    )
    assert status == 0, output


def join_alone():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)


def check_four_layers(exchange, run_all):
    """`run_all` gets four functions, each of which runs one layer many times."""
    join_alone()
    layers = [syncnorm.SyncBatchNorm(8, exchange=exchange, device="cuda") for _ in range(4)]
    twins = copy.deepcopy(layers)
    # Few channels are split over blocks, which then need the workspace.
    inputs = [torch.randn(16, 8, 56, 56, device="cuda") + index for index in range(4)]
    expected = [[twin(x) for _ in range(STEPS)] for twin, x in zip(twins, inputs, strict=True)]
    torch.cuda.synchronize()

    def steps(layer, x):
        torch.cuda._sleep(400_000_000)  # so that the launches queue up, and then overlap
        # The autograd graph keeps all results alive. torch's allocator goes by the handle too.
        return [layer(x) for _ in range(STEPS)]

    results = run_all([lambda own=own: steps(*own) for own in zip(layers, inputs, strict=True)])
    torch.cuda.synchronize()
    assert_close(results, expected, rtol=0, atol=0)
    for layer, twin in zip(layers, twins, strict=True):
        assert_close(layer.state_dict(), twin.state_dict(), rtol=0, atol=0)
    dist.destroy_process_group()


def on_per_thread_streams(exchange):
    together = threading.Barrier(4)

    def run(function):
        with torch.cuda.stream(torch.cuda.ExternalStream(PER_THREAD)):
            together.wait()
            return function()

    with ThreadPoolExecutor(4) as threads:
        check_four_layers(exchange, lambda functions: list(threads.map(run, functions)))


def on_streams_destroyed_early(exchange):
    driver = ctypes.CDLL("libcuda.so.1")

    def run(function):
        handle = ctypes.c_void_p()
        assert driver.cuStreamCreate(ctypes.byref(handle), NON_BLOCKING) == 0
        with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
            results = function()
        assert driver.cuStreamDestroy_v2(handle) == 0
        return results

    check_four_layers(exchange, lambda functions: list(map(run, functions)))


@pytest.mark.parametrize("exchange", ["local", "peer"])
@pytest.mark.parametrize("streams", [on_per_thread_streams, on_streams_destroyed_early])
def test_streams_that_share_a_handle_give_the_bits_of_a_serial_run(streams, exchange):
    run_alone(streams, exchange)


def first_backward_beside_a_kernel(exchange, forward_in_stages):
    join_alone()
    layer = syncnorm.SyncBatchNorm(64, exchange=exchange, activation="relu", device="cuda")
    x, grad = (torch.randn(8, 64, 28, 28, device="cuda") for _ in range(2))
    bucket = torch.cuda.Stream()
    # Leaves autograd's thread started, torch's kernel loaded, and memory in the allocator.
    torch.autograd.grad(x.requires_grad_().view_as(x), x, grad)
    torch.cuda._sleep(1)
    spare = [torch.empty_like(each) for each in (x, layer.weight) for _ in range(8)]
    del spare

    output = (in_stages(layer) if forward_in_stages else layer)(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(bucket):
        torch.cuda._sleep(10_000_000_000)
    torch.autograd.grad(output, [x, *layer.parameters()], grad)
    torch.cuda.current_stream().synchronize()
    assert not bucket.query(), "backward waited for the other stream's kernel"
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("exchange", "forward_in_stages"), [("collective", False), ("peer", False), ("peer", True)]
)
def test_a_first_backward_that_exchanges_waits_for_no_other_kernel(exchange, forward_in_stages):
    run_alone(first_backward_beside_a_kernel, exchange, forward_in_stages)
