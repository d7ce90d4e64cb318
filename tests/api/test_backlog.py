"""A stream that is behind catches up in few writes, and one that is not holds nothing back."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.scripted import scripted_server


@pytest.fixture
def scripted(frontend):
    with scripted_server(frontend) as server:
        yield server


def chunks_of(connection, text):
    """The chunks of the body of a streamed completion, which are the server's writes."""
    body = json.dumps({"prompt": text, "stream": True})
    head = "POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-type: application/json\r\n"
    connection.sendall(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
    with connection.makefile("rb") as reply:
        while reply.readline().strip():
            pass
        while size := int(reply.readline(), 16):
            yield reply.read(size + 2)[:-2]


def texts_of(chunk):
    events = chunk.removesuffix(b"data: [DONE]\n\n").removesuffix(b"\n\n").split(b"\n\n")
    return [json.loads(event.removeprefix(b"data: "))["choices"][0]["text"] for event in events]


def test_events_that_are_ready_together_share_a_write_of_bounded_size(scripted):
    text = "treadle " * 50
    with scripted.connect() as connection:
        chunks = list(chunks_of(connection, text))
    assert [piece for chunk in chunks for piece in texts_of(chunk)] == list(text)
    assert 1 < len(chunks) < 6
    assert max(map(len, chunks)) < 33_000


def test_an_event_never_waits_for_the_next(scripted):
    scripted.engine.is_held = True
    with scripted.connect() as connection, ThreadPoolExecutor(1) as reader:
        chunks = chunks_of(connection, "abc")
        for token, letter in [(64, "a"), (65, "b")]:
            chunk = reader.submit(next, chunks)
            scripted.deliver(tokens=[token])
            assert texts_of(chunk.result()) == [letter]
