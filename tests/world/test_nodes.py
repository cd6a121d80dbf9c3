import socket

from tests.nightly import nightly
from tests.sessions import Session

TESTS = """
import os, pytest
from pytest_zero3 import assert_same_weights

def test_saves_across_nodes(zero_world):
    import torch
    assert (zero_world.size, zero_world.local_rank) == (2, 0)
    assert int(os.environ["GROUP_RANK"]) == int(os.environ["NODE"]) == zero_world.rank
    engine = zero_world.initialize(torch.nn.Linear(7, 5))
    zero_world.train(engine)
    engine.save_16bit_model(str(zero_world.tmp_path))
    zero_world.barrier()
    assert_same_weights(zero_world.tmp_path, engine)

def test_fails_on_the_other_node(zero_world):
    assert zero_world.rank == 0

def test_script(zero_launch):
    assert zero_launch("where.py").stdout == "0 0\\n1 0\\n"
"""
SCRIPT = "import os; print(os.environ['RANK'], os.environ['LOCAL_RANK'])"


@nightly
def test_two_nodes_on_loopback(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = "{}:{}".format(*free.getsockname())
    (tmp_path / "shared").mkdir()
    nodes = [
        Session(
            tmp_path,
            *("--zero-stage=3", "--zero-device=cpu", "--zero-nnodes=2", f"--zero-node-rank={node}"),
            *(f"--zero-rdzv-endpoint={endpoint}", "--zero-shared-dir=shared"),
            files=None if node else {"test_a.py": TESTS, "where.py": SCRIPT},
            report=f"node{node}.json",
            env={"NODE": str(node), "GLOO_SOCKET_IFNAME": "lo"},
        )
        for node in range(2)
    ]
    first, second = (node.wait() for node in nodes)
    assert first.outcomes() == {
        "test_saves_across_nodes": "passed",
        "test_fails_on_the_other_node": "failed",
        "test_script": "passed",
    }
    assert "rank 1: failed as shown above" in first.failure("test_fails_on_the_other_node")
    assert (first.status, second.status) == (1, 0)
    assert not first.processes() + second.processes()
