"""A plan as the C structs that the runtime reads."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from dflowc._binding.native import ffi, lib
from dflowc._binding.plan import CallPlan, NodePlan, Plan
from dflowc._binding.sites import NodeSite, make_call_site
from dflowc._errors import from_os_error

_versions_by_path: dict[Path, dict[tuple[int, ...], int]] = {}


def _loadable_name(library: Path) -> bytes:
    """A name for the file as it is now.

    dlopen() answers a name that it knows with the old mapping, even after dlclose(). A copy under a new name would
    break `$ORIGIN`, so each later file at one path is spelled with one more "./".
    """
    try:
        status = library.stat()
    except OSError as error:
        raise from_os_error(error, f"load {library}") from None
    versions = _versions_by_path.setdefault(library, {})
    version = versions.setdefault((status.st_ino, status.st_mtime_ns, status.st_size), len(versions))
    return os.fsencode(f"{library.parent}/{'./' * version}{library.name}")


class Description:
    """`graph` is the struct. It is valid for as long as this object lives."""

    def __init__(self, plan: Plan, queue_depth: int, memory_limit: int) -> None:
        self._memory: list[Any] = []
        self._hosts: list[object] = []
        self._node_names = [node.name for node in plan.nodes]
        self._node_sites = [NodeSite(node.python) if node.python else None for node in plan.nodes]
        nodes = [self._node(node, site) for node, site in zip(plan.nodes, self._node_sites, strict=True)]
        calls = [self._call(call, queue_depth) for call in plan.calls]
        self.graph = self._new(
            "dfrt_graph_desc*",
            {
                "input_count": len(plan.inputs),
                "nodes": self._new("dfrt_node_desc[]", nodes),
                "node_count": len(nodes),
                "calls": self._new("dfrt_call_desc[]", calls),
                "call_count": len(calls),
                "outputs": self._new("uint32_t[]", plan.outputs),
                "output_count": len(plan.outputs),
                "output_depth": queue_depth,
                "memory_limit": memory_limit,
            },
        )

    def forget_udfs(self) -> None:
        """When no node will run again. They may refer to the run, in a cycle that Python cannot see."""
        self._hosts.clear()
        self._node_sites.clear()

    def _new(self, c_type: str, value: Any) -> Any:
        self._memory.append(ffi.new(c_type, value))
        return self._memory[-1]

    def _text(self, text: str) -> Any:
        return self._new("char[]", text.encode(errors="surrogateescape"))

    def _host(self, host: object | None) -> Any:
        self._hosts.append(host)
        return ffi.NULL if host is None else ffi.cast("void*", id(host))

    def _node(self, node: NodePlan, site: NodeSite | None) -> dict[str, Any]:
        attrs = [(self._text(name), self._attribute(value)) for name, value in node.attributes.items()]
        return {
            "name": self._text(node.name),
            "library": self._new("char[]", _loadable_name(node.library)),
            "factory": self._text(node.factory),
            "attrs": self._new("dfrt_attr[]", attrs),
            "attr_count": len(attrs),
            "catches_exceptions": node.catch_exceptions,
            "host": self._host(site),
        }

    def _call(self, call: CallPlan, queue_depth: int) -> dict[str, Any]:
        site = None
        if node_site := self._node_sites[call.node]:
            site = make_call_site(self._node_names[call.node], call)
            node_site.add_call(call.proc, site)
        inputs = [(each.stream, each.optional) for each in call.arguments if each.stream is not None]
        return {
            "node": call.node,
            "proc": self._text(call.proc),
            "inputs": self._new("dfrt_input_desc[]", inputs),
            "input_count": len(inputs),
            "output_count": call.output_count,
            "queue_depth": call.queue_depth or queue_depth,
            "host": self._host(site),
        }

    def _attribute(self, value: Any) -> dict[str, Any]:
        match value:
            case bool():
                return {"kind": lib.DFLOW_ATTR_BOOL, "integer": value}
            case int():
                return {"kind": lib.DFLOW_ATTR_INT, "integer": value}
            case float():
                return {"kind": lib.DFLOW_ATTR_FLOAT, "real": value}
            case str():
                text = self._text(value)
                return {"kind": lib.DFLOW_ATTR_STRING, "text": text, "size": len(text) - 1}
            case np.dtype():
                return {"kind": lib.DFLOW_ATTR_DTYPE, "integer": getattr(lib, f"DFLOW_{value.name.upper()}")}
        items = self._new("dflow_attr_value[]", [self._attribute(item) for item in value])
        return {"kind": lib.DFLOW_ATTR_LIST, "items": items, "size": len(value)}
