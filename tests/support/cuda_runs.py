"""Ways to run a function on the GPU that both families' tests use."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile


def _is_small(gpu):
    return gpu.multi_processor_count < 128 or gpu.shared_memory_per_block_optin < 227 * 1024


on_a_large_gpu = pytest.mark.skipif(
    torch.cuda.is_available() and _is_small(torch.cuda.get_device_properties()),
    reason="its sizes take that path only on a GPU as large as an H100",
)


def kernels_of(function):
    """The function's result, and the names of the kernels that it launched."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        result = function()
        torch.cuda.synchronize()
    return result, [event.name for event in profiler.events() if event.device_type.name == "CUDA"]


def in_one_launch_each_way(step):
    result, names = kernels_of(step)
    assert sum("on_chip_kernel" in name for name in names) == 2, names
    return result


def shape_beyond_the_chip(dtype, channels=64):
    """Rows and channels that take a quarter more than all the shared memory there is."""
    gpu = torch.cuda.get_device_properties()
    room = gpu.shared_memory_per_block_optin * gpu.multi_processor_count
    return 5 * room // (4 * channels * dtype.itemsize) | 1, channels


def run_side_by_side(functions, repeats):
    """Each function's results from a side stream of its own, with all the streams busy at once."""
    streams = [torch.cuda.Stream() for _ in functions]
    results = [[] for _ in functions]
    torch.cuda.synchronize()
    # The host is slower than the kernels, so they overlap only if they queue up behind one gate.
    torch.cuda._sleep(400_000_000)
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
    for _ in range(repeats):
        for function, stream, own in zip(functions, streams, results, strict=True):
            with torch.cuda.stream(stream):
                own.append(function())
    torch.cuda.synchronize()
    return results
