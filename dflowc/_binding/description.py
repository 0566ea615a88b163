"""Builds the C structs that describe a plan to the runtime, adding Python's objects to the compiler's descriptors."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dflowc._binding import contexts
from dflowc._binding.native import ffi, lib
from dflowc._binding.plan import CallPlan, NodePlan, Plan, Post, Settings
from dflowc._binding.replica_arguments import replica_targets
from dflowc._binding.sites import Models, NodeSite, make_call_sites
from dflowc._binding.stream_objects import StreamObjects
from dflowc.compiler.c_data import Array, Enumerator, Struct, array_or_null, graph_desc
from dflowc.compiler.errors import os_errors

_versions_by_path: dict[Path, dict[tuple[int, ...], int]] = {}


def _loadable_name(library: Path) -> bytes:
    """A name for the file as it is now.

    dlopen() answers a name that it knows with the old mapping, even after dlclose(). A copy under a new name would
    break `$ORIGIN`, so each later file at one path is spelled with one more "./". A run's private copy keeps
    its original's time, so it has the same name in every run.
    """
    with os_errors(f"load {library}"):
        status = library.stat()
    versions = _versions_by_path.setdefault(library, {})
    version = versions.setdefault((status.st_mtime_ns, status.st_size), len(versions))
    return os.fsencode(f"{library.parent}/{'./' * version}{library.name}")


def _address(value: object) -> Any:
    return ffi.cast("void*", id(value))


def _site_class(node: NodePlan) -> type[NodeSite]:
    if not node.is_per_stream:
        return NodeSite
    if node.calls_on_loop is None:
        return StreamObjects
    # Imported here, since asyncio would add a tenth to the start of every executor.
    from dflowc._binding.async_stream_objects import AsyncStreamObjects

    return AsyncStreamObjects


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
        """`post` is given in an executor. `only` is the index of the one node that will be loaded, for a replacement."""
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
                _site_class(node)(node, each, context)
                for each in replica_targets(node, 1 if post else node.replicas)
            ]
            if node.python and is_hosted
            else []
            for node, is_hosted in zip(plan.nodes, hosted, strict=True)
        ]
        nodes = list(map(self._node, plan.nodes, sites, hosted))
        calls = [self._call(call, plan.nodes[call.node], sites[call.node], settings) for call in plan.calls]
        fields = {
            **graph_desc(len(plan.inputs), nodes, calls, plan.outputs, settings.queue_depth, plan.order),
            "memory_limit": settings.memory_limit,
            "overflow": Enumerator("DFRT", settings.overflow),
            "max_in_flight": settings.max_in_flight,
            "limits_waiting": settings.max_waiting is not None,
            "max_waiting": settings.max_waiting,
            "packer": _address(packer),
            "context": _address(context),
            "address": post and {"offset": post.offset, "channel": post.channel},
            "is_tapped": settings.is_tapped,
            "is_traced": settings.trace is not None,
            "stall_time": settings.stall_time,
        }
        self.graph = self._new("dfrt_graph_desc*", self._initializer(fields))

    def forget_udfs(self) -> None:
        """Drops the UDFs once they will not run again. They may refer to the run, in a cycle that Python cannot see."""
        self._hosts.clear()

    def _new(self, c_type: str, value: Any) -> Any:
        self._memory.append(ffi.new(c_type, value))
        return self._memory[-1]

    def _initializer(self, value: Any) -> Any:
        """A value of `compiler/c_data.py` as cffi takes it. Memory that it points to lives as long as this object."""
        if isinstance(value, dict):
            return {field: self._initializer(each) for field, each in value.items() if each is not None}
        if isinstance(value, Array):
            return self._new(f"{value.item_type}[]", list(map(self._initializer, value.items)))
        if isinstance(value, Enumerator):
            return getattr(lib, str(value))
        if isinstance(value, str):
            return self._new("char[]", value.encode(errors="surrogateescape"))
        return value

    def _addresses(self, hosts: Sequence[object]) -> Array | None:
        self._hosts += hosts
        return array_or_null("void*", list(map(_address, hosts)))

    def _node(self, node: NodePlan, sites: list[NodeSite], is_hosted: bool) -> Struct:
        fields = {**node.descriptor, "hosts": self._addresses(sites)}
        if node.library:
            fields["library"] = self._new("char[]", _loadable_name(Path(node.library)))
        devices = node.placement.device_names(node.replicas)
        if post := self._post:
            fields.update(is_remote=False, replicas=1, first_replica=post.replica)
            devices = devices[post.replica :]
        fields["devices"] = Array("char*", devices)
        if node.python:
            fields["is_stateless"] = not isinstance(node.python.target, type)
        if node.models and is_hosted:
            self._hosts.append(models := Models(node.name, node.models))
            fields["models"] = _address(models)
        return fields

    def _call(self, call: CallPlan, node: NodePlan, node_sites: list[NodeSite], settings: Settings) -> Struct:
        sites = make_call_sites(node, call, len(node_sites))
        for node_site, site in zip(node_sites, sites, strict=True):
            node_site.add_call(call, site)
        fields = {**call.descriptor, "hosts": self._addresses(sites)}
        # A tap records every stream, and a fused kernel would skip those inside its chain.
        return {**fields, "fusion": None} if settings.is_tapped else fields
