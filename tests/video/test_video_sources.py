"""`df.video.source` and `gst_source`: files, HTTP and RTSP."""

import itertools
import logging
import os
import signal
import socket
import sys
import time

import numpy as np
import pytest
from support.commands import UNPRIVILEGED, dflowc, execute, succeed
from support.helpers import count_own, raises, resident_bytes, write
from support.udfs import PATIENCE, through
from support.video import (
    build_server,
    decode,
    ffmpeg,
    free_port,
    make_clip,
    reading,
    rtsp_camera,
    samples_of,
    web_server,
)

import dflowc as df

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    path = tmp_path_factory.mktemp("clips") / 'größe "1" ! \\ $x.MP4'
    return make_clip(path, "-pix_fmt", "yuv420p", "-movflags", "faststart")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    return build_server(tmp_path_factory.mktemp("server"))


@pytest.mark.parametrize("placement", ["thread", "process"])
@pytest.mark.parametrize("stream_id", [7, "tür"])
def test_a_file_gives_every_frame_with_its_time_and_the_last_is_flagged(clip, placement, stream_id):
    samples = samples_of(
        reading(clip, stream_id=stream_id, attributes={"room": "größe"}, placement=placement)
    )
    assert np.abs(np.int16([each.value for each in samples]) - decode(clip, 48, 64)).max() == 0
    times = [(each.start_time, each.end_time) for each in samples]
    assert np.allclose(times, [(number / 25, (number + 1) / 25) for number in range(25)])
    assert [each.flags for each in samples] == [0] * 24 + [df.Flag.EOS]
    assert [each.trans_id for each in samples] == list(range(1, 26))
    assert (samples[3].stream_id, samples[3].attributes) == (
        stream_id,
        {"source": str(clip), "room": "größe"},
    )
    assert samples[0].value.flags.writeable


@pytest.mark.parametrize(("height", "width"), [(1, 1), (17, 33), (18, 34), (16, 32)])
def test_rows_of_any_length_arrive_exactly(tmp_path, height, width):
    def encode(data, pixels, codec, name):
        options = f"-f rawvideo -pix_fmt {pixels} -s {width}x{height} -i - -c:v {codec}"
        ffmpeg(*options.split(), tmp_path / name, data=data)

    frames = np.random.default_rng(0).integers(0, 256, (3, height, width, 3), np.uint8)
    encode(frames.tobytes(), "rgb24", "png", "a.mov")
    assert np.array_equal(reading(tmp_path / "a.mov").run(), frames)

    rows, columns = height + height % 2, width + width % 2
    luma, chroma = frames[0, :, :, 0], np.resize(frames[1], (rows // 2, columns // 2, 2))
    planes = luma.tobytes() + chroma.transpose(2, 0, 1).tobytes()
    encode(planes, "yuv420p", "ffv1", "a.mkv")
    padded = np.pad(luma, ((0, height % 2), (0, width % 2)), "edge")
    assert np.array_equal(
        reading(tmp_path / "a.mkv", format="NV12").run(), [[*padded, *chroma.reshape(-1, columns)]]
    )


@pytest.mark.parametrize("format", ["RGB", "NV12"])
def test_frames_are_not_copied_and_may_be_kept_beyond_the_run(format):
    launch = "videotestsrc num-buffers=300 pattern=ball ! video/x-raw,format=I420,width=320,height=240"
    graph = df.graph(
        lambda: through(lambda frame: (frame, frame.copy()))(df.video.gst_source(launch, format=format))
    )
    with graph.start(queue_depth=2, memory_limit=100_000) as run:
        kept = [sample.value for sample in run]
    assert len(kept) == 300 and all(np.array_equal(*pair) for pair in kept)
    assert not np.array_equal(kept[0][0], kept[20][0])


@pytest.mark.parametrize("colorimetry", ["bt709", "bt601", "bt2020", "1:4:0:0", "1:3:5:1"])
def test_a_launch_string_gives_nv12_as_bt601_at_the_size_and_rate_that_are_asked_for(colorimetry):
    caps = f"video/x-raw,format=I420,width=64,height=48,framerate=30/1,colorimetry={colorimetry}"
    launch = f"videotestsrc num-buffers=30 pattern=solid-color foreground-color=0xff30b050 ! {caps}"

    def read(format):
        return samples_of(df.graph(lambda: df.video.gst_source(launch, format=format, size=(24, 16), fps=10)))

    rgb, nv12 = read("RGB"), read("NV12")
    assert np.abs(np.int16(rgb[0].value) - df.vision.nv12_to_rgb(nv12[0].value)).max() <= 4
    assert np.allclose([each.start_time for each in nv12], np.arange(10) / 10)
    assert rgb[0].value.shape == (24, 16, 3) and rgb[0].attributes["pixel_aspect_ratio"] == "2:1"


def test_a_live_frame_that_waited_for_a_slow_start_is_not_from_the_future():
    @df.pyflow
    class Slow:
        def __init__(self):
            time.sleep(0.5)

        def __call__(self, frame):
            return time.time()

    camera = "videotestsrc is-live=true ! video/x-raw,width=16,height=16,framerate=50/1"
    with df.graph(lambda: Slow()(df.video.gst_source(camera))).start() as run:
        samples = [run.pull(timeout=PATIENCE) for _ in range(40)]
    assert all(each.start_time < each.value + 0.02 for each in samples)


def test_realtime_gives_a_file_no_faster_than_it_plays(clip):
    began = time.monotonic()
    assert len(reading(clip, realtime=True).run()) == 25 and time.monotonic() - began >= 0.96


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "webm", "avi", "ts"])
def test_sound_that_is_longer_than_the_picture_is_passed_over(tmp_path, suffix):
    path = make_clip(tmp_path / f"a.{suffix}", "-f", "lavfi", "-i", "sine=duration=3", "-pix_fmt", "yuv420p")
    assert len(reading(path).run()) == 25


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.webm", "a.avi"])
def test_a_truncated_file_gives_what_it_has_and_then_fails(tmp_path, name):
    path = make_clip(
        tmp_path / name, "-pix_fmt", "yuv420p", "-movflags", "faststart", size="320x240", seconds=4
    )
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with reading(path).start() as run:
        frames = []
        with raises("codec.failed", name):
            frames.extend(iter(run.pull, None))
        assert 10 < len(frames) < 75 and run.pull() is None


def test_a_file_that_is_cut_before_its_first_frame_is_no_empty_video(clip, tmp_path):
    whole = clip.read_bytes()
    (tmp_path / "a.mp4").write_bytes(whole[: whole.index(b"mdat") + 100])
    with raises("codec.failed", f"of {len(whole)} bytes"):
        reading(tmp_path / "a.mp4").start()


def test_a_file_that_is_no_video_fails_the_start_with_a_command_that_does_the_same(tmp_path, clip):
    ffmpeg("-f", "lavfi", "-i", "sine=duration=1", tmp_path / "sound.m4a")
    contents = [b"", b"some text\n" * 50, (tmp_path / "sound.m4a").read_bytes()]
    path = tmp_path / clip.name
    for content in contents:
        path.write_bytes(content)
        with raises("codec.failed", clip.name, "cannot be read as video") as failed:
            reading(path).start()
        assert execute("sh", "-c", failed.value.report["command"]).returncode != 0
    path.write_bytes(clip.read_bytes())
    succeed("sh", "-c", failed.value.report["command"])


def test_a_demuxer_that_fails_at_once_is_heard_however_the_threads_race(tmp_path):
    late_index = make_clip(tmp_path / "a.mp4").read_bytes()
    (tmp_path / "a.mp4").write_bytes(late_index[: len(late_index) // 2])
    graph = df.graph(lambda: df.video.gst_source(f"filesrc location={tmp_path}/a.mp4 ! decodebin"))
    # On one core, the demuxer's thread often runs before decodebin goes on.
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        for _ in range(100):
            with raises("codec.failed", "error from qtdemux"):
                graph.start()
    finally:
        os.sched_setaffinity(0, cores)


@pytest.mark.parametrize(
    ("wiring", "code", "fragment"),
    [
        (lambda: df.video.source("none.mp4"), "io.file_not_found", "none.mp4"),
        (
            lambda: df.video.source("none.mp4", placement="process"),
            "io.file_not_found",
            "reproduce: ffmpeg",
        ),
        (lambda: df.video.source("/dev/video9999"), "io.file_not_found", "/dev/video9999"),
        (lambda: df.video.gst_source("nosuchsrc"), "build.plugin_missing", "nosuchsrc"),
        (lambda: df.video.gst_source("videotestsrc pattern=none"), "misconfig.option", "pattern"),
        (lambda: df.video.gst_source("audiotestsrc"), "misconfig.type", "link"),
        (
            lambda: df.video.gst_source(
                "videotestsrc ! video/x-raw,width=8 ! identity ! queue ! capssetter caps=video/x-raw,format=none"
            ),
            "misconfig.type",
            "format",
        ),
    ],
)
def test_each_cause_has_its_code(wiring, code, fragment):
    with raises(code, fragment):
        df.graph(wiring).start()


@pytest.mark.parametrize("scheme", ["rtsp", "http"])
def test_a_port_where_nothing_listens_fails_the_start(scheme):
    with raises("io.connection_failed", "error from source"):
        reading(f"{scheme}://127.0.0.1:{free_port()}/x").start()


def test_a_missing_decoder_and_a_barred_file_are_named(clip, tmp_path):
    (path := tmp_path / "a.mp4").write_bytes(clip.read_bytes())
    source = write(
        tmp_path / "a.py", f"import dflowc as df\ng = df.graph(lambda: df.video.source({str(path)!r}))"
    )
    with web_server(tmp_path) as address:
        remote = write(tmp_path / "b.py", source.read_text().replace(str(tmp_path), f"http://{address}"))
        said = dflowc("run", remote, env={"GST_PLUGIN_FEATURE_RANK": "avdec_h264:0,openh264dec:0"}).stderr
    assert "build.plugin_missing" in said and "H.264" in said
    path.chmod(0)
    assert (
        "io.permission_denied" in execute(*UNPRIVILEGED, sys.executable, "-m", "dflowc", "run", source).stderr
    )


def test_http(clip, tmp_path):
    (tmp_path / "a.mp4").write_bytes(clip.read_bytes())
    with web_server(tmp_path) as address:
        assert np.abs(np.int16(reading(f"http://{address}/a.mp4").run()) - reading(clip).run()).mean() < 6
        assert np.shape(reading(f"http://{address}/a.mp4", size=(20, 30), fps=5).run()) == (5, 20, 30, 3)
        with raises("io.file_not_found", "me:***@") as failed:
            reading(f"http://me:hunter2@{address}/b.mp4").start()
    assert "hunter2" not in str(failed.value.report)


def test_a_late_index_needs_a_server_that_takes_ranges(tmp_path):
    make_clip(tmp_path / "a.mov", "-c:v", "rawvideo", "-pix_fmt", "rgb24", size="640x480")
    with web_server(tmp_path) as address, raises("io.connection_failed", "hint: download the file"):
        reading(f"http://{address}/a.mov").start()


@pytest.mark.parametrize("codec", ["h264", "h265"])
def test_rtsp_frames_have_the_time_of_the_wall_clock(server, codec):
    port, before = free_port(), time.time()
    with rtsp_camera(server, port, codec=codec), reading(f"rtsp://127.0.0.1:{port}/live").start() as run:
        samples = [run.pull(timeout=PATIENCE) for _ in range(10)]
    assert samples[0].value.shape == (64, 96, 3) and np.allclose(samples[-1].value, (255, 0, 0), atol=8)
    assert before < samples[0].start_time < time.time()
    assert all(a.start_time < b.start_time for a, b in itertools.pairwise(samples))


def test_a_password_is_used_and_a_bundle_takes_it_from_the_environment(server, tmp_path, monkeypatch, caplog):
    port = free_port()
    with rtsp_camera(server, port, "me", "p@ss/w0rd"):
        with raises("io.permission_denied") as failed:
            reading(f"rtsp://me:wr0ng@127.0.0.1:{port}/live", reconnect=False).start()
        assert "wr0ng" not in str(failed.value.report) + caplog.text
        with raises("io.file_not_found"):
            reading(f"rtsp://me:p@ss/w0rd@127.0.0.1:{port}/dead").start()

        graph = reading(f"rtsp://me:p@ss/w0rd@127.0.0.1:{port}/live", name="front door")
        with graph.start(dump=tmp_path / "dump", trace=tmp_path / "trace.json") as run:
            assert run.pull(timeout=PATIENCE).attributes["source"] == f"rtsp://me:***@127.0.0.1:{port}/live"
        graph.save(tmp_path / "bundle")
        assert not any(b"w0rd" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
        with raises("misconfig.option", "DFLOWC_VIDEO_PASSWORD_FRONT_DOOR"):
            df.load(tmp_path / "bundle").start()
        monkeypatch.setenv("DFLOWC_VIDEO_PASSWORD_FRONT_DOOR", "p%40ss%2Fw0rd")
        with df.load(tmp_path / "bundle").start() as run:
            assert run.pull(timeout=PATIENCE).value.shape == (64, 96, 3)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_server_that_dies_or_freezes_in_mid_stream_is_a_failure_and_no_end(server, fate):
    port = free_port()
    with (
        rtsp_camera(server, port) as camera,
        reading(f"rtsp://127.0.0.1:{port}/live", timeout=2).start() as run,
    ):
        run.pull(timeout=PATIENCE)
        camera.send_signal(fate)
        with raises("io.connection_failed", f"127.0.0.1:{port}"):
            while run.pull(timeout=PATIENCE):
                pass
        assert run.pull(timeout=PATIENCE) is None


def test_a_server_that_never_answers_times_out_and_the_run_can_be_closed_meanwhile(caplog):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"rtsp://127.0.0.1:{silent.getsockname()[1]}/live"
        with raises("io.connection_failed", "no frame came for 0.3 s"):
            reading(url, timeout=0.3).start()
        with reading(url, timeout=None).start() as run, raises("runtime.timeout", "video_source"):
            run.pull(timeout=0.2)
    assert "did not" not in caplog.text


@pytest.mark.parametrize("placement", ["thread", "process"])
def test_cameras_are_merged_and_one_that_comes_back_marks_its_gap(server, placement, caplog):
    ports = [free_port(), free_port()]

    @df.graph
    def cameras():
        options = {"reconnect": True, "placement": placement}
        sources = [
            df.video.source(f"rtsp://127.0.0.1:{port}/live", attributes={"port": str(port)}, **options)
            for port in ports
        ]
        return through(lambda frame: time.sleep(0.05) or int(frame[0, 0].argmax()))(df.merge(*sources))

    def next_of(stream_id, colour):
        samples = iter(lambda: run.pull(timeout=PATIENCE), None)
        return next(each for each in samples if (each.stream_id, each.value) == (stream_id, colour))

    with caplog.at_level(logging.INFO), rtsp_camera(server, ports[0]), cameras.start(1, "latest") as run:
        assert next_of(0, 0).attributes["port"] == str(ports[0])
        with rtsp_camera(server, ports[1], colour="green"):
            before = next_of(1, 1)
        with rtsp_camera(server, ports[1], colour="blue"):
            after, later = next_of(1, 2), next_of(1, 2)
        assert [before.flags, after.flags, later.flags] == [0, df.Flag.SEG, 0]
        assert after.start_time > before.start_time and after.attributes["port"] == str(ports[1])
    assert run.stats()["dropped"] > 0 and run.stats()["failed"] == 0
    assert "the connection was lost; reconnecting" in caplog.text and "reconnected" in caplog.text


def test_runs_that_are_closed_in_mid_stream_leave_nothing_behind(clip):
    def use():
        for _ in range(20):
            with reading(clip).start(queue_depth=1) as run:
                run.pull()
        return count_own("fd"), resident_bytes()

    use()
    (files, memory), (more_files, more_memory) = use(), use()
    assert more_files <= files and more_memory - memory < 20 << 20


def test_the_command_line_feeds_frames_and_a_bundle_runs_without_python(clip, tmp_path):
    source = write(
        tmp_path / "times.py", "import dflowc as df\ntimes = df.pyflow(lambda frame: df.context().start_time)"
    )
    done = dflowc("run", source, "-i", write(tmp_path / "bad.mp4", "text"), clip)
    assert f"{clip}:25: 0.96\n" in done.stdout and "codec.failed" in done.stderr and done.returncode == 1
    done = dflowc(
        "test", source, "-i", tmp_path / "bad.mp4", clip, "--golden", tmp_path / "golden", "--update"
    )
    assert "the test stopped at" in done.stderr and done.returncode == 1

    reading(clip).save(tmp_path / "bundle")
    succeed(tmp_path / "bundle/build/dflow-exec", tmp_path / "bundle", "-o", tmp_path / "frames")
    assert np.array_equal(np.load(tmp_path / "frames/000025.npy"), reading(clip).run()[-1])
    assert "ok      video" in dflowc("doctor").stdout
