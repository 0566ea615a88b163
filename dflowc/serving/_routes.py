"""Which path does what."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from dflowc.serving import _inference, _json, _metadata, _metrics, _page, _plain
from dflowc.serving._exchange import JSON, Exchange, Reply
from dflowc.serving._model import Model
from dflowc.serving._refusals import Refusal


class Route(NamedTuple):
    method: str
    # Gives None if it has sent the reply itself.
    answer: Callable[[Exchange], Awaitable[Reply | None]]
    # The model that it runs, whose metrics count it.
    model: Model | None = None
    # Whether it needs no key.
    is_public: bool = False
    needs_runs: bool = True


def _giving(make: Callable[[], Any], *, may_block: bool = False) -> Callable[[Exchange], Awaitable[Reply]]:
    """An answer that is what `make` gives: a reply, or a value to send as JSON."""

    async def answer(_: Exchange) -> Reply:
        content = await asyncio.to_thread(make) if may_block else make()
        return content if isinstance(content, Reply) else Reply(_json.encode(content), [JSON])

    return answer


def _of_a_model(model: Model) -> dict[str, Route]:
    def running(answer: Callable[[Model, Exchange], Awaitable[Reply | None]]) -> Route:
        return Route("POST", functools.partial(answer, model), model)

    by_ending = {
        "": Route("GET", _giving(functools.partial(_metadata.model_metadata, model))),
        "/config": Route("GET", _giving(functools.partial(_metadata.model_config, model))),
        "/ready": Route("GET", _giving(functools.partial(_metadata.require_ready, [model]))),
        "/infer": running(_inference.infer),
        "/generate": running(_inference.generate),
        "/generate_stream": running(_inference.generate_stream),
    }
    return {
        f"/run/{model.name}": Route("POST", _plain.PlainRoute(model).answer, model),
        **{
            f"/v2/models/{model.name}{version}{ending}": route
            for version in ("", f"/versions/{_inference.VERSION}")
            for ending, route in by_ending.items()
        },
    }


def routes_for(models: Sequence[Model]) -> dict[str, Route]:
    """By their whole paths."""

    def metrics() -> Reply:
        return _metrics.report([_metrics.Measured(model.name, model.tally, model.run) for model in models])

    return {
        "/": Route("GET", _giving(_page.page), is_public=True, needs_runs=False),
        "/page/graphs": Route("GET", _giving(lambda: list(map(_page.drawing, models)), may_block=True)),
        "/page/figures": Route("GET", _giving(lambda: list(map(_page.figures, models)), may_block=True)),
        "/metrics": Route("GET", _giving(metrics)),
        "/v2": Route("GET", _giving(_metadata.server), needs_runs=False),
        "/v2/health/live": Route("GET", _giving(lambda: {"live": True}), is_public=True, needs_runs=False),
        "/v2/health/ready": Route("GET", _giving(lambda: _metadata.require_ready(models)), is_public=True),
        "/v2/repository/index": Route("POST", _giving(lambda: _metadata.repository_index(models))),
        **{path: route for model in models for path, route in _of_a_model(model).items()},
    }


def not_found(path: str, models: Sequence[Model]) -> Refusal:
    names = ", ".join(model.name for model in models)
    text = f"there is nothing at {path:.200}; the models, for /run/NAME and /v2/models/NAME, are {names}"
    return Refusal(404, "io.file_not_found", text)
