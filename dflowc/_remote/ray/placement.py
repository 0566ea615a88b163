"""Chooses the hosts for actors, checks whether a host is alive, and says why an actor found no place."""

import socket
from collections.abc import Mapping
from typing import Any

import ray

from dflowc._remote.ray.cluster import TIMEOUT_VARIABLE
from dflowc.compiler.errors import DflowError

_PROBE_SECONDS = 1.0
# Ray takes these as arguments of their own.
_ARGUMENTS = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}


def actor_name(run: int, mailbox: int) -> str:
    return f"dflowc-{run:x}-{mailbox}"


def _living_hosts() -> dict[str, dict[str, float]]:
    """The resources of each living host, by its Ray node id."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def is_alive(host: str) -> bool:
    return host in _living_hosts()


def has_stopped(host: str) -> bool:
    """Whether Ray's daemon on the host is known to be gone. Ray's own health checks can take many seconds to say so."""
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
    """False if the user has chosen hosts, by an amount of "CPU" (even 0) or by a custom resource."""
    return resources.keys() <= {"memory"}


def _hosts_to_avoid(resources: Mapping[str, float], suspect: str | None) -> set[str]:
    """Hosts without CPUs, which is how users keep work off a head node, and the suspect; unless no other fits."""
    without_cpus = {host for host, own in _living_hosts().items() if not own.get("CPU")}
    fitting, avoided = _hosts_with(resources), set[str]()
    if _needs_host_with_cpus(resources) or ("CPU" not in resources and fitting - without_cpus):
        avoided |= without_cpus
    if suspect is not None and fitting - avoided - {suspect}:
        avoided.add(suspect)
    return avoided


def _as_literal(text: str) -> str:
    """Escapes `text`. Ray expands $NAME and ${NAME} in a variable, and has no escape syntax.

    It then deletes each ${NAME} that is not set, so one of those after each dollar sign leaves the text as it was.
    """
    return text.replace("$", "$${DFLOWC_NEVER_SET}")


def actor_options(
    name: str, resources: Mapping[str, float], env: Mapping[str, str], suspect: str | None
) -> dict[str, Any]:
    """Ray's options for an executor's actor. Without `resources` it reserves none, so any number of them fit.

    It avoids the host `suspect` if it can, because Ray keeps choosing a dead host until it notices the death.
    """
    avoided = _hosts_to_avoid(resources, suspect)
    options = {argument: resources[key] for key, argument in _ARGUMENTS.items() if key in resources}
    # By Ray's default an actor needs a free CPU to start, and then gives it back. That could wait for ever beside
    # nodes that reserve CPUs, but it is what makes an autoscaler add the first worker.
    if not _needs_host_with_cpus(resources) or _hosts_with(resources) - avoided:
        options.setdefault("num_cpus", 0)
    return {
        "name": name,
        "resources": {key: amount for key, amount in resources.items() if key not in _ARGUMENTS} or None,
        "runtime_env": {"env_vars": {key: _as_literal(text) for key, text in env.items()}} if env else None,
        "scheduling_strategy": "SPREAD",
        "label_selector": {"ray.io/node-id": f"!in({','.join(sorted(avoided))})"} if avoided else None,
        **options,
    }


def no_room(resources: Mapping[str, float], seconds: float) -> DflowError:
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
