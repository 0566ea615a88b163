"""`run.replace`: starts a node's new code beside the old, and switches over between two transactions."""

import threading
from typing import Any

from dflowc._binding.description import Description
from dflowc._binding.native import bridge
from dflowc._binding.plan import NodePlan, Settings
from dflowc._launch.preparing import Prepared
from dflowc._launch.revising import revise
from dflowc._observe.layout import Layout
from dflowc._remote.pool import ExecutorPool
from dflowc._run.reporter import Reporter
from dflowc.compiler.errors import DflowError


class Replacer:
    def __init__(
        self, prepared: Prepared, settings: Settings, reporter: Reporter, pool: ExecutorPool
    ) -> None:
        self.prepared = prepared
        self._settings = settings
        self._reporter = reporter
        self._pool = pool
        self._lock = threading.Lock()

    def replace(
        self, port: bridge.Port, index: int, udf: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> NodePlan:
        if self._reporter.machine.is_own_thread():
            raise self._reporter.error("runtime.deadlock", None, None)
        name = self.prepared.plan.nodes[index].name
        if any(call.node == index and call.kind != "plain" for call in self.prepared.plan.calls):
            raise self._refusal(name)
        with self._lock:
            revised = revise(self.prepared, name, udf, args, kwargs)
            pinned = self._pool.pins.pin_revision(self.prepared.plan, revised.plan, index)
            self._swap(port, index, revised._replace(plan=pinned))
            return self.prepared.plan.nodes[index]

    def _refusal(self, name: str) -> DflowError:
        message = f"{name} cannot be replaced: it is a source, a Queue function or a built-in node"
        hint = "those have no place between two transactions; start another run"
        return DflowError("misconfig.graph_shape", message, node=name, hint=hint)

    def _swap(self, port: bridge.Port, index: int, revised: Prepared) -> None:
        plan = revised.plan
        machine, pool, node = self._reporter.machine, self._pool, plan.nodes[index]
        pickled = pool.pickler.pickle(revised, [[index]])[0] if node.is_remote else None
        description = Description(plan, self._settings, pool.packer, only=index)
        executors = None
        try:
            code = machine.begin_replacement(index, description)
            if code == "misconfig.graph_shape":
                raise self._refusal(node.name)
            if code != "ok":
                raise self._reporter.error(code, port.failure(), None)
            if pickled is not None:
                executors = pool.launch_replacement(machine, plan, index, description, pickled)
            port.await_replacement()
        except Exception:
            # Another thread may have closed the run under any of those steps.
            if machine.run_stats().is_stopping:
                raise self._reporter.error("runtime.closed", port.failure(), None) from None
            raise
        finally:
            if has_succeeded := machine.end_replacement():
                self.prepared = revised
                self._reporter.explainer.note_replacement(Layout(plan))
            if executors is not None:
                pool.finish_replacement(index, executors, has_succeeded)
