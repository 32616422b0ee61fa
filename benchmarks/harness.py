"""What the benchmarks share: the shapes, a group of one rank, and the tables."""

import contextlib
import importlib.metadata
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
import yaml

from runs import FINISHED, HEADING, TABLE_NAME, as_line

CONFIGS = Path(__file__).resolve().parents[1] / "configs"
SHAPES_FILE = CONFIGS / "benchmark.yaml"


def shapes(section: str) -> list[tuple[int, ...]]:
    return [tuple(shape) for shape in yaml.safe_load(SHAPES_FILE.read_bytes())[section]]


def installed_versions(*packages: str) -> Iterator[str]:
    for package in packages:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            yield f"{package} {importlib.metadata.version(package)}"


@contextlib.contextmanager
def gpu_run(*packages: str, device: str = "cuda") -> Iterator[None]:
    """Frames a script's tables with what `publish.py` needs: where they are from, and the end."""
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("The benchmarks need a CUDA device.")
    command = " ".join([f"benchmarks/{Path(sys.argv[0]).name}", *sys.argv[1:]])
    torch_versions = f"torch {torch.__version__}", f"CUDA {torch.version.cuda}"
    versions = ", ".join([*torch_versions, *installed_versions(*packages)])
    machine = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(f"{HEADING}`{command}` on {machine}, {versions}", flush=True)
    start = time.perf_counter()
    yield
    print(f"\n{FINISHED}{time.perf_counter() - start:.0f} s.\n", flush=True)


def join_group_of_one(device: str) -> None:
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    backend, gpu = ("nccl", torch.device("cuda", 0)) if device == "cuda" else ("gloo", None)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, device_id=gpu)


@contextlib.contextmanager
def group_of_one(device: str) -> Iterator[None]:
    join_group_of_one(device)
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def nccl_group_of_one(*packages: str) -> Iterator[None]:
    """A `gpu_run` with a process group."""
    with gpu_run(*packages), group_of_one("cuda"):
        yield


def print_row(*cells: object) -> None:
    print(as_line([str(cell) for cell in cells]), flush=True)


def print_header(*cells: str, table: str = "") -> None:
    """A script that prints several tables names each, as the page's regions do."""
    print(f"\n{TABLE_NAME}{table}\n" if table else "")
    print_row(*cells)
    print_row(*["---"] * len(cells))
