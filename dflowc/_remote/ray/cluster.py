"""The Ray cluster, and the actors that are placed on it."""

import functools
import importlib
import importlib.metadata
import os
import platform
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from dflowc._base.extras import require_extra
from dflowc.compiler.errors import DflowError, summarize

TIMEOUT_VARIABLE = "DFLOWC_RAY_TIMEOUT"
_PLACEMENT_SECONDS = 30.0
_SECONDS_BETWEEN_PROBES = 0.25
_PROBE_SECONDS = 1.0
# Ray takes these as arguments of their own.
_ARGUMENTS = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}

_connecting = threading.Lock()


def connect() -> None:
    """To the cluster that the user has connected to, or that RAY_ADDRESS names; or else to a new, local one."""
    address = os.environ.get("RAY_ADDRESS")
    if address == "local":
        address = None
    with _connecting:
        if not address and "ray" not in sys.modules:
            # In spite of its name, this is what keeps a cluster on loopback. Ray reads it as it is imported.
            os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        ray = require_extra("ray", "ray", 'placement="ray"')
        if importlib.import_module("ray.util.client").ray.is_connected() or (address or "").startswith(
            "ray://"
        ):
            hint = "run the program on a host of the cluster, for instance with `ray job submit`"
            raise DflowError(
                "misconfig.option", 'placement="ray" does not work through Ray Client', hint=hint
            )
        if ray.is_initialized():
            return
        timeout = placement_seconds()
        try:
            if address:
                _await_listener(address, timeout)
                ray.init(address)
            else:
                os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
                ray.init("local", include_dashboard=False)
        except Exception as error:
            what = f"reach the Ray cluster at {address}" if address else "start a local Ray cluster"
            raise DflowError("io.connection_failed", f"cannot {what}: {summarize(error)}") from error


@functools.cache
def close_before_shutdown(close_runs: Callable[[], None]) -> None:
    """Ray has no hook for it. A run that was left open would hang, and its next call would start a new cluster.

    It wraps the step with which `ray.shutdown` begins, since `from ray import shutdown` may have copied that itself.
    """
    from ray._private import worker

    disconnect = worker.disconnect

    @functools.wraps(disconnect)
    def close_and_disconnect(*args: Any, **kwargs: Any) -> None:
        close_runs()
        disconnect(*args, **kwargs)

    worker.disconnect = close_and_disconnect


def _await_listener(address: str, seconds: float) -> None:
    """Ray itself would go on trying for a quarter of an hour."""
    host, _, port = address.rpartition(":")
    deadline = time.monotonic() + seconds
    while port.isdecimal() and "/" not in host:
        try:
            socket.create_connection(
                (host.strip("[]"), int(port)), max(deadline - time.monotonic(), 1)
            ).close()
            return
        except OSError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(_SECONDS_BETWEEN_PROBES)


def placement_seconds() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE)
    try:
        return float(text or _PLACEMENT_SECONDS)
    except ValueError:
        raise DflowError("misconfig.option", f"{TIMEOUT_VARIABLE} must be seconds, not {text!r}") from None


def _make_facts() -> Callable[[], dict[str, str]]:
    """An inner function is pickled by value, so a host without dflowc can still say so."""

    def facts() -> dict[str, str]:
        """What libraries, pickled code and records depend on."""
        version = next(
            (each.version for each in importlib.metadata.distributions(name="dflowc")), "not installed"
        )
        python = (
            f"{platform.python_implementation()} {sys.version_info[0]}.{sys.version_info[1]}{sys.abiflags}"
        )
        return {"architecture": platform.machine(), "Python": python, "dflowc": version}

    return facts


_facts = _make_facts()


def check_host(theirs: Mapping[str, str], host: str) -> None:
    for name, ours in _facts().items():
        if theirs[name] != ours:
            hint = "hosts must be alike in that; resources= chooses among them"
            raise DflowError(
                "misconfig.version",
                f"on the Ray host {host}, {name} is {theirs[name]}, and here {ours}",
                hint=hint,
            )


@functools.cache
def _actor_class() -> Any:
    import ray

    facts = _facts

    class Executor:
        _executor: Any = None

        def describe_host(self) -> tuple[dict[str, str], str, str, int]:
            node = ray.get_runtime_context().get_node_id()
            return facts(), f"{platform.node()} ({ray.util.get_node_ip_address()})", node, os.getpid()

        def set_up(self, *arguments: Any) -> Any:
            # The call is repeated if its reply was lost.
            if self._executor is None:
                self._executor = importlib.import_module("dflowc._remote.ray.remote_executor").RemoteExecutor(
                    *arguments
                )
            return self._executor.journal.path

        def clock(self) -> int:
            return time.monotonic_ns()

        # Ray repeats a call whose connection broke, perhaps after later ones. The executor restores their order.
        @ray.method(max_task_retries=-1)  # type: ignore[untyped-decorator]
        def deliver(self, batch: Any) -> None:
            self._executor.deliver(batch)

        @ray.method(max_task_retries=-1)  # type: ignore[untyped-decorator]
        def deliver_forwarded(self, batch: Any, piggybacked: Any, previous: int) -> None:
            self._executor.deliver_forwarded(batch, piggybacked, previous)

        # Not a generator: Ray can free an object whose reference is inside one of a generator's items.
        @ray.method(concurrency_group="reporting")  # type: ignore[untyped-decorator]
        def report(self, epoch: int, received: int) -> Any:
            return self._executor.report(epoch, received)

        def reconnect(self, epoch: int) -> None:
            self._executor.reconnect(epoch)

    return ray.remote(concurrency_groups={"reporting": 1}, enable_task_events=False)(Executor)


def actor_name(run: int, mailbox: int) -> str:
    return f"dflowc-{run:x}-{mailbox}"


def _living_hosts() -> dict[str, dict[str, float]]:
    """The resources of each, by its id."""
    import ray

    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def is_alive(host: str) -> bool:
    return host in _living_hosts()


def has_stopped(host: str) -> bool:
    """Whether Ray's daemon on the host is known to be gone. Ray's own health checks can take many seconds to say so."""
    import ray

    node = next((each for each in ray.nodes() if each["NodeID"] == host and each["Alive"]), None)
    if node is None:
        return True
    try:
        socket.create_connection(
            (node["NodeManagerAddress"], node["NodeManagerPort"]), _PROBE_SECONDS
        ).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def _hosts_with(resources: Mapping[str, float]) -> set[str]:
    hosts = _living_hosts().items()
    return {
        host for host, own in hosts if all(own.get(key, 0) >= amount for key, amount in resources.items())
    }


def _needs_host_with_cpus(resources: Mapping[str, float]) -> bool:
    """False where the user has chosen: with an amount of "CPU", even 0, or with a resource that few hosts have."""
    return resources.keys() <= {"memory"}


def _hosts_to_avoid(resources: Mapping[str, float], suspect: str | None) -> set[str]:
    """Those without CPUs, which is how a head is kept free of work, and the suspect: each if another host will do."""
    without_cpus = {host for host, own in _living_hosts().items() if not own.get("CPU")}
    fitting, avoided = _hosts_with(resources), set[str]()
    if _needs_host_with_cpus(resources) or ("CPU" not in resources and fitting - without_cpus):
        avoided |= without_cpus
    if suspect is not None and fitting - avoided - {suspect}:
        avoided.add(suspect)
    return avoided


def _as_literal(text: str) -> str:
    """Ray expands $NAME and ${NAME} in a variable, and has no escape. It then deletes each ${NAME} that is not set.

    One of those after each dollar sign keeps that from being read as a reference, and leaves the text as it was.
    """
    return text.replace("$", "$${DFLOWC_NEVER_SET}")


def create_actor(
    name: str, resources: Mapping[str, float], env: Mapping[str, str], suspect: str | None
) -> Any:
    """It ends with the driver. Without resources it reserves none, so any number fit.

    It avoids the `suspect` if it can: Ray goes on choosing a host that has gone, until it has noticed.
    """
    avoided = _hosts_to_avoid(resources, suspect)
    options = {argument: resources[key] for key, argument in _ARGUMENTS.items() if key in resources}
    # By Ray's default an actor needs a free CPU to start, and then gives it back. That could wait for ever beside
    # nodes that reserve CPUs, but it is what makes an autoscaler add the first worker.
    if not _needs_host_with_cpus(resources) or _hosts_with(resources) - avoided:
        options.setdefault("num_cpus", 0)
    return (
        _actor_class()
        .options(
            name=name,
            resources={key: amount for key, amount in resources.items() if key not in _ARGUMENTS} or None,
            runtime_env={"env_vars": {key: _as_literal(text) for key, text in env.items()}} if env else None,
            scheduling_strategy="SPREAD",
            label_selector={"ray.io/node-id": f"!in({','.join(sorted(avoided))})"} if avoided else None,
            **options,
        )
        .remote()
    )


def no_room(resources: Mapping[str, float], seconds: float) -> DflowError:
    import ray

    def show(amounts: Mapping[str, float]) -> str:
        return ", ".join(f"{key}={amounts.get(key, 0):g}" for key in resources)

    hosts = _living_hosts().values()
    most = {key: max((host.get(key, 0) for host in hosts), default=0) for key in resources}
    if _needs_host_with_cpus(resources) and not any(host.get("CPU") for host in hosts):
        why = 'no host has CPUs; resources={"CPU": 0} allows a host without any'
    elif not resources:
        why = "its actor did not start"
    elif _hosts_with(resources):
        why = f"it needs {show(resources)}, and the whole cluster has only {show(ray.available_resources())} free"
    else:
        why = f"it needs {show(resources)} on one host, and the most that any has is {show(most)}"
    hint = f"see `ray status`; if the cluster grows on demand, set {TIMEOUT_VARIABLE} to more seconds"
    return DflowError("misconfig.option", f"Ray did not place it within {seconds:g} s: {why}", hint=hint)
