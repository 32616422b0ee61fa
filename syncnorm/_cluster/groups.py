"""The default process group, and smaller groups to synchronise over."""

import contextlib
import math
import os
import socket
import weakref
from datetime import timedelta
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist

from . import backends, collect, devices, mpi, rendezvous, switches, teardown
from .launchers import Launch, LaunchError, find_launch


class _Membership(NamedTuple):
    """What init_distributed settled for a default group."""

    device: torch.device
    node: str | None
    timeout: timedelta | None


_memberships: weakref.WeakKeyDictionary[Any, _Membership] = weakref.WeakKeyDictionary()


def init_distributed(
    *,
    backend: str | None = None,
    device: torch.device | str | int | None = None,
    timeout: timedelta | float | None = None,
) -> torch.device:
    """Start the default process group, and choose this rank's device.

    The call is the same under torchrun, mpirun (Open MPI or MPICH), srun and plain python, where
    the group has one rank. It sets the environment variables `RANK`, `WORLD_SIZE`, `LOCAL_RANK` and
    `LOCAL_WORLD_SIZE` for other libraries. If a default group exists already, it is kept, and the
    call returns the device for it. See docs/launching.md for each launcher.

    Args:
        backend: The name of one of torch's backends, such as "nccl", "gloo" or
            "cpu:gloo,cuda:nccl". None means NCCL on a GPU and gloo on the CPU.
        device: "cpu", "cuda", or one GPU, such as "cuda:1" or 1. "cuda" is the GPU whose number is
            the local rank, modulo the number of visible GPUs. None means "cuda" if there is a GPU,
            and otherwise "cpu".
        timeout: How long to wait for the ranks to meet, and for each collective, as a `timedelta`
            or in seconds. None means torch's default. A group that exists already keeps its own.

    Returns:
        This rank's `torch.device`. If that is a GPU, it is now the current one.

    Raises:
        RuntimeError: The ranks can't meet, or they disagree about the job. The message says what to
            change.
        ValueError: This process has no such device or backend; `device` or `backend` contradicts a
            group that exists already; or `timeout` isn't positive.
    """
    wanted, timeout = devices.wanted_device(device), _as_timedelta(timeout)
    if dist.is_initialized():
        return _adopt_group(backend, None if device is None else wanted)
    backend = backends.checked(backend, wanted)

    launch = find_launch()
    if launch.is_mpi:
        mpi.end_job_on_failure()
    store = rendezvous.meet(launch, timeout or dist.default_pg_timeout)
    host = socket.gethostname()
    places = rendezvous.gather(store, launch, "places", (host, launch.node or host, backend))
    hosts, nodes, chosen = zip(*places, strict=True)
    _refuse_together(store, launch, backends.refusal(chosen))
    node = nodes[launch.rank]
    local_rank = launch.local_rank
    if local_rank is None:
        local_rank = nodes[: launch.rank].count(node)

    own_device = devices.take(wanted, local_rank)
    taken = rendezvous.gather(store, launch, "devices", devices.identity(own_device))
    if backends.needs_gpu(backend):
        _refuse_together(store, launch, devices.sharing_refusal(taken, hosts))
    switches_of_ranks = rendezvous.gather(store, launch, "switches", switches.own())
    _refuse_together(store, launch, switches.refusal(switches_of_ranks))

    switches.adopt(switches_of_ranks)
    on_this_host = [each for each, where in zip(taken, hosts, strict=True) if where == host]
    if own_device.type == "cuda" and (notice := devices.sharing_notice(on_this_host)):
        devices.share_gpu_between_nccl_ranks(launch.rank)
        if launch.rank == hosts.index(host):
            print(notice, flush=True)
    if launch.one_machine:  # nothing needs to listen on its network
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    # NCCL_LAUNCH_ORDER_IMPLICIT stays off on purpose. It would hold an exchange until DDP's last
    # bucket has started, which costs overlap, and can deadlock ranks that use other parameters.

    with teardown.freed_at_exit(backend):
        dist.init_process_group(
            backend,
            store=dist.PrefixStore("group", store),
            rank=launch.rank,
            world_size=launch.size,
            timeout=timeout,
            device_id=own_device if backends.needs_gpu(backend) else None,
        )
    _memberships[dist.group.WORLD] = _Membership(own_device, node, timeout)
    _export(local_rank, nodes.count(node))
    return own_device


def new_sync_group(size: int | Literal["node"]) -> dist.ProcessGroup:
    """Divide the ranks into groups that synchronise separately, and return this rank's.

    An exchange within one machine costs less than one across many, and a few ranks' batches
    together are often enough for batch norm. Every rank must call this, with the same `size`. See
    docs/launching.md for the details.

    Args:
        size: A number, for groups of that many consecutive ranks, or "node", for one group on each
            machine. A number must divide the number of ranks.

    Returns:
        A `ProcessGroup` to pass as `process_group` to `convert` or `SyncBatchNorm`. If it holds all
        ranks, it is the default group itself.

    Raises:
        RuntimeError: There is no default process group yet. Call `init_distributed` first.
        TypeError: `size` is neither a whole number nor a string.
        ValueError: `size` is neither "node" nor a positive divisor of the number of ranks, or the
            ranks have passed different sizes.

    Example:
        device = syncnorm.init_distributed()
        group = syncnorm.new_sync_group("node")
        norm = syncnorm.SyncBatchNorm(8, process_group=group, device=device)
    """
    if size != "node":
        if isinstance(size, bool) or not isinstance(size, int | str):
            raise TypeError(f"size must be a whole number or 'node', but got {size!r}")
        if isinstance(size, str) or size < 1:
            raise ValueError(f"size must be a positive number or 'node', but got {size!r}")
    if not dist.is_initialized():
        raise RuntimeError("new_sync_group needs a process group: call init_distributed first")

    ranks, membership = dist.get_world_size(), _memberships.get(dist.group.WORLD)
    answers = collect.from_every_rank((size, _own_node(membership)), _served_device(membership))
    sizes, nodes = zip(*answers, strict=True)
    if len(set(sizes)) > 1:
        raise ValueError(f"every rank must ask for the same size, but they asked for {sizes}")
    if size != "node" and ranks % size:
        divisors = [each for each in range(1, ranks + 1) if ranks % each == 0]
        raise ValueError(
            f"{ranks} rank(s) can't be divided into groups of {size}; use one of {divisors}"
        )

    members: dict[object, list[int]] = {}
    for rank in range(ranks):
        members.setdefault(nodes[rank] if size == "node" else rank // size, []).append(rank)
    group: object = dist.group.WORLD
    if len(members) > 1:
        timeout = membership.timeout if membership else None
        group, _ = dist.new_subgroups_by_enumeration(list(members.values()), timeout)
    assert isinstance(group, dist.ProcessGroup)
    return group


def _as_timedelta(timeout: timedelta | float | None) -> timedelta | None:
    if timeout is None:
        return None
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"timeout must be a timedelta or a number of seconds, but got {timeout!r}")
    if not 0 < seconds < math.inf:
        raise ValueError(f"timeout must be positive and finite, but got {timeout!r}")
    return timedelta(seconds=seconds)


def _refuse_together(store: dist.Store, launch: Launch, refusal: str | None) -> None:
    """Every rank has the same `refusal`. Rank 0's store must last until all know it."""
    if refusal:
        with contextlib.suppress(LaunchError):
            rendezvous.gather(store, launch, "refused", None)
        raise LaunchError(refusal)


def _adopt_group(backend: str | None, wanted: torch.device | None) -> torch.device:
    """The device for a default group that exists already, whoever made it."""
    world, config = dist.group.WORLD, dist.get_backend_config()
    running = backends.names(config)
    assert world is not None
    if backend is not None and not backends.names(backend) <= running:
        raise ValueError(
            f"backend {backend!r} was asked for, but the process group exists already, "
            f"on {' and '.join(sorted(running))}"
        )
    membership = _memberships.get(world)
    settled = membership.device if membership else world.bound_device_id
    if settled is not None and wanted not in (None, settled, torch.device(settled.type)):
        raise ValueError(
            f"device '{wanted}' was asked for, but the process group exists already, on {settled}"
        )
    if membership:
        return devices.take(membership.device, 0)

    launch = _launch_of_group()
    local_rank = launch.local_rank if launch else None
    device = settled or wanted
    device = device or devices.wanted_device(None if backends.is_meant_for_gpus(config) else "cpu")
    if device == torch.device("cuda") and torch.cuda.current_device() != 0:
        device = torch.device("cuda", torch.cuda.current_device())  # the program has chosen
    device = devices.take(device, dist.get_rank() if local_rank is None else local_rank)
    _memberships[world] = _Membership(device, launch.node if launch else None, None)
    _export(local_rank, None)
    return device


def _launch_of_group() -> Launch | None:
    """None where the program made its ranks itself, so that no launcher describes them."""
    try:
        launch = find_launch()
    except LaunchError:
        return None
    return (
        launch if (launch.rank, launch.size) == (dist.get_rank(), dist.get_world_size()) else None
    )


def _own_node(membership: _Membership | None) -> str:
    source = membership or _launch_of_group()
    return (source.node if source else None) or socket.gethostname()


def _served_device(membership: _Membership | None) -> torch.device:
    if "cpu:" in dist.get_backend_config():
        return torch.device("cpu")
    settled = (
        membership.device if membership else getattr(dist.group.WORLD, "bound_device_id", None)
    )
    return settled or torch.device("cuda")


def _export(local_rank: int | None, local_size: int | None) -> None:
    values = {
        "RANK": dist.get_rank(),
        "WORLD_SIZE": dist.get_world_size(),
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": local_size,
    }
    os.environ.update({name: str(value) for name, value in values.items() if value is not None})
