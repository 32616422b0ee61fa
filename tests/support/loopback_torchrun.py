"""torchrun, with its store listening on loopback alone. Left to itself it takes every interface."""

import socket
import sys

import torch.distributed as dist
from torch.distributed import run

if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    # torchrun's own store is multi-tenant too, so it adopts this server.
    server = dist.TCPStore(
        host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    run.main([f"--master-addr={host}", f"--master-port={port}", *sys.argv[1:]])
