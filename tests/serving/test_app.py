"""`df.serving.app`: its options, its start and end, who may call it, and mounting it in FastAPI."""

import fastapi
import pytest
from fastapi.testclient import TestClient
from support.helpers import raises
from support.servers import hosting, refusal, serving
from support.udfs import Journal, count_up, relay

import dflowc as df

ECHO = df.graph(lambda x: relay(x))


@df.pyflow
class Resource:
    def __init__(self, journal):
        self.journal = journal
        journal.append("opened")

    def __call__(self, x):
        return x

    def close(self):
        self.journal.append("closed")


@df.pyflow
def reader(queue: df.Queue):
    yield from queue


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        (df.graph(lambda: count_up(3)), "count_up is a source"),
        (df.graph(lambda x: df.count_batch(x, 2)), "is a window"),
        (df.graph(lambda x: reader(x)), "reader is a Queue function"),
    ],
)
def test_a_graph_whose_requests_have_no_one_answer_is_refused(graph, cause):
    with raises("misconfig.graph_shape", cause):
        df.serving.app({"m": graph})


@pytest.mark.parametrize(
    ("models", "options", "cause"),
    [
        (ECHO, {}, "must be a dict"),
        ({"a/b": ECHO}, {}, "cannot name a model"),
        ({"m": relay}, {}, "no graph or run"),
        ({"m": ECHO}, {"timeout": 0}, "timeout"),
        ({"m": ECHO}, {"max_waiting": -1}, "max_waiting"),
        ({"m": ECHO}, {"max_body": "1MB"}, "max_body"),
    ],
)
def test_bad_options(models, options, cause):
    with raises("misconfig.option", cause):
        df.serving.app(models, **options)


def test_the_runs_start_and_end_with_the_server():
    journal = Journal()
    app = df.serving.app({"m": df.graph(lambda x: Resource(journal)(x))})
    assert list(journal) == []
    with hosting(app):
        assert list(journal) == ["opened"]
    assert list(journal) == ["opened", "closed"]


def test_mounted_in_fastapi_it_starts_at_the_first_request():
    outer, app = fastapi.FastAPI(), df.serving.app({"m": ECHO})
    outer.mount("/models", app)
    outer.get("/own")(lambda: "own")

    @outer.middleware("http")
    async def passing(request, call_next):
        return await call_next(request)

    with hosting(outer) as client:
        assert client.post("/models/run/m", json=[1]).json() == [1]
        assert client.get("/own").json() == "own" and "<title>dflowc" in client.get("/models/").text
    # This client has a new event loop for each request.
    assert [TestClient(outer).post("/models/run/m", json=each).json() for each in (1, 2)] == [1, 2]
    app.close()
    assert refusal(TestClient(outer).post("/models/run/m", json=1))[0] == 503


def test_a_graph_that_cannot_start_closes_the_others_and_gives_503(caplog):
    journal = Journal()
    graphs = {"good": df.graph(lambda x: Resource(journal)(x)), "bad": df.graph(lambda x: Resource(None)(x))}
    client = TestClient(df.serving.app(graphs))
    assert [client.get(f"/v2/health/{each}").status_code for each in ("ready", "ready", "live")] == [
        503,
        503,
        200,
    ]
    assert list(journal) == ["opened", "closed"] and caplog.text.count("runtime.init_failed") == 1


def test_with_a_key_only_health_and_the_page_are_open(monkeypatch):
    monkeypatch.setenv("DFLOWC_API_KEY", "sésame\n")
    app = df.serving.app({"unlisted": ECHO})
    with hosting(app) as client:
        for path, route in [*app._routes.items(), ("/elsewhere", app._routes["/v2"])]:
            for token in (b"", b"Bearer wrong", "Basic sésame".encode()):
                reply = client.request(route.method, path, headers={"authorization": token})
                is_open = path in ("/", "/v2/health/live", "/v2/health/ready")
                assert reply.status_code == (200 if is_open else 401) and "unlisted" not in reply.text, path
        headers = {
            "authorization": "bearer sésame".encode(),
            "host": "models.example",
            "origin": "http://a.example",
        }
        assert client.post("/run/unlisted", json=1, headers=headers).json() == 1


@pytest.mark.parametrize("key", ["", " \n"])
def test_an_empty_key_fails_the_start(monkeypatch, key):
    monkeypatch.setenv("DFLOWC_API_KEY", key)
    with raises("misconfig.option", "DFLOWC_API_KEY is empty"):
        df.serving.app({"m": ECHO}, no_auth=True)


@pytest.mark.parametrize("no_auth", [False, True])
def test_without_a_key_another_origin_or_host_is_refused(no_auth):
    own = [
        {"host": "localhost:9", "origin": "http://localhost:9"},
        {"host": "[::1]:80"},
        {"host": "LOCALHOST"},
    ]
    others = [
        *({"origin": each} for each in ("http://a.example", "null", "http://localhost:1")),
        *({"host": each} for each in ("a.example", "localhost.a.example", "127.0.0.1.a.example", "[::1]a")),
        {"host": "a.example", "origin": "http://a.example"},
    ]
    with serving(ECHO, no_auth=no_auth) as client:
        statuses = [client.post("/run/m", json=1, headers=headers).status_code for headers in own + others]
    assert statuses == [200] * len(own) + [200 if no_auth else 403] * len(others)


def test_without_a_key_a_request_to_another_address_is_refused():
    # The test client opens no socket: it only tells the app that the request came to this address.
    with df.serving.app({"m": ECHO}) as app:
        reply = TestClient(app, base_url="http://192.0.2.1").get("/v2", headers={"host": "localhost"})
    assert refusal(reply)[:2] == (403, "io.permission_denied")
