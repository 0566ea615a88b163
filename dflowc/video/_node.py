"""What the video nodes share: their C++ code, their options, and the gst-launch line of their reports."""

import numbers
import os
import re
import shlex
from pathlib import Path
from typing import Any

from dflowc._udf import recorder as recording
from dflowc._udf.configured import check_options
from dflowc._udf.cpp import CppCode
from dflowc._udf.recorder import LiveArgument, Stream, wiring_error
from dflowc.compiler import ir
from dflowc.compiler.errors import DflowError
from dflowc.compiler.origins import PACKAGE
from dflowc.video._passwords import Guarded

PACKAGES = ("gstreamer-app-1.0", "gstreamer-video-1.0")
_OPTIONS = ("name", "queue_depth", "placement", "group", "restarts", "env", "resources")


class VideoCode(CppCode):
    def __init__(
        self, name: str, file: str, factory: str, proc: ir.Proc, packages: tuple[str, ...] = PACKAGES
    ) -> None:
        super().__init__(PACKAGE / "builtins" / "video" / file, name, packages)
        self.key = (name, proc)
        self.proc = proc
        self._factory = f"{ir.VIDEO_PREFIX}{factory}"

    def lower(self, udf_id: str, procs: tuple[ir.Proc, ...]) -> ir.Udf:
        return ir.CppUdf(udf_id, self._factory, procs, self._source, self._pkg_config)


def refuse(node: str, problem: str, hint: str | None = None) -> DflowError:
    return DflowError(
        "misconfig.option", f"{node}: {problem}, at {recording.user_location()}", node=node, hint=hint
    )


def require(holds: bool, node: str, name: str, value: Any, wanted: str) -> None:
    if not holds:
        raise refuse(node, f"{name} must be {wanted}, not {value!r:.80}")


def is_text(value: Any) -> bool:
    return isinstance(value, str) and value.strip() != "" and "\0" not in value


def is_number(value: Any, low: float, high: float) -> bool:
    # NaN and the infinities are outside any bounds.
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and low <= float(value) <= high


def is_integer(value: Any, low: int, high: int) -> bool:
    return isinstance(value, numbers.Integral) and is_number(value, low, high)


def with_property(launch: str, element: str, name: str, value: str) -> list[str]:
    """The words of a gst-launch line. That program puts a backslash before each space itself."""
    escaped = re.sub(r'(["\\])', r"\\\1", value)
    words = launch.split()
    words.insert(words.index(f"name={element}") + 1, f'{name}="{escaped}"')
    return words


def _is_same_file(one: str, other: str) -> bool:
    try:
        return Path(one).samefile(other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)


def claim_file(node: str, path: str) -> None:
    """Refuses a file that a sink would overwrite while another node of the graph uses it."""
    recorder = recording.active.get()
    for other in recorder.nodes.values() if recorder else ():
        if not isinstance(other.code, VideoCode) or "file_sink" not in (node, other.code.name):
            continue
        location: Any = dict(other.attributes)["location"]
        if location[0] and _is_same_file(location[0], path):
            use = "writes" if other.code.name == "file_sink" else "reads"
            raise refuse(node, f"{other.name} {use} {path} too", "give each sink a file of its own")


def add_node(
    code: VideoCode,
    streams: list[Any],
    options: dict[str, Any],
    launch: Guarded,
    location: Guarded,
    command: list[str],
    **attributes: ir.AttributeValue,
) -> Any:
    if (recorder := recording.active.get()) is None:
        raise wiring_error(f"{code.name} works only in a graph", "call it in a @df.graph function")
    if not all(isinstance(stream, Stream) for stream in streams):
        raise wiring_error(f"{code.name} takes a stream of frames first", node=code.name)
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise refuse(
            code.name,
            f"it takes no {unknown[0]}=",
            f"beside its own arguments, it takes {', '.join(_OPTIONS)}",
        )
    node = recorder.add_node(code, check_options(options, code.name))
    # "!" stays unquoted, which is easier to read. In double quotes, some shells would take it for a history search.
    line = " ".join(word if word == "!" else shlex.quote(word) for word in ("gst-launch-1.0", *command))
    attributes |= {"launch": launch.pieces, "location": location.pieces, "command": line if command else ""}
    node.attributes = tuple(sorted(attributes.items()))
    node.secrets = {"passwords": launch.passwords + location.passwords}
    return recording.as_result(recorder.add_call(node, code.proc, [LiveArgument(each) for each in streams]))
