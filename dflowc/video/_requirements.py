"""What the video nodes need of the system, for `dflowc doctor`."""

import shutil
import subprocess

# The libraries, by the Debian package that has them.
_LIBRARIES = {
    **{
        f"{name}-dev": (name,)
        for name in ("libavformat", "libavcodec", "libavfilter", "libavutil", "libswscale")
    },
    "libgstreamer-plugins-base1.0-dev": ("gstreamer-app-1.0", "gstreamer-video-1.0"),
    "libgstrtspserver-1.0-dev": ("gstreamer-rtsp-server-1.0",),
}
_ELEMENTS = {
    "gstreamer1.0-plugins-base": ("appsink", "appsrc", "decodebin", "videoconvert", "videoscale"),
    "gstreamer1.0-plugins-good": (
        *("souphttpsrc", "rtspsrc", "v4l2src", "videoflip", "qtdemux", "matroskademux"),
        *("rtph264pay", "rtph264depay", "rtph265depay"),
    ),
    "gstreamer1.0-plugins-bad": ("h264parse", "h265parse"),
    "gstreamer1.0-plugins-ugly": ("x264enc",),
    "gstreamer1.0-libav": ("avdec_h264", "avdec_h265"),
}


def _lacking(program: str, package: str, wanted: dict[str, tuple[str, ...]]) -> dict[str, list[str]]:
    if shutil.which(program) is None:
        return {package: [f"{program}, without which the rest cannot be looked for"]}
    absent = {
        owner: [
            name
            for name in names
            if subprocess.run([program, "--exists", name], capture_output=True).returncode
        ]
        for owner, names in wanted.items()
    }
    return {owner: names for owner, names in absent.items() if names}


def find_missing() -> dict[str, list[str]]:
    """What is missing, by the Debian package that would install it."""
    libraries = _lacking("pkg-config", "pkg-config", _LIBRARIES)
    return libraries | _lacking("gst-inspect-1.0", "gstreamer1.0-tools", _ELEMENTS)
