"""A plan as the C structs that the runtime reads."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dflowc._binding import contexts
from dflowc._binding.native import ffi, lib
from dflowc._binding.plan import CallPlan, NodePlan, Plan, Post, Settings
from dflowc._binding.replica_arguments import replica_targets
from dflowc._binding.sites import Models, NodeSite, make_call_site
from dflowc.compiler.errors import from_os_error

_versions_by_path: dict[Path, dict[tuple[int, ...], int]] = {}


def _loadable_name(library: Path) -> bytes:
    """A name for the file as it is now.

    dlopen() answers a name that it knows with the old mapping, even after dlclose(). A copy under a new name would
    break `$ORIGIN`, so each later file at one path is spelled with one more "./". A run's private copy keeps
    its original's time, so it has the same name in every run.
    """
    try:
        status = library.stat()
    except OSError as error:
        raise from_os_error(error, f"load {library}") from None
    versions = _versions_by_path.setdefault(library, {})
    version = versions.setdefault((status.st_mtime_ns, status.st_size), len(versions))
    return os.fsencode(f"{library.parent}/{'./' * version}{library.name}")


class Description:
    """`graph` is the struct. It is valid for as long as this object lives."""

    def __init__(
        self,
        plan: Plan,
        settings: Settings,
        packer: object,
        post: Post | None = None,
        only: int | None = None,
    ) -> None:
        """With `only`, no other node of it will be loaded."""
        context = contexts.snapshot()
        self._memory: list[Any] = [packer, context]
        self._hosts: list[object] = []
        self._post = post
        hosted = [
            (bool(post) or not node.is_remote) and only in (None, index)
            for index, node in enumerate(plan.nodes)
        ]
        sites = [
            [
                NodeSite(node.name, each, context)
                for each in replica_targets(node, 1 if post else node.replicas)
            ]
            if node.python and is_hosted
            else []
            for node, is_hosted in zip(plan.nodes, hosted, strict=True)
        ]
        nodes = list(map(self._node, plan.nodes, sites, hosted))
        calls = [self._call(call, plan.nodes[call.node], sites[call.node], settings) for call in plan.calls]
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
                "output_depth": settings.queue_depth,
                "memory_limit": settings.memory_limit,
                "overflow": getattr(lib, f"DFRT_{settings.overflow.upper()}"),
                "packer": ffi.cast("void*", id(packer)),
                "context": ffi.cast("void*", id(context)),
                "address": post[:2] if post else (0, 0),
                "is_tapped": settings.is_tapped,
                "is_traced": settings.trace is not None,
                "stall_time": settings.stall_time,
            },
        )

    def forget_udfs(self) -> None:
        """When its nodes will not run again. They may refer to the run, in a cycle that Python cannot see."""
        self._hosts.clear()

    def _new(self, c_type: str, value: Any) -> Any:
        self._memory.append(ffi.new(c_type, value))
        return self._memory[-1]

    def _text(self, text: str) -> Any:
        return self._new("char[]", text.encode(errors="surrogateescape"))

    def _addresses(self, hosts: Sequence[object]) -> Any:
        self._hosts += hosts
        return self._new("void*[]", [ffi.cast("void*", id(host)) for host in hosts]) if hosts else ffi.NULL

    def _node(self, node: NodePlan, sites: list[NodeSite], is_hosted: bool) -> dict[str, Any]:
        attrs = [(self._text(name), self._attribute(value)) for name, value in node.attributes.items()]
        fields = {
            "name": self._text(node.name),
            "library": self._new("char[]", _loadable_name(Path(node.library))) if node.library else ffi.NULL,
            "factory": self._text(node.factory),
            "attrs": self._new("dfrt_attr[]", attrs),
            "attr_count": len(attrs),
            "catches_exceptions": node.catch_exceptions,
            "is_stateless": node.python is not None and not isinstance(node.python.target, type),
            "replicas": node.replicas,
            "balance": getattr(lib, f"DFRT_BALANCE_{(node.balance or 'none').upper()}"),
            "hosts": self._addresses(sites),
            "is_remote": node.is_remote,
            "is_distant": node.is_distant,
            "is_pinned": node.placement.is_pinned,
        }
        devices = node.placement.device_names(node.replicas)
        if post := self._post:
            fields.update(is_remote=False, replicas=1, first_replica=post.replica)
            devices = devices[post.replica :]
        fields["devices"] = self._new("char*[]", list(map(self._text, devices)))
        if node.models and is_hosted:
            self._hosts.append(models := Models(node.name, node.models))
            fields["models"] = ffi.cast("void*", id(models))
        if batch := node.batch:
            fields.update(
                batch_size=batch.max_size,
                batch_timeout=batch.timeout,
                retries_batch=bool(batch.retry),
            )
        if align := node.align:
            timeout = -1 if align.timeout is None else align.timeout
            fields.update(align_max_cache=align.max_cache, align_timeout=timeout, align_drops=align.drop)
        return fields

    def _call(
        self, call: CallPlan, node: NodePlan, node_sites: list[NodeSite], settings: Settings
    ) -> dict[str, Any]:
        sites = [make_call_site(node, call) for _ in node_sites]
        for node_site, site in zip(node_sites, sites, strict=True):
            node_site.add_call(call, site)
        inputs = [
            (each.stream, each.optional, each.is_list) for each in call.arguments if each.stream is not None
        ]
        return {
            "node": call.node,
            "proc": self._text(call.proc),
            "inputs": self._new("dfrt_input_desc[]", inputs),
            "input_count": len(inputs),
            "output_count": call.output_count,
            "queue_depth": call.queue_depth or settings.queue_depth,
            "kind": getattr(lib, f"DFRT_{call.kind.upper()}"),
            "is_generator": call.is_generator,
            "fusion": getattr(lib, f"DFRT_FUSION_{'NONE' if settings.is_tapped else call.fusion.upper()}"),
            "keeps_objects": self._new("bool[]", call.keeps_objects) if call.keeps_objects else ffi.NULL,
            "bypasses_driver": self._new("bool[]", call.bypasses_driver)
            if call.bypasses_driver
            else ffi.NULL,
            "hosts": self._addresses(sites),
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
