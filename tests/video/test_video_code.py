"""The C++ of the video nodes is warning-free, and clean under the sanitizers."""

import pytest
from support.commands import dflowc, execute, succeed
from support.helpers import ROOT, write
from support.video import decode, free_port, make_clip

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(300)]


def test_it_compiles_without_a_warning():
    flags = execute("pkg-config", "--cflags", "gstreamer-rtsp-server-1.0").stdout.replace("-I", "-isystem")
    strict = ("-std=c++17", "-fsyntax-only", "-Wall", "-Wextra", "-Wshadow", "-Wconversion", "-Werror")
    sources = (ROOT / "runtime_c/builtins/video").glob("*.cpp")
    succeed("c++", *strict, f"-I{ROOT}/runtime_c/include", *flags.split(), *sources)


def test_padded_and_shared_frames_pass_under_the_sanitizers(tmp_path):
    make_clip(tmp_path / "even.mp4")
    source = f"""
        import dflowc as df

        @df.graph
        def copies():
            odd = "videotestsrc num-buffers=9 ! video/x-raw,width=61,height=47"
            df.video.file_sink(df.video.gst_source(odd), "odd.mkv", 25)
            df.video.file_sink(df.video.source("even.mp4"), "copies/{{stem}}.mp4")
            df.video.gst_source(odd, format="NV12")
            df.video.source("even.mp4", size=(18, 34), fps=10)
            df.video.source("even.mp4", size=(18, 34), format="NV12")
            df.video.file_sink(frame := df.video.source("even.mp4"), "even.webm", 25)
            df.video.rtsp_sink(frame, {free_port()}, 25)
    """
    built = dflowc("build", write(tmp_path / "copies.py", source), "--sanitize", cwd=tmp_path, timeout=200)
    assert built.returncode == 0, built.stderr
    result = dflowc("run", "generated/copies", cwd=tmp_path)
    assert result.returncode == 0 and "Sanitizer" not in result.stderr, result.stderr
    assert (len(decode(tmp_path / "odd.mkv", 48, 62)), len(decode(tmp_path / "even.webm", 48, 64))) == (9, 25)
