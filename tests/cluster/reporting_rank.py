"""A rank of the launch tests: joins its job, and writes what it finds to FOLDER/RANK.json."""

import argparse
import contextlib
import ipaddress
import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import syncnorm


def members_heard(group, device):
    """By a real collective, not by the group's own account."""
    heard = torch.zeros(dist.get_world_size(), device=device)
    heard[dist.get_rank()] = 1
    dist.all_reduce(heard, group=group)
    return heard.nonzero().flatten().tolist()


def listening_addresses():
    addresses = set()
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if not os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                continue
            with socket.socket(fileno=os.dup(descriptor)) as copy:
                is_ip = copy.family in (socket.AF_INET, socket.AF_INET6)
                if is_ip and copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    address = ipaddress.ip_address(copy.getsockname()[0])
                    addresses.add(str(getattr(address, "ipv4_mapped", None) or address))
    return sorted(addresses)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sizes", nargs="*", default=[], help="for new_sync_group")
    parser.add_argument("--crash", action="store_true", help="the last rank dies in its first life")
    parser.add_argument("--late", help="the rank that is slow to come back after the crash")
    parser.add_argument("--again", action="store_true", help="end the group and start another")
    parser.add_argument("--own-group", action="store_true", help="start the group without syncnorm")
    parser.add_argument("--no-mpi4py", action="store_true")
    parser.add_argument("--train", action="store_true", help="exchange a layer's statistics")
    arguments = parser.parse_args()
    crashed = arguments.folder / "crashed"
    if arguments.no_mpi4py:
        sys.modules["mpi4py"] = None
    if arguments.own_group:
        dist.init_process_group("gloo")
    restarted = crashed.exists()
    if restarted and os.environ["RANK"] == arguments.late:
        time.sleep(2)  # so that the others meet the dead rank's keys before they meet this one

    device = syncnorm.init_distributed(timeout=120)
    if arguments.again:
        members_heard(None, device)
        dist.destroy_process_group()
        device = syncnorm.init_distributed(timeout=120)
    assert syncnorm.init_distributed() == device
    sizes = {name: name if name == "node" else int(name) for name in arguments.sizes}
    report = {
        "device": str(device),
        "backend": dist.get_backend(),
        "variables": [os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")],
        "world": members_heard(None, device),
        "restarted": restarted,
        "switches": [os.environ.get(f"SYNCNORM_{name}") for name in ("DEBUG", "DEBUG_TIMEOUT")],
        "failures counted": os.environ.get("TORCHELASTIC_RESTART_COUNT"),
    }
    for name, size in sizes.items():
        report[name] = members_heard(syncnorm.new_sync_group(size), device)
    if arguments.train:
        syncnorm.SyncBatchNorm(2, device=device)(torch.randn(3, 2, device=device)).sum().backward()
    report["listening"] = listening_addresses()

    members_heard(None, device)
    if arguments.crash and not restarted:
        if dist.get_rank() == dist.get_world_size() - 1:
            crashed.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(300)  # busy, so that only the dead rank's node counts a failure
    (arguments.folder / f"{dist.get_rank()}.json").write_text(json.dumps(report))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
