"""What a client can do to a connection before it has shown a key."""

import json
import select
import socket
from contextlib import ExitStack, suppress
from http.client import HTTPResponse
from urllib.parse import urlsplit

import pytest

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"
LIMIT = 64 << 10


def connect(server):
    return socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=60)


def answer(connection):
    response = HTTPResponse(connection)
    response.begin()
    return response.status, json.loads(response.read())


def head_of(size):
    return (HEALTH + b"Cookie: ").ljust(size - 4, b"a") + b"\r\n\r\n"


def test_headers_may_fill_the_limit_again_and_again_but_not_pass_it(guarded):
    with connect(guarded) as connection:
        for size, status in (LIMIT, 200), (LIMIT, 200), (LIMIT + 1, 431):
            connection.sendall(head_of(size))
            assert (last := answer(connection))[0] == status
        assert "65,536" in last[1]["error"]["message"]


@pytest.mark.parametrize(
    "start",
    [b"GET /", HEALTH + b"Transfer-Encoding: chunked\r\n\r\n0\r\nTrailer: "],
    ids=["address", "trailer"],
)
def test_nothing_else_is_taken_without_end(server, start):
    with connect(server) as connection, pytest.raises(ConnectionError):
        connection.sendall(start + b"a" * (32 << 20))


def test_only_headers_that_have_begun_have_a_deadline(guarded):
    with ExitStack() as stack:
        unused, refused, stalled, trickling = (stack.enter_context(connect(guarded)) for _ in range(4))
        refused.sendall(b"POST /generate HTTP/1.1\r\nContent-Length: 2\r\n\r\n")
        assert answer(refused)[0] == 401
        refused.sendall(b"{")
        stalled.sendall(HEALTH)
        trickling.sendall(HEALTH + b"Cookie: ")
        with suppress(ConnectionError):
            for _ in range(600):
                if select.select([trickling], [], [], 0.1)[0]:
                    break
                trickling.sendall(b"a")
            else:
                pytest.fail("each byte put off the deadline")
        status, body = answer(stalled)
        assert status == 408 and "2 s" in body["error"]["message"]
        refused.sendall(b"}")
        for connection in unused, refused:
            connection.sendall(HEALTH + b"\r\n")
            assert answer(connection)[0] == 200
