"""One of three ranks that destroy their groups and start again, with the models that they had."""

import os
import time

import pytest
import torch
import torch.distributed as dist

import syncnorm

os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")


def mean_seen_by(layer, forward=None):
    (layer if forward is None else forward)(
        torch.full((2, 4), float(dist.get_rank()), device=device)
    )
    return layer.running_mean.unique().item()


def new_layer(group):
    return syncnorm.SyncBatchNorm(4, momentum=1.0, process_group=group, device=device)


device = syncnorm.init_distributed(timeout=120)
rank, pair = dist.get_rank(), dist.new_group([0, 1])
of_all, of_world, of_pair = new_layer(None), new_layer(dist.group.WORLD), new_layer(pair)
compiled = torch.compile(of_pair, backend="aot_eager")
assert mean_seen_by(of_all) == mean_seen_by(of_world) == 1
if rank < 2:
    assert mean_seen_by(of_pair) == mean_seen_by(of_pair, compiled) == 0.5
    pending = of_pair(torch.randn(2, 4, device=device)).sum()
dist.barrier()
dist.destroy_process_group()

time.sleep(1)
syncnorm.init_distributed(timeout=120)
with_the_pairs_name = dist.new_group([0, 1, 2])
assert mean_seen_by(of_all) == mean_seen_by(of_world) == 1
for forward in (of_pair, compiled) if rank < 2 else ():
    with pytest.raises(RuntimeError, match="process_group has been destroyed"):
        mean_seen_by(of_pair, forward)
if rank < 2:
    with pytest.raises(RuntimeError, match="group of its forward has been destroyed"):
        pending.backward()
of_pair.process_group = with_the_pairs_name
assert mean_seen_by(of_pair) == mean_seen_by(of_pair, compiled) == 1
dist.barrier()
dist.destroy_process_group()
print("finished")
