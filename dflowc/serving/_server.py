"""Runs the app on uvicorn, until a signal comes or a run fails."""

import asyncio
import contextlib
import resource
import signal
import socket
from collections.abc import Callable, Iterator

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from dflowc.compiler.errors import DflowError
from dflowc.serving._access import KEY_VARIABLE, is_loopback
from dflowc.serving._app import App, failure_of_a_run, is_local_only

# Longer than the 60 s for which load balancers commonly keep an idle connection.
_KEEP_ALIVE_SECONDS = 75
# At the end, a client may be sending a request on a connection that looks idle. It has this long to arrive.
_LAST_REQUEST_SECONDS = 1.0
_MAX_HEAD_BYTES = 2**20


class _Connection(HttpToolsProtocol):
    """Unlike uvicorn's own, it bounds the size and time of the headers, and keeps a body after an `Upgrade`."""

    patience: float
    _head_bytes = 0
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(self.patience, transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._timer is not None:
            self._timer.cancel()

    def on_body(self, body: bytes) -> None:
        """uvicorn copies each piece twice, and stops reading after every 64 KiB, at two system calls each time."""
        cycle = self.cycle
        if cycle.body or cycle.response_complete:
            # It adds to the body, which for bytes would copy all that is there.
            if not isinstance(cycle.body, bytearray):
                cycle.body = bytearray(cycle.body)
            super().on_body(body)
        else:
            cycle.body = body  # type: ignore[assignment]
            cycle.message_event.set()

    def _should_upgrade(self) -> bool:
        """Keeps uvicorn from starting any request that offers another protocol, since httptools skips its body."""
        return self.scope["method"] != "CONNECT"

    def handle_websocket_upgrade(self) -> None:
        """Passes the parser's exception for such a request on to `data_received`."""
        raise

    def _head_without_upgrade(self) -> bytes:
        start = b"%b %b HTTP/%b" % (
            self.parser.get_method(),
            self.url,
            self.parser.get_http_version().encode(),
        )
        fields = (b"%b: %b" % field for field in self.headers if field[0] != b"upgrade")
        return b"\r\n".join([start, *fields, b"", b""])

    def data_received(self, data: bytes) -> None:
        while True:
            try:
                super().data_received(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                # Java's client and `curl --http2` offer HTTP/2 in this way. A new parser reads the request without it.
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
        is_in_head = self.scope is None or "method" not in self.scope
        self._head_bytes = self._head_bytes + len(data) if is_in_head else 0
        if self._head_bytes > _MAX_HEAD_BYTES:
            self.send_400_response("The request's headers are too long.")
        # What comes after the reply is the rest of a body that was refused.
        elif is_in_head or self.cycle is None or self.cycle.response_complete:
            self._timer = self._timer or self.loop.call_later(self.patience, self.transport.close)
        elif self._timer is not None:
            self._timer.cancel()
            self._timer = None


class _Server(uvicorn.Server):
    second_signal: int | None = None

    def __init__(self, config: uvicorn.Config, app: App, announce: Callable[[], None]) -> None:
        super().__init__(config)
        self._app, self._announce = app, announce

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._announce()

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or failure_of_a_run(self._app) is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:
            server.close()
        self.server_state.lame_duck = True
        for connection in list(self.server_state.connections):
            connection.retire(within=0)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_REQUEST_SECONDS):
                while self.server_state.connections:
                    await asyncio.sleep(0.01)
        await super().shutdown(sockets)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The first signal ends the server in good order. A second drops the clients, and then has its usual effect."""
        numbers, loop, received = (
            [signal.SIGINT, signal.SIGTERM, signal.SIGHUP],
            asyncio.get_running_loop(),
            [],
        )
        earlier = {
            number: each for number in numbers if (each := signal.getsignal(number)) is not signal.SIG_IGN
        }

        def stop(number: int, _: object) -> None:
            self.should_exit = True
            received.append(number)
            if len(received) > 1:
                loop.call_soon_threadsafe(self._drop_clients)

        for number in earlier:
            signal.signal(number, stop)
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)
        self.second_signal = received[1] if len(received) > 1 else None

    def _drop_clients(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


@contextlib.contextmanager
def _address_errors(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        message = f"cannot listen on {host}, port {port}: {getattr(error, 'strerror', None) or error}"
        raise DflowError("io.connection_failed", message, hint="choose another --host or --port") from None


def _bind(
    host: str, port: int, is_local: bool, timeout: float, sockets: contextlib.ExitStack
) -> socket.socket:
    """It does not listen yet, so nothing connects while the models start."""
    with _address_errors(host, port):
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        # IPv4 first, where a name has both.
        family, kind, protocol, _, address = min(found, key=lambda each: each[0])
        if is_local and not is_loopback(str(address[0])):
            hint = f"set {KEY_VARIABLE} to a long random key; or pass --no-auth, if anyone who can reach it may call it"
            raise DflowError(
                "misconfig.option", f"{host} is not loopback, and there is no API key", hint=hint
            )
        listener = sockets.enter_context(socket.socket(family, kind, protocol))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # The kernel then ends a connection whose client has vanished, or takes none of its reply.
        listener.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, min(int(1000 * max(timeout, 10)), 2**31 - 1)
        )
        listener.bind(address)
    return listener


def serve(app: App, host: str, port: int, timeout: float, announce: Callable[[str], None]) -> None:
    """Calls `announce` with the URL once it answers. Raises the failure of a run, or of a node's close()."""
    # A connection is a descriptor, and the usual soft limit of 1,024 is less than may wait.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.ExitStack() as stack:
        listener = _bind(host, port, is_local_only(app), timeout, stack)
        stack.enter_context(app)
        # Another server may have taken the port meanwhile, and uvloop would not say so.
        with _address_errors(host, port):
            listener.listen()
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        address, port = listener.getsockname()[:2]
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        config = uvicorn.Config(
            app,
            loop="uvloop",
            http=type("Connection", (_Connection,), {"patience": timeout}),
            ws="none",
            interface="asgi3",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        (server := _Server(config, app, lambda: announce(url))).run([listener])
        if server.second_signal:
            signal.raise_signal(server.second_signal)
        failure = failure_of_a_run(app)
    # The end of a run raises no failure that a request has received.
    if failure is not None:
        raise failure
