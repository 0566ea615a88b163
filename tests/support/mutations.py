"""Every way to damage one value of a bundle's JSON files."""

import contextlib
import copy
import json


def _replacements(value):
    if isinstance(value, bool):
        return [not value, 1]
    if isinstance(value, int):
        return [value - 1, value + 1, -1, 2**32, 0.5, None]
    if isinstance(value, str):
        return [f"{value}x", "", "\0", "\ud800", 1]
    if isinstance(value, list):
        return [value[::-1], value + value[-1:], [], {}]
    if isinstance(value, dict):
        flags = ("generator", "queues", "low_level") if "parameters" in value else ()
        flags += ("optional", "list") if "spec" in value else ()
        added = [{**value, flag: True} for flag in flags]
        added += [{**value, "keyword": "x"}, {**value, "stream": 0}] if "parameter" in value else []
        kinds = ("python_function", "python_class", "native", "cpp", "builtin") if "kind" in value else ()
        return [*added, *({**value, "kind": kind} for kind in kinds), {**value, "unknown": 1}, []]
    return ["x", -1]


def _mutants(value, place):
    for other in _replacements(value):
        if json.dumps(other) != json.dumps(value):
            yield f"{place} = {other!r:.60}", other
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        shorter = copy.copy(value)
        del shorter[key]
        yield f"del {place}[{key!r}]", shorter
        for label, other in _mutants(item, f"{place}[{key!r}]"):
            changed = copy.copy(value)
            changed[key] = other
            yield label, changed


def mutations(bundle):
    """Each is a description, a file, and the file's damaged content."""
    paths = [bundle / "graph.json", *sorted(bundle.glob("*/config.json")), bundle / "build/manifest.json"]
    return [
        (label, path, content)
        for path in paths
        for label, content in _mutants(json.loads(path.read_bytes()), str(path.relative_to(bundle)))
    ]


@contextlib.contextmanager
def replaced(path, content):
    original = path.read_bytes()
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    try:
        yield
    finally:
        path.write_bytes(original)
