import contextlib
import os
import pkgutil

import pytest
import torch
import torch.distributed as dist

import tests
from syncnorm import _native

# Unasked, pytest shows a failed assertion's values only in test files, and not in their helpers.
pytest.register_assert_rewrite(
    *(each.name for each in pkgutil.iter_modules(tests.__path__, "tests.") if each.ispkg)
)

from tests.support.ranks import RankPool  # noqa: E402

# Streams that wait for each other must not share a hardware queue.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
        if _native.find_kernels() is None:
            pytest.fail("a GPU is present but the kernels aren't built: `python -m syncnorm build`")


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="session", params=DEVICES)
def ranks(request):
    """Four ranks: on the CPU over gloo, or on the GPUs over NCCL."""
    _native.load()
    pool = RankPool(request.param)
    yield pool
    pool.stop()


@contextlib.contextmanager
def _group_of_one(device):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        backend = "nccl" if device == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        try:
            yield torch.device(device)
        finally:
            dist.destroy_process_group()


@pytest.fixture
def alone():
    """Makes this process a job of one rank, on the CPU."""
    with _group_of_one("cpu"):
        yield


@pytest.fixture
def alone_on(device):
    """The same on each device, which it gives."""
    with _group_of_one(device) as chosen:
        yield chosen


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
