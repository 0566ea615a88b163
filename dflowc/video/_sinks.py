"""`df.video.file_sink` and `df.video.rtsp_sink`."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from dflowc._udf import recorder as recording
from dflowc._udf.recorder import Stream
from dflowc.compiler import ir
from dflowc.compiler.specs import Spec
from dflowc.video._node import (
    PACKAGES,
    VideoCode,
    add_node,
    claim_file,
    is_integer,
    is_number,
    is_text,
    refuse,
    require,
)
from dflowc.video._passwords import Guarded

_PROC = ir.Proc(ir.CALL, (ir.Port("frame", Spec(np.uint8, "h w 3")),), ())
_TO_I420 = "videoconvert name=convert ! video/x-raw,format=I420"
# The encoder keeps a constant quality, and holds back no frame, so a viewer sees no delay.
_H264 = (
    "x264enc name=encoder speed-preset=veryfast tune=zerolatency pass=qual quantizer=21 vbv-buf-capacity=0"
)
# FFmpeg's name of the container for each suffix.
_CONTAINERS = {".mp4": "mp4", ".mkv": "matroska", ".webm": "webm"}
_FFMPEG = ("libavformat", "libavcodec", "libswscale", "libavutil")
# As a byte stream, each key frame begins with its parameter sets. The payloader's own config-interval would put
# them between its slices too, where FFmpeg takes them for the end of the frame.
_TO_RTP = "video/x-h264,stream-format=byte-stream ! rtph264pay name=pay0 pt=96"
_TEST_FRAMES = "videotestsrc num-buffers=30"


def _check_fps(node: str, fps: Any) -> float:
    require(is_number(fps, 0.01, 1000), node, "fps", fps, "frames a second, from 0.01 to 1000")
    return float(fps)


def file_sink(stream: Stream, path: str | os.PathLike[str], fps: float | None = None, **options: Any) -> None:
    """Writes frames to a video file, which is finished when the run closes.

    Args:
        stream: The frames, as `uint8[h w 3]` RGB.
        path: An .mp4, .mkv or .webm file. With `{stem}` in it, each clip gets a file of its own, which is named
            after its `attributes["source"]` and finished at its EOS.
        fps: A fixed rate for the frames. None keeps their own times.
        options: The node's options, such as `name`.
    """
    node = "file_sink"
    text = os.fsdecode(path) if isinstance(path, os.PathLike) else path
    is_known = is_text(text) and Path(text).suffix.lower() in _CONTAINERS
    require(is_known, node, "path", path, f"a path that ends in {', '.join(_CONTAINERS)}")
    if options.get("restarts"):
        raise refuse(node, "it can have no restarts, since each would overwrite its file")
    target = Path(text).expanduser()
    claim_file(node, str(target))
    recorder = recording.active.get()
    codes = [each.code for each in recorder.nodes.values()] if recorder else []
    add_node(
        VideoCode(node, "file_sink.cpp", "FileSink", _PROC, _FFMPEG),
        [stream],
        options,
        Guarded(("",)),
        Guarded((str(target),)),
        [],
        format=_CONTAINERS[target.suffix.lower()],
        fps=0.0 if fps is None else _check_fps(node, fps),
        frames_nodes=sum(isinstance(code, VideoCode) and code.name == "video_frames" for code in codes),
    )


def files_written(module: ir.Module) -> dict[Path, str]:
    """The files that the module's sinks write, each with its node's name. It reads the IR, so it works for a bundle too."""
    sinks = {udf.id for udf in module.udfs if udf.name == f"{ir.VIDEO_PREFIX}FileSink"}
    nodes = (node for graph in module.graphs for node in graph.nodes if node.udf in sinks)
    locations: dict[str, Any] = {node.name: dict(node.attributes)["location"] for node in nodes}
    return {Path(*pieces): name for name, pieces in locations.items()}


def rtsp_sink(
    stream: Stream, port: int, fps: float, host: str = "127.0.0.1", path: str = "/stream", **options: Any
) -> None:
    """Serves frames as H.264 at rtsp://host:port/path, to any number of clients, and waits for none.

    Args:
        stream: The frames, as `uint8[h w 3]` RGB.
        port: The TCP port to listen on.
        fps: The rate that the stream declares.
        host: The address to listen on. The default serves only this machine.
        path: The path of the URL.
        options: The node's options, such as `name`.
    """
    node = "rtsp_sink"
    require(is_integer(port, 1, 65535), node, "port", port, "from 1 to 65535")
    require(is_text(host), node, "host", host, "an address of this machine")
    is_path = isinstance(path, str) and re.fullmatch(r"(/[\w.~-]+)+", path, re.ASCII) is not None
    require(is_path, node, "path", path, 'like "/stream", of letters, digits and -._~')
    fps = _check_fps(node, fps)
    # A new client sees nothing until the next key frame.
    encoding = f"{_TO_I420} ! {_H264} key-int-max={max(round(fps), 1)} ! {_TO_RTP}"
    add_node(
        VideoCode(
            node, "rtsp_sink.cpp", "RtspSink", _PROC, (*PACKAGES, "gstreamer-rtsp-server-1.0", "gio-2.0")
        ),
        [stream],
        options,
        Guarded((f"appsrc name=frames format=time is-live=true do-timestamp=true ! {encoding}",)),
        Guarded((f"rtsp://{f'[{host}]' if ':' in host else host}:{port}{path}",)),
        f"{_TEST_FRAMES} ! {encoding} ! fakesink".split(),
        fps=fps,
        host=host,
        port=int(port),
        path=path,
    )
