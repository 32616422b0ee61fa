"""Worker processes that join one process group and are reused from test to test."""

import datetime
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import traceback

import torch
import torch.distributed as dist

from syncnorm import _native
from syncnorm._cluster.devices import share_gpu_between_nccl_ranks

WORLD_SIZE = 4
TIMEOUT = datetime.timedelta(seconds=120)


class Rank:
    """What a task gets as its first argument."""

    def __init__(self, index, device):
        self.index = index
        self.device = device
        self._groups = {}

    def group(self, members, backend=None):
        """Every rank must call this, member or not. All four ranks give None, the default group."""
        key = (tuple(members), backend)
        if key == (tuple(range(WORLD_SIZE)), None):
            return None
        if key not in self._groups:
            self._groups[key] = dist.new_group(list(members), TIMEOUT, backend)
        return self._groups[key]


def _serve(index, device_type, store_path, connection):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    device = torch.device(device_type)
    if device_type == "cuda":
        if torch.cuda.device_count() < WORLD_SIZE:
            share_gpu_between_nccl_ranks(index)
            os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
        device = torch.device("cuda", index % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if device_type == "cuda" else "gloo",
        store=dist.FileStore(store_path, WORLD_SIZE),
        rank=index,
        world_size=WORLD_SIZE,
        timeout=TIMEOUT,
    )
    _native.load()
    rank = Rank(index, device)
    while True:
        task, arguments = pickle.loads(connection.recv_bytes())
        try:
            reply = pickle.dumps((True, task(rank, *arguments)))
        except BaseException:
            reply = pickle.dumps((False, traceback.format_exc()))
        connection.send_bytes(reply)


class RankPool:
    def __init__(self, device):
        self.device = device
        self._workers = {}

    def run(self, task, *arguments):
        """Call `task(rank, *arguments)` on every rank, and return the results in rank order."""
        if not self._workers:
            self._start()
        try:
            return self._run(pickle.dumps((task, arguments)))
        except BaseException:
            self.stop()  # the other ranks may be stuck in a collective
            raise

    def _run(self, request):
        for connection in self._workers:
            connection.send_bytes(request)
        results = {}
        while waiting := [connection for connection in self._workers if connection not in results]:
            ready = multiprocessing.connection.wait(waiting, TIMEOUT.total_seconds())
            assert ready, f"no answer from {[self._workers[each].name for each in waiting]}"
            for connection in ready:
                succeeded, results[connection] = pickle.loads(connection.recv_bytes())
                assert succeeded, f"{self._workers[connection].name}:\n{results[connection]}"
        return [results[connection] for connection in self._workers]

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._folder = tempfile.TemporaryDirectory()
        store_path = os.path.join(self._folder.name, "store")
        for index in range(WORLD_SIZE):
            ours, theirs = context.Pipe()
            arguments = (index, self.device, store_path, theirs)
            worker = context.Process(target=_serve, args=arguments, name=f"rank {index}")
            worker.daemon = True
            worker.start()
            theirs.close()
            self._workers[ours] = worker

    def stop(self):
        if not self._workers:
            return
        for worker in self._workers.values():
            worker.kill()
        for connection, worker in self._workers.items():
            worker.join()
            connection.close()
        self._workers = {}
        self._folder.cleanup()
