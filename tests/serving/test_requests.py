"""A request's life: its stream, its deadline, overload, and clients that are slow or go away."""

import asyncio
import contextlib
import functools
import gzip
import io
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image
from support.servers import (
    EVENTS,
    connect,
    events,
    hosting,
    metrics,
    read_status,
    refusal,
    send_request,
    serving,
)
from support.udfs import PATIENCE, Gate, Journal, apply, eventually, relay

import dflowc as df


def waiting_at(gate, ended=None):
    @df.pyflow
    async def wait(x):
        try:
            return await gate.wait(x)
        finally:
            if ended is not None:
                ended.append(x)

    return df.graph(lambda x: wait(x))


def test_a_slow_request_delays_only_its_own_sequence():
    gate = Gate("slow")
    with serving(waiting_at(gate)) as client, ThreadPoolExecutor() as pool:
        slow = pool.submit(client.post, "/run/m?sequence_id=ann", json="slow")
        gate.await_entry()
        behind = pool.submit(client.post, "/run/m?sequence_id=ann", json="behind")
        eventually(lambda: metrics(client)["dflowc_in_flight", "m"] == 2)
        assert [client.post(f"/run/m{query}", json=1).json() for query in ("", "?sequence_id=bob")] == [1, 1]
        assert not behind.done()
        gate.open()
        assert [slow.result().json(), behind.result().json()] == ["slow", "behind"]


def test_each_request_without_a_sequence_has_an_object_of_its_own_which_is_closed():
    closed = Journal()

    @df.pyflow(per="stream")
    class Session:
        def __call__(self, _):
            self.id = df.context().stream_id
            return self.id

        def close(self):
            closed.append(self.id)

    with serving(df.graph(lambda x: Session()(x))) as client:
        ids = [client.post("/run/m", json=0).json() for _ in range(3)]
        eventually(lambda: sorted(closed) == sorted(set(ids)) and len(set(ids)) == 3)
        # A client that names such an id gets another stream.
        assert client.post(f"/run/m?sequence_id={ids[-1] - 1}", json=0).json() == str(ids[-1] - 1)
        assert refusal(client.post("/run/m?sequence_id=", json=0))[0] == 400
        assert refusal(client.post("/run/m?sequence_id=a&sequence_end=maybe", json=0))[0] == 400


@pytest.mark.parametrize(("options", "query"), [({"timeout": 0.1}, ""), ({}, "?timeout=100000")])
def test_a_timeout_gives_504_and_cancels_the_call(options, query):
    ended = Journal()
    with serving(waiting_at(Gate(), ended), **options) as client:
        found = refusal(client.post(f"/run/m{query}", json=1))
        assert found == (504, "runtime.timeout", "the result did not come within 0.1 s")
        eventually(lambda: metrics(client)["dflowc_in_flight", "m"] == 0)


def test_a_stream_s_timeout_is_for_each_gap():
    @df.pyflow
    async def ticks(count):
        for tick in range(count):
            await asyncio.sleep(0.02)
            yield tick
        await asyncio.sleep(PATIENCE)

    with (
        serving(df.graph(lambda count: ticks(count)), timeout=1) as client,
        client.stream("POST", "/run/m", json=60, headers=EVENTS) as reply,
    ):
        *items, error = events(reply)
    assert items == list(range(60)) and error["error"] == "the next item did not come within 1 s"


@pytest.mark.parametrize("headers", ["", "Accept: text/event-stream\r\n"])
def test_a_client_that_goes_away_cancels_its_transaction(headers):
    gate, ended = Gate(), Journal()
    with serving(waiting_at(gate, ended)) as client:
        with connect(client) as connection:
            send_request(connection, "/run/m", b"1", headers=headers)
            gate.await_entry()
        eventually(lambda: list(ended) == [1])
        eventually(lambda: metrics(client).get(("dflowc_requests_total", "m", "499")) == 1)


@pytest.mark.parametrize("is_closed", [True, False])
def test_an_endless_stream_ends_when_its_client_goes_or_stops_reading(is_closed):
    ended = Journal()

    @df.pyflow
    def endless(_):
        try:
            yield from itertools.repeat("x" * 10_000)
        finally:
            ended.append(True)

    graph = df.graph(lambda x: endless(x))
    with serving(graph, timeout=PATIENCE if is_closed else 1) as client, connect(client) as connection:
        send_request(connection, "/run/m", b"1", headers="Accept: text/event-stream\r\n")
        assert read_status(connection) == 200
        if is_closed:
            connection.close()
        eventually(lambda: ended)


def test_a_client_that_stops_reading_keeps_no_other_from_a_generator_and_loses_nothing():
    @df.pyflow
    def pages(count):
        yield from ([number, "x" * 10_000] for number in range(count))

    app = df.serving.app({"m": df.graph(lambda count: pages(count))}, timeout=10 * PATIENCE)
    free_bytes = app._limits.free_bytes
    with hosting(app) as client:
        # Far more than the sockets hold.
        with client.stream("POST", "/run/m", json=3000, headers=EVENTS) as unread:
            assert len(client.post("/run/m", json=2).json()) == 2
            assert [number for number, _ in events(unread)] == list(range(3000))
        eventually(lambda: app._limits.free_bytes == free_bytes)


def test_a_body_that_never_ends_gets_408_and_holds_up_no_other():
    with serving(df.graph(lambda x: relay(x)), timeout=1, max_waiting=0) as client, connect(client) as slow:
        send_request(slow, "/run/m", b"[1", length=100)
        with connect(client) as vanishing:
            send_request(vanishing, "/run/m", b"12", length=3)
        assert client.post("/run/m", json=1).json() == 1
        assert read_status(slow) == 408
        assert metrics(client)["dflowc_node_calls_total", "m", "relay"] == 1


def test_bodies_that_are_being_read_share_a_limit(monkeypatch):
    monkeypatch.setattr("dflowc.serving._app._BODIES_SHARE", 0)
    app = df.serving.app({"m": df.graph(lambda x: relay(x))}, max_body=1000)
    with hosting(app) as client, connect(client) as first, connect(client) as second:
        send_request(first, "/run/m", b" " * 900, length=901)
        eventually(lambda: app._limits.free_bytes == 100)
        send_request(second, "/run/m", b" " * 900, length=901)
        assert read_status(second) == 429
        assert client.post("/run/m", json=1).json() == 1
        first.sendall(b"1")
        assert read_status(first) == 200 and app._limits.free_bytes == 1000


def blank_png():
    Image.new("RGB", (500, 500)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("body", "encoding"),
    [
        (gzip.compress(b'"%b"' % (b"a" * 750_000)), "gzip"),
        (b"[%b0]" % (b"0," * 70_000), "identity"),
        (blank_png(), "identity"),
    ],
    ids=["gzip", "JSON", "image"],
)
def test_small_bodies_count_as_what_they_have_grown_to(monkeypatch, body, encoding):
    monkeypatch.setattr("dflowc.serving._app._BODIES_SHARE", 0)
    gate = Gate()
    graph = df.graph(lambda x: apply(df.pyflow(lambda x: len(x))(x), gate))
    with serving(graph, max_body=10**6) as client, ThreadPoolExecutor() as pool:
        post = functools.partial(client.post, "/run/m", content=body, headers={"content-encoding": encoding})
        first = pool.submit(post)
        gate.await_entry()
        assert refusal(post())[:2] == (429, "runtime.overloaded")
        gate.open()
        assert first.result().status_code == post().status_code == 200


@pytest.mark.parametrize("is_own_run", [False, True])
def test_the_excess_gets_429_at_once_and_the_admitted_finish(is_own_run):
    gate = Gate()
    graph = df.graph(lambda x: apply.options(queue_depth=1)(x, gate))
    with (
        graph.start(order="none", max_in_flight=2) as run,
        serving(run if is_own_run else graph, max_waiting=3) as client,
        contextlib.ExitStack() as stack,
    ):
        connections = []

        def counts():
            found = metrics(client)
            return found["dflowc_waiting", "m"], found["dflowc_in_flight", "m"]

        while counts()[0] < 3:
            connections.append(stack.enter_context(connect(client)))
            send_request(connections[-1], "/run/m", b"1")
            eventually(lambda: sum(counts()) == len(connections))
        reply = client.post("/run/m", json=1)
        assert (*refusal(reply)[:2], reply.headers["retry-after"]) == (429, "runtime.overloaded", "1")
        gate.open()
        assert set(map(read_status, connections)) == {200}


def test_a_cancelled_request_gets_409_and_a_closed_run_503():
    gate = Gate()
    with waiting_at(gate).start(order="stream") as run, serving(run) as client, ThreadPoolExecutor() as pool:
        asked = pool.submit(client.post, "/run/m?sequence_id=ann", json=1)
        gate.await_entry()
        run.cancel(stream_id="ann")
        assert refusal(asked.result())[:2] == (409, "runtime.cancelled")
        run.close()
        assert refusal(client.post("/run/m", json=1))[:2] == (503, "runtime.closed")
        statuses = [
            client.get(f"/v2/{path}").status_code
            for path in ("health/live", "health/ready", "models/m/ready")
        ]
        assert statuses == [200, 503, 503]


def test_readiness_follows_a_call_that_hangs():
    gate = Gate()
    with serving(df.graph(lambda x: apply.options(call_timeout=0.1)(x, gate))) as client:
        assert refusal(client.post("/run/m", json=1))[:2] == (504, "runtime.timeout")
        assert client.get("/v2/health/ready").status_code == 503
        gate.open()
        eventually(lambda: client.get("/v2/health/ready").status_code == 200)


def test_metrics_count_requests_calls_and_batches():
    @df.pyflow(batch=df.Batch(3, PATIENCE))
    def invert(numbers: list):
        return [1 / number if number else ZeroDivisionError() for number in numbers]

    name = 'a "b\\'
    with serving({name: df.graph(lambda x: invert(x))}) as client, ThreadPoolExecutor() as pool:
        list(pool.map(lambda body: client.post('/run/a%20"b%5C', content=body), [b"0", b"1", b"2", b"{"]))
        found = {
            (key[0], *(each for each in key[1:] if each != name)): value
            for key, value in metrics(client).items()
        }
    assert [found["dflowc_requests_total", status] for status in ("200", "400", "500")] == [2, 1, 1]
    assert (
        found["dflowc_request_duration_seconds_bucket", "+Inf"]
        == found["dflowc_request_duration_seconds_count",]
        == 4
    )
    figures = ("calls_total", "errors_total", "restarts_total", "batch_size_count", "batch_size_sum")
    assert [found[f"dflowc_node_{each}", "invert"] for each in figures] == [1, 1, 0, 1, 3]
    assert found["dflowc_node_busy_seconds_total", "invert"] > 0
