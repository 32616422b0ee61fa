"""Bringing the ranks to one store, and to keys in it that no earlier attempt has written."""

import json
import os
import socket
import sys
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .._common.torch_compat import NCCL_FAILURE_KEY
from . import fresh_keys, mpi, waiting
from .launchers import Launch, LaunchError

_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.01

# Kept for a later group of this process: a server that rank 0 replaced could take a quicker rank's
# connection with it.
_connections: dict[tuple[object, ...], dist.Store] = {}


def meet(launch: Launch, timeout: timedelta) -> dist.Store:
    """Wait for every rank, and return an empty store that they share."""
    if launch.size == 1:
        return dist.HashStore()
    place = (launch.rank, launch.size, launch.address, launch.port)
    if place not in _connections:
        _connections[place] = _connect(launch, timeout)
    _connections[place].set_timeout(timeout)
    store = dist.PrefixStore(f"syncnorm/{launch.job}", _connections[place])
    if launch.rank != 0:
        return _learn_attempt(store, launch, timeout)
    fresh = _announce_attempt(store, launch, timeout)
    # torch would take an earlier attempt's failure for this one's, and abort the job minutes later.
    # Not sooner: until a node's new ranks are here, its old ones may still set the key.
    _connections[place].delete_key(NCCL_FAILURE_KEY)
    return fresh


def gather(store: dist.Store, launch: Launch, topic: str, value: Any) -> list[Any]:
    """Every rank's value. Rank 0 collects them, so that the requests grow only with the ranks."""
    try:
        store.set(f"{topic}/{launch.rank}", json.dumps(value))
        if launch.rank == 0:
            values = [json.loads(store.get(f"{topic}/{rank}")) for rank in range(launch.size)]
            store.set(topic, json.dumps(values))
        return list(json.loads(store.get(topic)))
    except dist.DistError as error:
        raise LaunchError(f"another rank ended or never came; see its output ({error})") from error


def _connect(launch: Launch, timeout: timedelta) -> dist.Store:
    address, port = launch.address, launch.port
    if address and port and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return _client(launch, address, port, timeout)
    if (world := _mpi_world(launch)) is not None:
        return _connect_through_mpi(world, launch, timeout)
    if launch.one_machine:
        address = _own_address(launch)
    if not (address and port):
        missing = "MASTER_PORT" if address else "MASTER_ADDR"
        raise LaunchError(
            f"this is rank {launch.rank} of {launch.size}, but {missing} is not set: "
            f"MASTER_ADDR and MASTER_PORT name rank 0's machine and a free port there"
        )
    if launch.rank == 0:
        return _server(launch, port, timeout)
    return _client(launch, address, port, timeout)


def _mpi_world(launch: Launch) -> Any:
    """MPI's world communicator, or None if the ranks are to meet without it.

    Where variables may differ, an address here doesn't show that others have one, so use MPI if it
    works. If it doesn't, a rank without an address raises, which ends the job.
    """
    has_address = launch.address and launch.port
    if not launch.is_mpi or (has_address and not launch.variables_may_differ):
        return None
    try:
        with waiting.noticed(launch, "other ranks to start MPI, which doesn't tell which"):
            return mpi.world(launch)
    except LaunchError:
        if has_address:
            return None
        raise


def _connect_through_mpi(world: Any, launch: Launch, timeout: timedelta) -> dist.Store:
    server, answer, own_host = None, None, socket.gethostname()
    if launch.rank == 0:
        try:
            server = _server(launch, launch.port or 0, timeout)
            answer = (_own_address(launch), server.port, own_host, "")
        except LaunchError as error:  # the others are waiting for an answer
            answer = ("", 0, own_host, str(error))
    with waiting.noticed(launch, "rank 0"):
        address, port, host, failure = world.bcast(answer)
    if failure:
        raise LaunchError(failure)
    if address == _LOOPBACK and host != own_host and not launch.one_machine:
        raise LaunchError(
            f"rank 0 runs on {host}, where MASTER_ADDR makes it listen only on loopback, but rank "
            f"{launch.rank} on {own_host}. Unset MASTER_ADDR, or set it to rank 0's machine."
        )
    return server or _client(launch, address, port, timeout)


def _own_address(launch: Launch) -> str:
    return _LOOPBACK if launch.one_machine else launch.address or socket.gethostname()


def _server(launch: Launch, port: int, timeout: timedelta) -> dist.TCPStore:
    try:
        listener = None
        if launch.one_machine:  # left to itself, the store listens on every interface
            bound = socket.create_server((_LOOPBACK, port), backlog=socket.SOMAXCONN)
            port, listener = bound.getsockname()[1], bound.detach()
        return dist.TCPStore(
            _own_address(launch),
            port,
            is_master=True,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=listener,
        )
    except (OSError, dist.DistError) as error:
        raise LaunchError(
            f"rank 0 could not serve at {_own_address(launch)}:{port} ({error}). "
            f"Set MASTER_PORT to a free port, and MASTER_ADDR, if at all, to rank 0's machine."
        ) from error


def _client(launch: Launch, address: str, port: int, timeout: timedelta) -> dist.TCPStore:
    try:
        with waiting.noticed(launch, f"rank 0 at {address}:{port}"):
            return dist.TCPStore(address, port, timeout=timeout)
    except dist.DistError as error:
        raise LaunchError(
            f"could not reach rank 0 at {address}:{port} ({error}). If it is running, set "
            f"MASTER_ADDR and MASTER_PORT to an address and a port that every rank can reach."
        ) from error


def _announce_attempt(store: dist.Store, launch: Launch, timeout: timedelta) -> dist.Store:
    start, is_quiet = time.monotonic(), True

    def pause(missing: fresh_keys.MissingRanks) -> None:
        nonlocal is_quiet
        waited = time.monotonic() - start
        if is_quiet and waited > waiting.QUIET_SECONDS:
            print(waiting.notice(launch, f"rank(s) {missing()}"), file=sys.stderr, flush=True)
            is_quiet = False
        if waited > timeout.total_seconds():
            raise LaunchError(
                f"of the {launch.size} ranks that {launch.launcher} announced, {missing()} "
                f"did not call init_distributed within {timeout.total_seconds():g} s"
            )
        time.sleep(_POLL_SECONDS)

    return fresh_keys.announce(store, launch.size, pause)


def _learn_attempt(store: dist.Store, launch: Launch, timeout: timedelta) -> dist.Store:
    try:
        with waiting.noticed(launch, "rank 0"):
            return fresh_keys.learn(store, launch.rank, store.get)
    except dist.DistError as error:
        raise LaunchError(
            f"rank 0 ended, or did not call init_distributed within {timeout.total_seconds():g} s"
        ) from error
