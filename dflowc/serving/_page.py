"""The page at `/`, and the data that it asks for. The page itself holds none, so it needs no key."""

import base64
import functools
import hashlib
import importlib.resources
import re
from typing import Any

from dflowc._run.run import has_failed, program_of
from dflowc.compiler import graphviz
from dflowc.compiler.describe import describe
from dflowc.compiler.errors import DflowError
from dflowc.serving._exchange import Reply
from dflowc.serving._model import Model

_RUN_FIGURES = ("waiting", "in_flight", "latency")
_NODE_FIGURES = ("calls", "errors", "restarts", "queued", "median_call_time", "p99_call_time")


@functools.cache
def page() -> Reply:
    content = importlib.resources.files(__package__).joinpath("page.html").read_bytes()

    def source(tag: bytes) -> bytes:
        [text] = re.findall(rb"<%b>(.*?)</%b>" % (tag, tag), content, re.DOTALL)
        return b"%b-src 'sha256-%b'" % (tag, base64.b64encode(hashlib.sha256(text).digest()))

    # The browser then runs no other script, and loads nothing from elsewhere.
    policy = [
        b"default-src 'none'",
        source(b"script"),
        source(b"style"),
        b"img-src data:",
        b"connect-src 'self'",
    ]
    policy += [b"frame-ancestors 'none'", b"form-action 'none'"]
    return Reply(
        content,
        [(b"content-type", b"text/html; charset=utf-8"), (b"content-security-policy", b"; ".join(policy))],
    )


def drawing(model: Model) -> dict[str, Any]:
    """What does not change from second to second. Without Graphviz, the graph comes as text."""
    inputs = [{"name": port.name, "spec": port.spec and str(port.spec)} for port in model.signature.inputs]
    has_items = any(output.has_items for output in model.signature.outputs)
    found = {"name": model.name, "inputs": inputs, "has_items": has_items}
    try:
        program = program_of(model.run)
    except DflowError:
        return found | {"text": "The run has ended."}
    try:
        return found | {"svg": graphviz.to_svg(program.to_dot())}
    except DflowError:
        text = describe(program.module, program.module.graphs[0])
        return found | {"text": f"{text}\n\nFor a picture, {graphviz.INSTALL_HINT}."}


def figures(model: Model) -> dict[str, Any]:
    stats = model.run.stats()
    nodes = [
        {"name": name, **{key: node[key] for key in _NODE_FIGURES}} for name, node in stats["nodes"].items()
    ]
    # The problem of a failed run quotes its exception.
    problems = model.run.health().problems
    return {
        "name": model.name,
        "problems": ["the run has failed; the server's log has the cause"]
        if has_failed(model.run)
        else problems,
        "statuses": dict(model.tally.statuses),
        **{key: stats[key] for key in _RUN_FIGURES},
        "nodes": nodes,
        "explain": model.run.explain(),
    }
