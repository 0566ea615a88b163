"""What `df.video` does before anything is built, and so without GStreamer."""

import numpy as np
import pytest
from support.cli import dflowc_here
from support.commands import dflowc
from support.helpers import raises, write

import dflowc as df
from dflowc.video._passwords import guard_launch, guard_url


def test_describe_shows_the_launch_strings_and_no_path_is_part_of_one():
    url = "http://host.invalid/a!b.mp4"
    graph = df.graph(lambda: df.video.file_sink(df.video.source(url), "a ! b.WEBM"))
    lines = [line.strip() for line in graph.describe().splitlines()]
    assert lines[1].startswith("video_source() -> uint8[h w 3]") and lines[2] == url
    assert lines[3].startswith("souphttpsrc name=source") and "a!b" not in lines[3]
    assert "FFmpeg" in lines[4] and lines[5] == "a ! b.WEBM"


@pytest.mark.parametrize(
    ("uri", "element", "location"),
    [
        (2, "v4l2src", "/dev/video2"),
        ("/dev/video0", "v4l2src", "/dev/video0"),
        ("v4l2:///dev/cam", "v4l2src", "/dev/cam"),
        ("RTSP://camera.invalid/x", "rtspsrc", "rtsp://camera.invalid/x"),
        ("https://host.invalid/a@b.mp4", "souphttpsrc", "https://host.invalid/a@b.mp4"),
        (" rtsp://me:pw@camera.invalid/x\r\n", "rtspsrc", "rtsp://me:***@camera.invalid/x"),
    ],
)
def test_the_uri_chooses_the_source(uri, element, location):
    lines = df.graph(lambda: df.video.source(uri)).describe().splitlines()
    assert (lines[2].strip(), lines[3].split()[0]) == (location, element)


def test_a_file_url_is_a_path():
    lines = df.graph(lambda: df.video.source("file:///a%20b/c.mp4")).describe().splitlines()
    assert "FFmpeg" in lines[1] and lines[2].strip() == "/a b/c.mp4"


@pytest.mark.parametrize(
    ("guard", "text", "shown", "passwords"),
    [
        (guard_url, "rtsp://me:s3cret@h/x", "rtsp://me:***@h/x", ("s3cret",)),
        (guard_url, "rtsp://me:p@s/s #1%@h:554/x", "rtsp://me:***@h:554/x", ("p%40s%2Fs%20%231%25",)),
        (guard_url, "rtsp://me:a%40b@h", "rtsp://me:***@h", ("a%40b",)),
        (
            guard_url,
            "http://h/v?user=me&PWD=x1&n=2&api_key=k",
            "http://h/v?user=me&PWD=***&n=2&api_key=***",
            ("x1", "k"),
        ),
        (guard_url, "rtsp://me@a.invalid:pw@h/x", "rtsp://me%40a.invalid:***@h/x", ("pw",)),
        (guard_url, "rtsp://me:p/w?#@h/x", "rtsp://me:***@h/x", ("p%2Fw%3F%23",)),
        (guard_url, "rtsp://me:p@w@h/x", "rtsp://me:***@h/x", ("p%40w",)),
        (guard_url, "rtsp://me:@p/w@127.0.0.1/x", "rtsp://me:***@127.0.0.1/x", ("%40p%2Fw",)),
        (guard_url, "rtsp://me:1234@h/x", "rtsp://me:***@h/x", ("1234",)),
        (guard_url, "rtsp://me:@h/x", "rtsp://me:@h/x", ()),
        (guard_url, "rtsp://h:554/password=p@ss&n=1", "rtsp://h:554/password=***&n=1", ("p@ss",)),
        (guard_url, "http://h:80/?src=rtsp://me:pw@c/x", "http://h:80/?src=rtsp://me:***@c/x", ("pw",)),
        (
            guard_launch,
            'a location="rtsp://u:p w@h" ! b c=d@e',
            'a location="rtsp://u:***@h" ! b c=d@e',
            ("p%20w",),
        ),
        (guard_launch, "a uri=http://h:80/x ! b text=c@d", "a uri=http://h:80/x ! b text=c@d", ()),
        (guard_url, "http://[::1]:80/clip@2x.mp4", "http://[::1]:80/clip@2x.mp4", ()),
        (
            guard_url,
            "http://h/v?accessToken=a&apikey=b&sig=c",
            "http://h/v?accessToken=***&apikey=***&sig=***",
            ("a", "b", "c"),
        ),
        (guard_url, "rtsp://me@h/monkey=1", "rtsp://me@h/monkey=1", ()),
        (
            guard_launch,
            'rtspsrc user-pw="a b" location=rtsp://u:p@h ! x',
            'rtspsrc user-pw="***" location=rtsp://u:***@h ! x',
            ("a b", "p"),
        ),
    ],
)
def test_passwords_are_found(guard, text, shown, passwords):
    assert (str(guard(text)), guard(text).passwords) == (shown, passwords)


@pytest.mark.parametrize(
    "url",
    [
        "rtsp://me:123/hunter2@127.0.0.1/x",
        "rtsp://me:123?a=hunter2@h.invalid/x",
        "rtsp://me:p@ss.invalid/hunter2@127.0.0.1/x",
        "rtsp://me:p@ss/hunter2@h.invalid/x",
        "rtsp://me:@/hunter2@h.invalid/x",
        "http://me:hunter2@localhost/clip@2x.invalid",
        "http://me:hunter2@localhost/v?to=a@127.0.0.1",
    ],
)
def test_a_url_that_can_be_read_in_two_ways_is_refused_and_not_shown(url):
    for wiring in (lambda: df.video.source(url), lambda: df.video.gst_source(f"rtspsrc location={url} ! x")):
        with raises("misconfig.option", "%2F", "%40") as caught:
            df.graph(wiring).describe()
        assert "hunter2" not in repr(caught.value.report)


def test_no_password_is_in_a_description_a_picture_or_a_generated_file(tmp_path):
    source = write(
        tmp_path / "cameras.py",
        """
        import dflowc as df

        @df.graph
        def cameras(*, url):
            return df.video.source(url), df.video.gst_source(f"rtspsrc location={url} ! decodebin")
        """,
    )
    setting = ("--set", "url=rtsp://me:hunter2@camera.invalid/x")
    texts = [
        dflowc_here("show", source, *setting).stdout,
        dflowc_here("show", source, "--format", "dot", *setting).stdout,
    ]
    assert dflowc_here("build", source, "--emit-only", "-o", tmp_path / "out", *setting).returncode == 0
    texts += [path.read_text() for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert texts[0].count("rtsp://me:***@camera.invalid/x") == 2 and "hunter2" not in "".join(texts)


@pytest.mark.parametrize(
    ("wiring", "code", "fragment"),
    [
        (lambda x: df.video.source(""), "misconfig.option", "uri must be"),
        (lambda x: df.video.source("ftp://h/x"), "misconfig.option", "gst_source"),
        (lambda x: df.video.source("a.mp4", format="BGR"), "misconfig.option", "NV12"),
        (lambda x: df.video.source("a.mp4", reconnect=True), "misconfig.option", "is a file"),
        (lambda x: df.video.source("a.mp4", replicas=2), "misconfig.option", "no replicas="),
        (lambda x: df.video.source(0, timeout=0), "misconfig.option", "timeout"),
        (lambda x: df.video.source(0, attributes={"a": 1}), "misconfig.option", "str to str"),
        (lambda x: df.video.gst_source(" "), "misconfig.option", "launch"),
        (lambda x: df.video.file_sink(x, "a.avi", 25), "misconfig.option", ".mp4, .mkv, .webm"),
        (lambda x: df.video.file_sink(x, "a.mp4", 0.001), "misconfig.option", "from 0.01"),
        (lambda x: df.video.file_sink(x, "a.mp4", 0), "misconfig.option", "fps"),
        (lambda x: df.video.file_sink("a.mp4", "b.mp4", 25), "misconfig.graph_shape", "stream of frames"),
        (lambda x: df.video.rtsp_sink(x, 0, 25), "misconfig.option", "port"),
        (lambda x: df.video.rtsp_sink(x, 8554, 25, path="a b"), "misconfig.option", "path"),
        (
            lambda x: df.video.file_sink(df.video.source("a.mp4", format="NV12"), "b.mp4", 25),
            "misconfig.type",
            "h w 3",
        ),
    ],
)
def test_what_is_wrong_is_refused_before_anything_is_built(wiring, code, fragment):
    with raises(code, fragment):
        df.graph(wiring).start()


def test_a_sink_may_not_overwrite_a_file_that_its_graph_reads_or_writes(tmp_path):
    clip, link = write(tmp_path / "a.mp4", "frames"), tmp_path / "link.mp4"
    link.symlink_to(clip)
    with raises("misconfig.option", "video_source reads", "link.mp4"):
        df.graph(lambda: df.video.file_sink(df.video.source(clip), link, 25)).start()
    with raises("misconfig.option", "file_sink writes"):
        df.graph(lambda x: df.video.file_sink(x, clip, 25) or df.video.source(clip)).start()
    new = tmp_path / "new.mp4"
    with raises("misconfig.option", "file_sink writes"):
        df.graph(lambda x: df.video.file_sink(x, new, 25) or df.video.file_sink(x, new, 25)).start()
    assert df.graph(lambda: (df.video.source(clip), df.video.source(clip))).validate().ok


def test_a_native_function_takes_its_types_from_a_source():
    halve = df.pyflow(lambda frame: frame.astype(np.float32) / 2, native=True)
    assert df.graph(lambda: df.video.file_sink(df.video.source("a.mp4"), "b.mp4", 25)).validate().ok
    assert (
        not df.graph(lambda: df.video.file_sink(halve(df.video.source("a.mp4")), "b.mp4", 25)).validate().ok
    )


def test_without_the_libraries_the_start_and_the_doctor_say_what_is_missing(tmp_path):
    source = write(
        tmp_path / "clip.py", "import dflowc as df\nclip = df.graph(lambda: df.video.source('a.mp4'))"
    )
    hidden = {"PKG_CONFIG_LIBDIR": str(tmp_path), "PKG_CONFIG_PATH": "", "DFLOWC_CACHE_DIR": str(tmp_path)}
    failed = dflowc("run", source, env=hidden).stderr
    assert "build.plugin_missing: video_source needs FFmpeg's development files" in failed
    doctor = dflowc("doctor", env=hidden)
    assert doctor.returncode == 0 and "absent  video" in doctor.stdout and "apt install" in doctor.stdout
