"""Clips, servers and outside clients. Everything stays on loopback."""

import contextlib
import functools
import http.server
import json
import re
import socket
import struct
import subprocess
import threading

import numpy as np

import dflowc as df
from support.commands import execute, started
from support.helpers import CPP
from support.udfs import PATIENCE

ENCODERS = {
    "h264": "x264enc tune=zerolatency speed-preset=ultrafast key-int-max=5 ! rtph264pay name=pay0",
    "h265": "x265enc tune=zerolatency speed-preset=ultrafast key-int-max=5 log-level=0 ! rtph265pay name=pay0",
}


def ffmpeg(*arguments, data=None):
    command = ["ffmpeg", "-v", "error", "-y", *map(str, arguments)]
    return subprocess.run(command, input=data, capture_output=True, check=True, timeout=PATIENCE).stdout


def make_clip(path, *options, size="64x48", seconds=1):
    ffmpeg("-f", "lavfi", "-i", f"testsrc2=size={size}:rate=25:duration={seconds}", *options, path)
    return path


def decode(path, height, width):
    raw = ffmpeg("-i", path, "-fps_mode", "passthrough", "-f", "rawvideo", "-pix_fmt", "rgb24", "-")
    return np.frombuffer(raw, np.uint8).reshape(-1, height, width, 3)


def probe(target, *options):
    done = execute("ffprobe", "-v", "error", "-of", "json", "-show_streams", "-show_format", *options, target)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    return found["streams"][0] | found["format"]


def reading(uri, **options):
    return df.graph(lambda: df.video.source(uri, **options))


def samples_of(graph):
    with graph.start() as run:
        return list(iter(run.pull, None))


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def build_server(folder):
    flags = execute("pkg-config", "--cflags", "--libs", "gstreamer-rtsp-server-1.0").stdout.split()
    subprocess.run(["cc", CPP / "rtsp_server.c", "-o", folder / "rtsp_server", *flags], check=True)
    return folder / "rtsp_server"


@contextlib.contextmanager
def rtsp_camera(program, port, *login, codec="h264", colour="red"):
    frames = f"videotestsrc is-live=true pattern={colour} ! video/x-raw,format=I420,width=96,height=64,framerate=50/1"
    command = [program, str(port), f"( {frames} ! {ENCODERS[codec]} )", *login]
    with started(command, stderr=None) as server:
        assert server.stdout.readline() == "listening\n"
        yield server


class RtspClient:
    """A viewer of an `rtsp_sink` that comes and goes far faster than a player's process."""

    def __init__(self, port):
        self._url = f"rtsp://127.0.0.1:{port}/stream"
        self._session = ""
        with socket.create_connection(("127.0.0.1", port), PATIENCE) as connection:
            self._wire = connection.makefile("rwb")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._wire.close()

    def ask(self, method, track="", headers=""):
        """The body of the reply, which must be a success."""
        request = f"{method} {self._url}{track} RTSP/1.0\r\nCSeq: 1\r\n{self._session}{headers}\r\n"
        self._wire.write(request.encode())
        self._wire.flush()
        while self._wire.peek(1).startswith(b"$"):
            self._next_packet()
        reply = "".join(iter(lambda: self._wire.readline().decode().lstrip("\r\n"), ""))
        assert reply.startswith("RTSP/1.0 200"), reply
        if session := re.search(r"Session: [^;\r]+", reply):
            self._session = f"{session[0]}\r\n"
        length = re.search(r"Content-Length: (\d+)", reply)
        return self._wire.read(int(length[1])).decode() if length else ""

    def play(self):
        self.ask("DESCRIBE")
        self.ask("SETUP", "/stream=0", "Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n")
        self.ask("PLAY")

    def next_frame_time(self):
        while True:
            channel, packet = self._next_packet()
            # RTP's marker bit is on the last packet of a frame.
            if channel == 0 and packet[1] & 0x80:
                return int.from_bytes(packet[4:8], "big")

    def _next_packet(self):
        channel, size = struct.unpack(">xBH", self._wire.read(4))
        return channel, self._wire.read(size)


class _Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def web_server(folder):
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(_Quiet, directory=folder)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def writing(path, fps=None, **options):
    return df.graph(lambda frame: df.video.file_sink(frame, path, fps, **options))
