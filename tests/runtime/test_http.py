"""The guests' HTTP server, with Python's client and URL coding as the oracle."""

import http.client
import io
import json
import random
from urllib.parse import quote, urlencode

import pytest

from tests.runtime.targets import FORM, request


def answers(output):
    """Each answer's status and body."""
    stream, found = io.BytesIO(output), []
    while line := stream.readline():
        size = int(http.client.parse_headers(stream)["Content-Length"])
        found.append((int(line.split()[1]), stream.read(size)))
    return found


def test_any_text_arrives_as_it_was_sent(parse):
    rng = random.Random(0)

    def text():
        return "".join(rng.choices('ab /%+&=?#"\\\r\n\x01é計', k=rng.randint(1, 6)))

    sent, expected = b"", []
    for _ in range(200):
        path = text()
        query, form = ([(text(), text()) for _ in range(rng.choice([0, 1, 70]))] for _ in range(2))
        start = f"POST /{quote(path)}?{urlencode(query)}".encode()
        sent += request(start, FORM, body=urlencode(form).encode())
        expected.append([path, *(part for pair in query + form for part in pair)])
    got = answers(*parse("http", sent))
    assert [json.loads(body.split(b"\n")[0])[:-1] for _, body in got] == expected


@pytest.mark.parametrize("headers", [(), (FORM,)], ids=["no type", "as curl sends it"])
def test_a_body_arrives_unchanged(parse, headers):
    body = b"a=%41+b&c\r\n\r\n" + bytes(range(256)) * 100
    [(status, echo)] = answers(*parse("http", request(b"POST /f", *headers, body=body)))
    assert (status, echo.split(b"\n", 1)[1]) == (200, body)


GOOD = request(b"GET /os")


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (request(b"GET /os/x"), 404),
        (request(b"PUT /os"), 404),
        (request(b"GET /os", secret=b"sesam"), 401),
        (request(b"GET /os", secret=b"sesame2"), 401),
        (request(b"POST /x", secret=b"", body=GOOD), 401),
        (request(b"GET /os", secret=b"sesame \t"), 200),
        (request(b"GET /file/a%00b"), 400),
        (request(b"POST /x", FORM, body=b"arg=a%00b"), 400),
        (request(b"POST /x", FORM, body=b"a&" * (2**20 + 1)), 400),
    ],
    ids=["path", "method", "short", "long", "body", "spaces", "NUL", "NUL in form", "fields"],
)
def test_the_next_request_is_served_after_one_that_was_whole(parse, sent, status):
    assert [each for each, _ in answers(*parse("http", sent + GOOD))] == [status, 200]


MALFORMED = {
    "no version": b"GET /os\r\n\r\n",
    "no colon": request(b"GET /os", b"Host"),
    "chunks": request(b"POST /x", b"Transfer-Encoding: chunked"),
    "negative length": request(b"POST /x", b"Content-Length: -1"),
    "length with a tail": request(b"POST /x", b"Content-Length: 1e3"),
    "two lengths": request(b"POST /x", b"Content-Length: 0", body=b"abc"),
    "space before the colon": request(b"POST /x", b"Content-Length : 3"),
    "large body": request(b"POST /x", b"Content-Length: %d" % (2**26 + 1)),
    "length overflows": request(b"POST /x", b"Content-Length: %d" % 2**64),
    "NUL": request(b"POST /x", b"A: \0", body=b"abc"),
    "head just too large": request(b"GET /os", b"A: " + b"a" * 2**16),
    "head far too large": request(b"GET /os", b"A: " + b"a" * 2**20),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_request_whose_end_is_uncertain_is_refused_and_is_the_last(parse, name):
    [(status, body)] = answers(*parse("http", MALFORMED[name] + GOOD))
    assert status == json.loads(body)["code"] == 400


def test_a_request_that_is_cut_off_is_not_served(parse):
    whole = request(b"POST /x", body=b"abc")
    assert set(parse("http", *(whole[:size] for size in range(len(whole))))) == {b""}
