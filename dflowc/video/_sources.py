"""`df.video.source`, `df.video.frames` and `df.video.gst_source`."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

import numpy as np

from dflowc._binding.meta import STREAM_IDS, is_stream_id
from dflowc._udf.context import context
from dflowc._udf.python import pyflow
from dflowc._udf.recorder import Stream, wiring_error
from dflowc.compiler import ir
from dflowc.compiler.specs import Spec
from dflowc.video._node import (
    VideoCode,
    add_node,
    claim_file,
    is_integer,
    is_number,
    is_text,
    refuse,
    require,
    with_property,
)
from dflowc.video._passwords import Guarded, guard_launch, guard_url

_SPECS = {"RGB": Spec(np.uint8, "h w 3"), "NV12": Spec(np.uint8, "rows w")}
_FFMPEG = ("libavformat", "libavcodec", "libavfilter", "libavutil")
_LONGEST_SIDE = 16384
# Sound is not decoded.
_DECODE = "decodebin name=decoder caps=video/x-raw(ANY) expose-all-streams=false"
_NOTHING = Guarded(("",))


class _Origin(NamedTuple):
    kind: str
    element: str
    property: str
    location: Guarded


def _expand_home(path: str) -> str:
    # Path.expanduser() would raise for a file that is named like "~clip.mp4".
    return str(Path(os.path.expanduser(path)))  # noqa: PTH111


def _origin(node: str, uri: Any, transport: str) -> _Origin:
    if isinstance(uri, int) and not isinstance(uri, bool) and uri >= 0:
        uri = f"/dev/video{uri}"
    text = os.fsdecode(uri) if isinstance(uri, os.PathLike) else uri
    # The message shows only the type, since the value may hold a password.
    require(is_text(text), node, "uri", type(uri), "a path, a URL or the number of a camera")
    match = re.match(r"([A-Za-z][\w+.-]*)://(.*)", text.strip(), re.DOTALL) if isinstance(uri, str) else None
    scheme, rest = (match[1].lower(), match[2]) if match else ("", text)
    if scheme in ("rtsp", "rtsps"):
        element = f"rtspsrc name=source protocols={transport} latency=100 ! application/x-rtp,media=video"
        return _Origin("rtsp", element, "location", guard_url(f"{scheme}://{rest}"))
    if scheme in ("http", "https"):
        return _Origin(
            "http", "souphttpsrc name=source retries=0", "location", guard_url(f"{scheme}://{rest}")
        )
    if scheme == "v4l2" or (not scheme and text.startswith(("/dev/video", "/dev/v4l/"))):
        return _Origin("camera", "v4l2src name=source", "device", Guarded((rest,)))
    if scheme not in ("", "file"):
        raise refuse(
            node, f"it cannot read {scheme}://", "df.video.gst_source takes any of GStreamer's sources"
        )
    path = os.fsdecode(unquote_to_bytes(rest.removeprefix("localhost"))) if scheme else _expand_home(text)
    return _Origin("file", "", "", Guarded((path,)))


class _Output(NamedTuple):
    """What the frames are to be. A height, width or fps of 0 keeps the stream's own."""

    format: str
    height: int
    width: int
    fps: float

    def port(self) -> ir.Port:
        return ir.Port(spec=_SPECS[self.format])


def _check_output(node: str, format: Any, size: Any, fps: Any) -> _Output:
    require(isinstance(format, str) and format in _SPECS, node, "format", format, '"RGB" or "NV12"')
    is_pair = isinstance(size, tuple | list) and len(size) == 2
    is_size = is_pair and all(is_integer(side, 1, _LONGEST_SIDE) for side in size)
    require(size is None or is_size, node, "size", size, f"(height, width), each from 1 to {_LONGEST_SIDE}")
    require(
        fps is None or is_number(fps, 1e-6, 1000), node, "fps", fps, "frames a second, above 0 and up to 1000"
    )
    height, width = size or (0, 0)
    return _Output(format, int(height), int(width), float(fps or 0))


def _ending(output: _Output, is_upright: bool, realtime: bool) -> tuple[str, str]:
    """What converts the frames, and the sink that takes them."""
    convert, caps = "videoconvert name=convert", f"video/x-raw,format={output.format}"
    scale = ["videoscale name=dflowc_scale method=catrom add-borders=false"] if output.height else []
    sized = f"{caps},width={output.width},height={output.height}" if output.height else caps
    if is_upright:
        steps = [convert, caps, "videoflip name=turn video-direction=auto", *scale, sized]
    else:
        # Scaling first leaves fewer pixels to convert.
        steps = [*scale, convert, sized]
    sink = f"appsink name=frames max-buffers=4 enable-last-sample=false sync={str(realtime).lower()}"
    return f" ! {' ! '.join(steps)} ! ", sink


def _add_source(
    node: str,
    launch: Guarded,
    origin: _Origin,
    output: _Output,
    realtime: bool,
    reconnect: bool,
    timeout: float | None,
    stream_id: int | str | None,
    attributes: Mapping[str, str] | None,
    options: dict[str, Any],
) -> Stream:
    for name, flag in (("realtime", realtime), ("reconnect", reconnect)):
        require(isinstance(flag, bool), node, name, flag, "True or False")
    require(
        timeout is None or is_number(timeout, 1e-3, 1e9), node, "timeout", timeout, "None or seconds above 0"
    )
    require(stream_id is None or is_stream_id(stream_id), node, "stream_id", stream_id, STREAM_IDS)
    is_texts = isinstance(attributes, Mapping) and all(
        isinstance(each, str) for pair in attributes.items() for each in pair
    )
    require(attributes is None or is_texts, node, "attributes", attributes, "a dict of str to str")

    proc = ir.Proc(ir.CALL, (), (output.port(),))
    settings: dict[str, Any] = {
        **output._asdict(),
        "attributes": json.dumps({"source": str(origin.location) or str(launch), **(attributes or {})}),
    }
    if isinstance(stream_id, str):
        settings["stream_name"] = stream_id
    elif stream_id is not None:
        settings["stream_id"] = int(stream_id)
    if origin.kind == "file":
        code = VideoCode(node, "file_source.cpp", "FileSource", proc, _FFMPEG)
        command = []
        settings |= {"realtime": realtime}
    else:
        code = VideoCode(node, "source.cpp", "Source", proc)
        conversion, sink = _ending(output, origin.kind == "http", realtime)
        shown = f"{launch}{conversion}fakesink"
        command = (
            with_property(shown, "source", origin.property, str(origin.location))
            if origin.property
            else shown.split()
        )
        launch = launch.then(conversion + sink)
        settings |= {"property": origin.property, "timeout": float(timeout or 0), "reconnect": reconnect}
    stream: Stream = add_node(code, [], options, launch, origin.location, command, **settings)
    return stream


def source(
    uri: str | os.PathLike[str] | int,
    *,
    format: str = "RGB",
    size: tuple[int, int] | None = None,
    fps: float | None = None,
    realtime: bool = False,
    reconnect: bool = False,
    timeout: float | None = 10.0,
    transport: str = "tcp",
    stream_id: int | str | None = None,
    attributes: Mapping[str, str] | None = None,
    **options: Any,
) -> Stream:
    """The frames of a file, an HTTP or RTSP URL, or a V4L2 camera, one transaction each.

    Args:
        uri: A path, a URL, or the number of a camera.
        format: "RGB" or "NV12".
        size: The `(height, width)` to scale the frames to. None keeps their own.
        fps: The rate at which to take frames. None takes them all.
        realtime: Gives the frames no faster than they would play.
        reconnect: Opens a stream again when it fails or ends; its next frame has `df.Flag.SEG`. Not for files.
        timeout: How many seconds a stream may be silent before it counts as lost. Not for files.
        transport: "tcp" or "udp", for RTSP.
        stream_id: The `stream_id` of each frame. By default, the index of the source.
        attributes: Set on each frame, beside "source".
        options: The node's options, such as `name`.
    """
    node = "video_source"
    require(transport in ("tcp", "udp"), node, "transport", transport, '"tcp" or "udp"')
    origin = _origin(node, uri, transport)
    if origin.kind == "file" and reconnect:
        raise refuse(node, "reconnect is for cameras and URLs, and this is a file")
    if origin.kind == "file":
        claim_file(node, str(origin.location))
    launch = _NOTHING if origin.kind == "file" else Guarded((f"{origin.element} ! {_DECODE}",))
    output = _check_output(node, format, size, fps)
    return _add_source(
        node, launch, origin, output, realtime, reconnect, timeout, stream_id, attributes, options
    )


@pyflow
def video_path(path: Any) -> bytes:
    """What the C++ node of `frames` takes, since it cannot read a Python object: a path, a zero, and JSON."""
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise TypeError(f"df.video.frames takes paths, as str or Path, not {path!r:.80}")
    text = os.fsdecode(path)
    attributes = json.dumps({**context().attributes, "source": text})
    return os.fsencode(_expand_home(text)) + b"\0" + attributes.encode()


def frames(
    paths: Stream,
    *,
    format: str = "RGB",
    size: tuple[int, int] | None = None,
    fps: float | None = None,
    **options: Any,
) -> Stream:
    """The frames of each file in a stream of paths, as the items of that path's transaction.

    Each has its time in the file and the path as `attributes["source"]`, and a file's last has `df.Flag.EOS`.
    `paths` is a stream of str or Path. `format`, `size`, `fps` and `options` are as for `source`.
    """
    node = "video_frames"
    if not isinstance(paths, Stream):
        raise wiring_error(f"{node} takes a stream of paths", "df.video.source takes one path", node)
    output = _check_output(node, format, size, fps)
    proc = ir.Proc(ir.CALL, (ir.Port("path"),), (output.port(),), is_generator=True)
    code = VideoCode(node, "file_source.cpp", "Frames", proc, _FFMPEG)
    stream: Stream = add_node(code, [video_path(paths)], options, _NOTHING, _NOTHING, [], **output._asdict())
    return stream


def gst_source(
    launch: str,
    *,
    format: str = "RGB",
    size: tuple[int, int] | None = None,
    fps: float | None = None,
    realtime: bool = False,
    reconnect: bool = False,
    timeout: float | None = None,
    stream_id: int | str | None = None,
    attributes: Mapping[str, str] | None = None,
    **options: Any,
) -> Stream:
    """The frames of a GStreamer pipeline, one transaction each.

    `launch` is a gst-launch string that ends in raw video and has no sink. The other arguments are as for `source`.
    """
    node = "gst_source"
    require(is_text(launch), node, "launch", type(launch), "a launch string that is not empty")
    origin = _Origin("launch", "", "", _NOTHING)
    guarded = guard_launch(launch.strip())
    output = _check_output(node, format, size, fps)
    return _add_source(
        node, guarded, origin, output, realtime, reconnect, timeout, stream_id, attributes, options
    )
