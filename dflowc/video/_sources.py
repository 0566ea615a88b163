"""`df.video.source` and `df.video.gst_source`."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

import numpy as np

from dflowc._graph.recorder import Stream
from dflowc._spec import Spec
from dflowc.compiler import ir
from dflowc.video._node import (
    VideoCode,
    add_node,
    claim_file,
    is_number,
    is_text,
    refuse,
    require,
    with_property,
)
from dflowc.video._passwords import Guarded, guard_launch, guard_url

_SPECS = {"RGB": Spec(np.uint8, "h w 3"), "NV12": Spec(np.uint8, "rows w")}
# Sound is not decoded.
_DECODE = "decodebin name=decoder caps=video/x-raw(ANY) expose-all-streams=false"
_NOTHING = Guarded(("",))


class _Origin(NamedTuple):
    kind: str
    element: str
    property: str
    location: Guarded


def _origin(node: str, uri: Any, transport: str) -> _Origin:
    if isinstance(uri, int) and not isinstance(uri, bool) and uri >= 0:
        uri = f"/dev/video{uri}"
    text = os.fsdecode(uri) if isinstance(uri, os.PathLike) else uri
    # Not shown, since it may hold a password.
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
    path = (
        os.fsdecode(unquote_to_bytes(rest.removeprefix("localhost")))
        if scheme
        else str(Path(text).expanduser())
    )
    return _Origin("file", "filesrc name=source", "location", Guarded((path,)))


def _ending(format: str, is_upright: bool, realtime: bool) -> tuple[str, str]:
    """What converts the frames, and the sink that takes them."""
    turn = " ! videoflip name=turn video-direction=auto" if is_upright else ""
    sink = f"appsink name=frames max-buffers=4 enable-last-sample=false sync={str(realtime).lower()}"
    return f" ! videoconvert name=convert ! video/x-raw,format={format}{turn} ! ", sink


def _add_source(
    node: str,
    launch: Guarded,
    origin: _Origin,
    format: str,
    realtime: bool,
    reconnect: bool,
    timeout: float | None,
    stream_id: int | None,
    attributes: Mapping[str, str] | None,
    options: dict[str, Any],
) -> Stream:
    require(isinstance(format, str) and format in _SPECS, node, "format", format, '"RGB" or "NV12"')
    for name, flag in (("realtime", realtime), ("reconnect", reconnect)):
        require(isinstance(flag, bool), node, name, flag, "True or False")
    require(
        timeout is None or is_number(timeout, 1e-3, 1e9), node, "timeout", timeout, "None or seconds above 0"
    )
    is_id = isinstance(stream_id, int | np.integer) and -(2**63) <= stream_id < 2**63
    require(stream_id is None or is_id, node, "stream_id", stream_id, "a 64-bit int")
    is_texts = isinstance(attributes, Mapping) and all(
        isinstance(each, str) for pair in attributes.items() for each in pair
    )
    require(attributes is None or is_texts, node, "attributes", attributes, "a dict of str to str")

    conversion, sink = _ending(format, origin.kind in ("file", "http"), realtime)
    shown = f"{launch}{conversion}fakesink"
    command = (
        with_property(shown, "source", origin.property, str(origin.location))
        if origin.property
        else shown.split()
    )
    code = VideoCode(node, "source.cpp", "Source", ir.Proc(ir.CALL, (), (ir.Port(spec=_SPECS[format]),)))
    stream: Stream = add_node(
        code,
        [],
        options,
        launch.then(conversion + sink),
        origin.location,
        command,
        property=origin.property,
        attributes=json.dumps({"source": str(origin.location) or str(launch), **(attributes or {})}),
        timeout=float(timeout or 0),
        reconnect=reconnect,
        **({} if stream_id is None else {"stream_id": int(stream_id)}),
    )
    return stream


def source(
    uri: str | os.PathLike[str] | int,
    *,
    format: str = "RGB",
    realtime: bool = False,
    reconnect: bool = False,
    timeout: float | None = 10.0,
    transport: str = "tcp",
    stream_id: int | None = None,
    attributes: Mapping[str, str] | None = None,
    **options: Any,
) -> Stream:
    """The frames of a file, an HTTP or RTSP URL, or a V4L2 camera, one transaction each.

    `realtime` gives them no faster than they would play. With `reconnect`, a stream that fails or ends is opened
    again, and its next frame has `df.Flag.SEG`. `timeout` is how long one may be silent.
    """
    node = "video_source"
    require(transport in ("tcp", "udp"), node, "transport", transport, '"tcp" or "udp"')
    origin = _origin(node, uri, transport)
    if origin.kind == "file" and reconnect:
        raise refuse(node, "reconnect is for cameras and URLs, and this is a file")
    if origin.kind == "file":
        claim_file(node, str(origin.location))
    launch = Guarded((f"{origin.element} ! {_DECODE}",))
    timeout = None if origin.kind == "file" else timeout
    return _add_source(
        node, launch, origin, format, realtime, reconnect, timeout, stream_id, attributes, options
    )


def gst_source(
    launch: str,
    *,
    format: str = "RGB",
    realtime: bool = False,
    reconnect: bool = False,
    timeout: float | None = None,
    stream_id: int | None = None,
    attributes: Mapping[str, str] | None = None,
    **options: Any,
) -> Stream:
    """The frames of a gst-launch pipeline that ends in raw video and has no sink. The rest is as for `source`."""
    node = "gst_source"
    require(is_text(launch), node, "launch", type(launch), "a launch string that is not empty")
    origin = _Origin("launch", "", "", _NOTHING)
    guarded = guard_launch(launch.strip())
    return _add_source(
        node, guarded, origin, format, realtime, reconnect, timeout, stream_id, attributes, options
    )
