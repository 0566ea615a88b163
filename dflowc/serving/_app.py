"""The ASGI app: it starts and ends the runs, and sees that each request gets one reply."""

import asyncio
import contextlib
import math
import numbers
import os
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from types import TracebackType
from typing import Self

from dflowc._api.graphs import Graph
from dflowc._base.extras import require_extra
from dflowc._binding import resources
from dflowc._launch.deploy import SharedFile
from dflowc._run.limits import check_count
from dflowc._run.run import Run, failure_of
from dflowc.compiler.errors import DflowError
from dflowc.serving import _json
from dflowc.serving._access import Gate
from dflowc.serving._exchange import CLIENT_GONE, JSON, Exchange, Limits, Receive, Reply, Scope, Send
from dflowc.serving._refusals import Refusal, log, not_ready, of_a_body

TIMEOUT = 60.0
MAX_WAITING = 1024
MAX_BODY = 64 * 2**20
# The bodies that are being read or answered may take this share of a run's default memory_limit.
_BODIES_SHARE = 0.25


def _check_models(models: Mapping[str, Graph | Run]) -> None:
    hint = 'write df.serving.app({"name": graph})'
    if not isinstance(models, Mapping) or not models:
        raise DflowError("misconfig.option", f"the models must be a dict, not {models!r:.60}", hint=hint)
    for name, target in models.items():
        if not isinstance(name, str) or not name.isprintable() or "/" in name or name in ("", ".", ".."):
            raise DflowError("misconfig.option", f"{name!r:.60} cannot name a model in a URL", hint=hint)
        if not isinstance(target, Graph | Run):
            raise DflowError("misconfig.option", f"{name} is no graph or run, but {target!r:.60}", hint=hint)


class App:
    """An ASGI app; see `df.serving.app`. In a `with` block, its runs start and end with the block."""

    def __init__(
        self,
        models: Mapping[str, Graph | Run],
        limits: Limits,
        deploy: str | os.PathLike[str] | None,
        gate: Gate,
    ) -> None:
        for package in ("ml_dtypes", "prometheus_client"):
            require_extra(package, "serve", "serving")
        from dflowc.serving import _routes
        from dflowc.serving._model import Model

        self._limits, self._gate = limits, gate
        self._decoders = ThreadPoolExecutor(resources.cpu_count(), "dflowc-decode")
        self._models = [Model(name, target, limits, self._decoders) for name, target in models.items()]
        nodes = [name for model in self._models for name in model.node_names]
        self._deploy = None if deploy is None else SharedFile(deploy, nodes)
        self._routes, self._not_found = _routes.routes_for(self._models), _routes.not_found
        self._runs = contextlib.ExitStack()
        self._lock = threading.Lock()
        self._is_open = self._has_ended = False

    def start(self) -> None:
        """Starts the graphs, unless they have started. If one cannot, this raises, and every request gets 503."""
        with self._lock:
            if self._has_ended:
                raise DflowError("runtime.closed", "the app is closed, or could not start")
            if not self._is_open:
                self._has_ended = True
                with contextlib.ExitStack() as runs:
                    for model in self._models:
                        model.start(runs, self._deploy)
                    self._runs = runs.pop_all()
                self._is_open, self._has_ended = True, False

    def close(self) -> None:
        """Finishes what is in flight, and closes the nodes of the runs that the app has started."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._lock:
            self._is_open, self._has_ended = False, True
        self._decoders.shutdown(wait=False)
        self._runs.__exit__(kind, error, traceback)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await (
                self._live(receive, send)
                if scope["type"] == "lifespan"
                else send({"type": "websocket.close"})
            )
            return
        began, exchange = time.perf_counter(), Exchange(scope, receive, send, self._limits)
        path = scope["path"]
        if (root := scope.get("root_path")) and f"{path}/".startswith(f"{root}/"):
            path = path[len(root) :] or "/"
        route, refusal = self._routes.get(path), None
        try:
            self._gate.check(exchange, route is not None and route.is_public)
            if route is None:
                raise self._not_found(path, self._models)
            if scope["method"] != route.method and (scope["method"], route.method) != ("HEAD", "GET"):
                raise Refusal(405, "misconfig.option", f"{path} takes {route.method}", allow=route.method)
            if not self._is_open and route.needs_runs:
                await self._start_for_a_request()
            reply = await route.answer(exchange)
        except Refusal as error:
            refusal = error.with_traceback(None)
        except DflowError as error:
            refusal = of_a_body(error)
        except asyncio.CancelledError:
            if (refusal := exchange.take_interruption()) is None:
                raise
        except Exception:
            log.exception("the server failed on %s", path)
            refusal = Refusal(500, "runtime.node_failed", "the server failed; its log has the cause")
        finally:
            exchange.close()
        if route is not None and route.model is not None:
            route.model.tally.add(refusal.status if refusal else 200, time.perf_counter() - began)
        if refusal is not None:
            reply = await _refuse(exchange, refusal)
        if reply is not None:
            headers = [*reply.headers, (b"content-length", b"%d" % len(reply.body))]
            await send({"type": "http.response.start", "status": reply.status, "headers": headers})
            await send({"type": "http.response.body", "body": reply.body})

    async def _start_for_a_request(self) -> None:
        """An app that is mounted in another is told of no start-up."""
        try:
            await asyncio.to_thread(self.start)
        except DflowError as error:
            if error.code != "runtime.closed":
                log.error("%s", error)
            raise not_ready(
                "the models have stopped, or could not start; the server's log says why"
            ) from None

    async def _live(self, receive: Receive, send: Send) -> None:
        """ASGI's lifespan protocol."""
        for phase, action in (("startup", self.start), ("shutdown", self.close)):
            await receive()
            try:
                await asyncio.to_thread(action)
            except DflowError as error:
                await send({"type": f"lifespan.{phase}.failed", "message": str(error)})
                return
            await send({"type": f"lifespan.{phase}.complete"})


async def _refuse(exchange: Exchange, refusal: Refusal) -> Reply | None:
    content = _json.encode(refusal.content)
    if not exchange.is_streaming:
        return Reply(content, [JSON, *refusal.headers], refusal.status)
    # A client that has stopped reading gets no more.
    if refusal.status != CLIENT_GONE and not exchange.is_sending:
        await exchange.send_event(b"event: error\ndata: %b\n\n" % content, is_last=True)
    return None


def app(
    models: Mapping[str, Graph | Run],
    *,
    timeout: float = TIMEOUT,
    max_waiting: int = MAX_WAITING,
    max_body: int = MAX_BODY,
    deploy: str | os.PathLike[str] | None = None,
    no_auth: bool = False,
) -> App:
    """An ASGI app that serves graphs, as `dflowc serve` does. Needs the `serve` extra.

    Args:
        models: By name, a graph, which the app starts with the server or at the first request; or a run of your own.
        timeout: The seconds that a request's body, its result, or each item of a streamed reply may take.
        max_waiting: How many requests may wait for room in one model. Any further one gets 429.
        max_body: The most bytes in a body, also once it is decompressed or decoded.
        deploy: A deploy file, for the nodes of all the graphs.
        no_auth: Without DFLOWC_API_KEY, answer requests that do not come from this machine too.
    """
    _check_models(models)
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not 0 < timeout < math.inf:
        raise DflowError(
            "misconfig.option", f"timeout must be a number of seconds above 0, not {timeout!r:.60}"
        )
    max_body = check_count("max_body", max_body, 2**48)
    room = max(int(resources.default_memory_limit() * _BODIES_SHARE), max_body)
    limits = Limits(float(timeout), check_count("max_waiting", max_waiting, 2**48, least=0), max_body, room)
    return App(models, limits, deploy, Gate(no_auth))


def failure_of_a_run(served: App) -> DflowError | None:
    return next(filter(None, (failure_of(model.run) for model in served._models)), None)


def is_local_only(served: App) -> bool:
    return served._gate.is_local_only
