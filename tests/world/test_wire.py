import json
import socket

import pytest

from pytest_zero3.world.records import BoundedText, name_ranks
from pytest_zero3.world.wire import Channel, Switchboard


@pytest.fixture
def board():
    board = Switchboard("127.0.0.1")
    yield board
    board.close()


def listen(board):
    return [(name, message["kind"]) for _ in range(10) for name, message in board.poll(0.01)]


def test_a_peer_is_heard_until_it_is_lost(board):
    channel = Channel.connect(board.address, 3)
    channel.send({"kind": "report", "text": "\N{SNOWMAN}\n" * 100})
    channel.close()
    assert listen(board) == [(3, "hello"), (3, "report"), (3, "lost")]


def test_a_rank_of_another_world_is_not_heard(board):
    host, port, _ = json.loads(board.address)
    channel = Channel.connect(json.dumps([host, port, "another token"]), 0)
    channel.send({"kind": "done"})
    assert listen(board) == []
    assert channel.receive() is None
    channel.close()


@pytest.mark.parametrize("noise", [b"GET / HTTP/1.1\r\n\r\n", b"[]\n", b"\xff\n", b"x" * 5000])
def test_noise_is_dropped(board, noise):
    with socket.create_connection(json.loads(board.address)[:2]) as stranger:
        stranger.sendall(noise)
        assert listen(board) == []
        assert Channel(stranger).receive() is None


def test_long_output_keeps_its_ends():
    output = BoundedText(10)
    for digit in "0123456789" * 3:
        output.write(digit)
    assert str(output) == "01234\n... 20 characters left out ...\n56789"


def test_ranks_are_named_in_runs():
    assert [name_ranks([1]), name_ranks([5, 0, 1, 2])] == ["rank 1", "ranks 0-2, 5"]
