"""Video in and out, on FFmpeg and GStreamer. Each function adds a C++ node to a graph, which is compiled on first use."""

from dflowc.video._sinks import file_sink, rtsp_sink
from dflowc.video._sources import frames, gst_source, source

__all__ = ["file_sink", "frames", "gst_source", "rtsp_sink", "source"]

for _function in (file_sink, frames, gst_source, rtsp_sink, source):
    _function.__module__ = __name__
