"""Ways to run a function on the GPU that both families' tests use."""

import torch
from torch.profiler import ProfilerActivity, profile


def kernels_of(function):
    """The function's result, and the names of the kernels that it launched."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        result = function()
        torch.cuda.synchronize()
    return result, [event.name for event in profiler.events() if event.device_type.name == "CUDA"]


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
