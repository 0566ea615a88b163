"""`dflowc serve`: its targets, how it ends, and what it survives under load."""

import collections
import itertools
import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from support.commands import dflowc, execute
from support.servers import (
    command_serving,
    connect,
    metrics,
    pipeline,
    read_status,
    send_request,
    serve_command,
)
from support.udfs import PATIENCE, eventually

GRAPHS = """
    @df.pyflow
    def add(x, amount):
        return x + amount

    @df.graph
    def inner(x):
        return add(x, 1)

    @df.graph
    def outer(x, *, amount=10):
        return add(inner(x), amount)

    @df.pyflow
    def pid(x):
        import os
        return os.getpid()

    @df.graph
    def where(x):
        return pid(x)
"""

HELD = """
    import asyncio, os, pathlib

    @df.pyflow(concurrency=100)
    class Held:
        async def __call__(self, x):
            while x == "hold" and not pathlib.Path("go").exists():
                await asyncio.sleep(0.005)
            return x

        def close(self):
            print("closed", flush=True)
"""


def names(client):
    return [model["name"] for model in client.post("/v2/repository/index").json()]


def test_files_serve_the_graphs_that_no_other_calls_with_settings_and_a_deploy_file(tmp_path):
    deploy = tmp_path / "deploy.json"
    deploy.write_text(json.dumps({"format_version": 2, "nodes": {"pid": {"placement": "process"}}}))
    targets = pipeline(tmp_path, GRAPHS), pipeline(tmp_path, HELD, "held.py")
    with command_serving(*targets, "--set", "amount=100", "--deploy", deploy, "--max-body", "1kB") as (
        process,
        client,
    ):
        assert names(client) == ["outer", "where", "Held"]
        assert client.post("/run/outer", json=1).json() == 102
        assert client.post("/run/where", json=1).json() != process.pid
        assert "1,000 bytes" in client.post("/run/outer", content=b" " * 1001).text


def test_a_bundle_serves_the_same_graphs(tmp_path):
    assert (
        dflowc("build", pipeline(tmp_path, GRAPHS), "-o", tmp_path / "bundle", cwd=tmp_path).returncode == 0
    )
    with command_serving(tmp_path / "bundle") as (_, client):
        assert names(client) == ["outer", "where"] and client.post("/run/outer", json=1).json() == 12


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["--host", "0.0.0.0"], 1, "0.0.0.0 is not loopback, and there is no API key"),
        (["--port", "TAKEN"], 1, "Address already in use"),
        (["--set", "size=1"], 1, "no graph that is served has a setting 'size'"),
        (["--max-body", "much"], 2, "is not a size"),
        (["pipeline.py"], 1, "as an earlier target has"),
    ],
)
def test_a_bad_start(tmp_path, arguments, status, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = [taken.getsockname()[1] if each == "TAKEN" else each for each in arguments]
        result = execute(*serve_command(pipeline(tmp_path, GRAPHS), "--port", 0, *arguments), cwd=tmp_path)
    assert result.returncode == status and cause in result.stderr and "Traceback" not in result.stderr


def test_a_port_that_is_taken_while_the_models_start_fails_the_start(tmp_path):
    text = """
        import socket, sys

        @df.pyflow
        class Rival:
            def __init__(self):
                self.listener = socket.create_server(("127.0.0.1", int(sys.argv[-1])))

            def __call__(self, x):
                return x
    """
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        command = serve_command(pipeline(tmp_path, text), "--port", reserved.getsockname()[1])
        result = execute(*command, cwd=tmp_path)
    assert result.returncode == 1 and "io.connection_failed: cannot listen" in result.stderr


def test_several_udfs_without_a_graph_are_refused(tmp_path):
    source = pipeline(tmp_path, "first, second = df.pyflow(lambda x: x), df.pyflow(lambda x: -x)")
    result = execute(*serve_command(source, "--port", 0), cwd=tmp_path)
    assert result.returncode == 1 and "has no graph to serve" in result.stderr


def refuses_connections(client):
    try:
        connect(client).close()
    except ConnectionError:
        return True


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_what_is_in_flight_and_closes_the_nodes(tmp_path, number):
    with command_serving(pipeline(tmp_path, HELD), cwd=tmp_path) as (process, client):
        with connect(client) as held, connect(client) as uploading:
            send_request(held, "/run/Held", b'"hold"')
            send_request(uploading, "/run/Held", b"1", length=2)
            eventually(lambda: metrics(client)["dflowc_in_flight", "Held"] == 1)
            process.send_signal(number)
            eventually(lambda: refuses_connections(client))
            uploading.sendall(b"2")
            (tmp_path / "go").touch()
            assert [read_status(held), read_status(uploading)] == [200, 200]
        output, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, errors) == (0, "")
    assert "closed" in output


def test_a_second_signal_gives_up_what_is_in_flight(tmp_path):
    with (
        command_serving(pipeline(tmp_path, HELD), cwd=tmp_path) as (process, client),
        connect(client) as held,
    ):
        send_request(held, "/run/Held", b'"hold"')
        eventually(lambda: metrics(client)["dflowc_in_flight", "Held"] == 1)
        process.terminate()
        eventually(lambda: refuses_connections(client))
        process.terminate()
        output, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, "Traceback" in errors) == (128 + signal.SIGTERM, False), errors
    assert "closed" in output


def test_headers_that_are_endless_or_never_end_lose_their_connection(tmp_path):
    with command_serving(pipeline(tmp_path, HELD), "--timeout", 1) as (_, client):
        with connect(client) as silent, connect(client) as slow, connect(client) as endless:
            slow.sendall(b"POST /run/Held HTTP/1.1\r\nHost")
            endless.sendall(b"GET / HTTP/1.1\r\nName: ")
            with pytest.raises(ConnectionError):
                for _ in range(1000):
                    endless.sendall(b"a" * 2**16)
            assert (silent.recv(1), slow.recv(1)) == (b"", b"")
        assert client.post("/run/Held", json=1).json() == 1


def test_a_request_that_offers_http_2_keeps_its_body(tmp_path):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": ""}
    with command_serving(pipeline(tmp_path, HELD)) as (_, client), connect(client) as connection:
        for value in (1, "a" * 10**6):
            assert client.post("/run/Held", json=value, headers=offer).json() == value
        assert client.post("/run/Held", content=iter([b"[1,", b"2]"]), headers=offer).json() == [1, 2]
        assert client.get("/v2/health/live", headers=offer).status_code == 200
        # Here the body is in the same packet as the headers.
        send_request(connection, "/run/Held", b"1", headers="Connection: upgrade, close\r\nUpgrade: h2c\r\n")
        assert read_status(connection) == 200


EXECUTORS = """
    import os, time

    @df.pyflow(placement="process", replicas=2, restarts=RESTARTS)
    def work(x):
        time.sleep(0.001)
        return x, os.getpid()
"""


class Load:
    """Clients that each send one request after another, and check the answers."""

    def __init__(self, client, count=8):
        self.outcomes, self.pids, self.is_over = (
            collections.Counter(),
            collections.deque(maxlen=1),
            threading.Event(),
        )
        self._lock, self._pool = threading.Lock(), ThreadPoolExecutor(count)
        self._clients = [self._pool.submit(self._ask, client) for _ in range(count)]

    def _ask(self, client):
        for number in itertools.takewhile(lambda _: not self.is_over.is_set(), itertools.count()):
            try:
                reply = client.post("/run/work", json=number)
            except httpx.TransportError:
                return
            with self._lock:
                self.outcomes[200 if reply.is_success else reply.json()["code"]] += 1
            if reply.is_success:
                assert reply.json()[0] == number
                self.pids.append(reply.json()[1])

    def await_answers(self, count):
        wanted = self.outcomes[200] + count
        eventually(lambda: self.outcomes[200] >= wanted)

    def join(self):
        for each in self._clients:
            each.result(PATIENCE)
        self._pool.shutdown()


def test_killing_an_executor_under_load_fails_only_the_call_that_it_had_begun(tmp_path):
    with command_serving(pipeline(tmp_path, EXECUTORS.replace("RESTARTS", "5"))) as (_, client):
        load = Load(client)
        load.await_answers(50)
        os.kill(load.pids[-1], signal.SIGKILL)
        eventually(lambda: metrics(client)["dflowc_node_restarts_total", "work", "work"] == 1)
        load.await_answers(50)
        load.is_over.set()
        load.join()
    assert (
        load.outcomes.keys() <= {200, "runtime.executor_died"} and load.outcomes["runtime.executor_died"] <= 1
    )


def test_sigterm_under_load_answers_every_request_that_ran(tmp_path):
    text = EXECUTORS.replace("RESTARTS", "0").replace("time.sleep(0.001)", "os.write(1, b'#')")
    with command_serving(pipeline(tmp_path, text)) as (process, client):
        load = Load(client)
        load.await_answers(50)
        process.terminate()
        output = process.stdout.read()
        load.join()
        assert process.wait(PATIENCE) == 0
    assert load.outcomes == {200: output.count("#")}


@pytest.mark.parametrize("is_in_a_request", [False, True])
def test_a_run_that_fails_for_good_ends_the_server_with_status_1(tmp_path, is_in_a_request):
    text = EXECUTORS.replace("RESTARTS", "0").replace("time.sleep(0.001)", "x or os._exit(3)")
    with command_serving(pipeline(tmp_path, text)) as (process, client):
        if is_in_a_request:
            assert client.post("/run/work", json=0).status_code == 500
        else:
            os.kill(client.post("/run/work", json=1).json()[1], signal.SIGKILL)
        _, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 1 and "runtime.executor_died" in errors and "Traceback" not in errors
