"""torchrun, with its store bound to one address and its life tied to the controller's.

Run as ``python -m pytest_zero3.world.worker.agent HOST PORT NODES NODE_RANK RANKS LOG_DIR``.
"""

from __future__ import annotations

import os
import shutil
import socket
import sys
import threading

from pytest_zero3.world.processes import kill_descendants
from pytest_zero3.world.wire import SOCKETS_VARIABLE


def _end_with_controller() -> None:
    # The controller holds the other end of standard input, which closes however it dies.
    while os.read(0, 1):
        pass
    kill_descendants(os.getpid())
    shutil.rmtree(os.environ[SOCKETS_VARIABLE], ignore_errors=True)
    os._exit(1)


def main(host: str, port: str, nodes: str, node_rank: str, ranks: str, log_dir: str) -> None:
    threading.Thread(target=_end_with_controller, daemon=True).start()
    # torchrun takes its defaults from these, and in a cluster's job they name that job's store.
    for name in [name for name in os.environ if name.startswith("PET_")]:
        del os.environ[name]
    import torch
    from torch.distributed import TCPStore
    from torch.distributed.run import main as torchrun

    store = None
    if node_rank == "0":
        # Left alone, torchrun's store listens on every interface, at a port that had to be found
        # free beforehand. It shares this multi-tenant server instead.
        server = socket.create_server((host, int(port)))
        port = str(server.getsockname()[1])
        store = TCPStore(
            host,
            int(port),
            is_master=True,
            multi_tenant=True,
            master_listen_fd=server.detach(),
            # Before torch 2.8, the libuv server cannot be given a socket.
            use_libuv=torch.__version__ >= "2.8",
        )
    torchrun(
        [
            f"--nnodes={nodes}",
            f"--node-rank={node_rank}",
            f"--nproc-per-node={ranks}",
            f"--master-addr={host}",
            f"--master-port={port}",
            f"--log-dir={log_dir}",
            "--max-restarts=0",
            "--module",
            "pytest_zero3.world.worker.host",
        ]
    )
    del store


if __name__ == "__main__":
    main(*sys.argv[1:])
