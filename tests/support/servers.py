"""Servers on loopback: the app on a thread of the test's own process, and `dflowc serve` in another."""

import contextlib
import io
import json
import os
import re
import socket
import sys
import textwrap
import threading
import urllib.parse

import httpx
import numpy as np
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

import dflowc as df
from support.commands import started, succeed
from support.helpers import ROOT
from support.udfs import PATIENCE, eventually

EVENTS = {"accept": "text/event-stream"}


def client_of(url):
    limits = httpx.Limits(max_connections=None)
    return httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, verify=False, limits=limits)


@contextlib.contextmanager
def hosting(app):
    """Gives a client of any ASGI app."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            eventually(lambda: server.started or not thread.is_alive())
            assert server.started
            with client_of(url) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join(PATIENCE)
    assert not thread.is_alive()


def serving(graph=None, /, **options):
    """Gives a client of one graph called m, or of a dict of them."""
    return hosting(df.serving.app(graph if isinstance(graph, dict) else {"m": graph}, **options))


def serve_command(*arguments):
    return [sys.executable, "-m", "dflowc", "serve", *map(str, arguments)]


@contextlib.contextmanager
def command_serving(*arguments, env=None, **options):
    """Gives the process of `dflowc serve`, and a client of it."""
    env = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), **(env or {})}
    with started(serve_command(*arguments, "--port", 0), env=env, **options) as process:
        line = process.stdout.readline()
        assert line.startswith("serving on "), line + process.stderr.read()
        with client_of(line.split()[-1].replace("0.0.0.0", "127.0.0.1")) as client:
            yield process, client


def pipeline(folder, text, name="pipeline.py"):
    (folder / name).write_text("import dflowc as df, numpy as np\n" + textwrap.dedent(text))
    return folder / name


def connect(client):
    """A bare connection, for what no real client would send."""
    url = urllib.parse.urlsplit(str(client.base_url))
    return socket.create_connection((url.hostname, url.port), PATIENCE)


def send_request(connection, path, body=b"", length=None, headers=""):
    head = (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}\r\n{headers}\r\n"
    )
    connection.sendall(head.encode() + body)


def read_status(connection):
    return int(connection.recv(4096).split()[1])


def refusal(reply):
    """Its status, its code and its text."""
    assert set(reply.json()) == {"error", "code"}
    return reply.status_code, reply.json()["code"], reply.json()["error"]


def events(reply):
    assert (reply.status_code, reply.headers["content-type"]) == (200, "text/event-stream; charset=utf-8")
    return [json.loads(line[5:]) for line in reply.iter_lines() if line.startswith("data:")]


def metrics(client):
    """By each sample's name, followed by its labels' values in the order of their names."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {(each.name, *(value for _, value in sorted(each.labels.items()))): each.value for each in samples}


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def transcript_of(console, folder):
    """Runs a page's `dflowc serve ... &` and the commands after it. Gives what it shows of each, and what each prints."""
    _, serve, _, *parts = re.split(r"^\$ (.*)\n", console, flags=re.MULTILINE)
    others = zip(parts[::2], parts[1::2], strict=True)
    with command_serving(*serve.split()[2:-1], cwd=folder) as (_, client):
        return [
            (
                shown.strip(),
                succeed(
                    "sh",
                    "-c",
                    command.replace(":8000", f":{client.base_url.port}"),
                    cwd=folder,
                    env={"no_proxy": "*"},
                ).strip(),
            )
            for command, shown in others
        ]
