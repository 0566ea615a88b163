"""Compiles a chain of native nodes into one kernel, which the first node's library holds. Each keeps its own too."""

import dataclasses

from dflowc.compiler import ir
from dflowc.compiler.native.compose import compose
from dflowc.compiler.wiring import Step, Wiring, resolve


def _may_fuse(step: Step) -> bool:
    node = step.node
    # A fused chain is one call, so a call_timeout could not tell one node's time from the others'.
    is_plain = not (node.batch or node.align or node.call_timeout)
    return isinstance(step.udf, ir.NativeUdf) and node.placement == "thread" and is_plain


def _follows(step: Step, before: Step, readers: dict[int, list[Step | None]]) -> bool:
    """Whether `step` can be fused after `before`: it reads only that call's outputs, and nothing else reads them."""
    return (
        _may_fuse(step)
        and step.node.replicas == before.node.replicas
        and set(step.streams) == set(before.outputs)
        and all(reader is step for stream in before.outputs for reader in readers[stream])
    )


def _chains(wiring: Wiring, outputs: tuple[int, ...]) -> list[list[Step]]:
    readers = wiring.readers(outputs)
    chains: list[list[Step]] = []
    open_chains: dict[int, list[Step]] = {}
    for step in filter(_may_fuse, wiring.steps):
        chain = open_chains.get(min(step.streams, default=-1))
        if chain is None or not _follows(step, chain[-1], readers):
            chains.append(chain := [])
        chain.append(step)
        open_chains[step.outputs[0]] = chain
    return [chain for chain in chains if len(chain) > 1]


def _link(before: Step, step: Step) -> ir.Link:
    assert isinstance(step.udf, ir.NativeUdf)
    return ir.Link(step.udf.digest, tuple(stream - before.outputs[0] for stream in step.streams))


def find_fused(wiring: Wiring, outputs: tuple[int, ...]) -> list[list[Step]]:
    """The chains that will run fused. A UDF from a bundle may have been built for another chain, or for none."""
    found = []
    for chain in _chains(wiring, outputs):
        first = chain[0].udf
        assert isinstance(first, ir.NativeUdf)
        if first.fused and first.fused == tuple(map(_link, chain, chain[1:]))[: len(first.fused)]:
            found.append(chain[: len(first.fused) + 1])
    return found


def fusion_roles(wiring: Wiring, outputs: tuple[int, ...]) -> dict[str, str]:
    """The place of each fused node in its chain: first, middle or last."""
    return {
        step.node.name: "first" if step is chain[0] else "last" if step is chain[-1] else "middle"
        for chain in find_fused(wiring, outputs)
        for step in chain
    }


def _with_chain(chain: list[Step]) -> ir.NativeUdf | None:
    udfs = [step.udf for step in chain if isinstance(step.udf, ir.NativeUdf)]
    if not all(udf.kernels for udf in udfs):
        return None
    links = tuple(map(_link, chain, chain[1:]))
    kernel = udfs[0].kernels[0]
    for udf, link in zip(udfs[1:], links, strict=True):
        following = udf.kernels[0]
        given = [kernel.outputs[feed] for feed in link.feeds]
        # A mismatch of dtypes or ranks is left for `check_specs` to report.
        if [(each.dtype, each.rank) for each in given] != [
            (each.dtype, each.rank) for each in following.inputs
        ]:
            return None
        kernel = compose(kernel, following, link.feeds)
    if any(check.holds.fixed == 0 for check in kernel.checks):
        return None
    name = "+".join(udf.id for udf in udfs)
    return dataclasses.replace(udfs[0], id=name, fused=links, kernels=(udfs[0].kernels[0], kernel))


def fuse_kernels(module: ir.Module) -> tuple[ir.Module, dict[str, str]]:
    """The module with its chains fused, and for each UDF that this adds, the id of the one that it was made from."""
    udfs: dict[str, ir.Udf] = {udf.id: udf for udf in module.udfs}
    origins: dict[str, str] = {}
    graphs = []
    for graph in module.graphs:
        changed = {}
        for chain in _chains(resolve(module, graph), graph.outputs):
            if (udf := _with_chain(chain)) is None:
                continue
            while udfs.setdefault(udf.id, udf) != udf:
                udf = dataclasses.replace(udf, id=f"{udf.id}+")
            changed[chain[0].node.name], origins[udf.id] = udf.id, chain[0].udf.id
        nodes = tuple(dataclasses.replace(node, udf=changed.get(node.name, node.udf)) for node in graph.nodes)
        graphs.append(dataclasses.replace(graph, nodes=nodes))
    # A UDF that only ever begins one chain is not built twice, and keeps its name.
    used = {node.udf for graph in graphs for node in graph.nodes}
    renamed = {}
    for added, origin in list(origins.items()):
        if origin not in used:
            used.add(origin)
            udfs[origin], renamed[added] = dataclasses.replace(udfs.pop(added), id=origin), origins.pop(added)
    graphs = [
        dataclasses.replace(
            graph, nodes=tuple(dataclasses.replace(n, udf=renamed.get(n.udf, n.udf)) for n in graph.nodes)
        )
        for graph in graphs
    ]
    return dataclasses.replace(module, udfs=tuple(udfs.values()), graphs=tuple(graphs)), origins
