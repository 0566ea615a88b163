"""`file_sink` and `rtsp_sink`, checked with outside players."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import skimage
from support.commands import execute, run_script, script_command
from support.helpers import raises, resident_bytes, write
from support.udfs import PATIENCE, eventually
from support.video import RtspClient, decode, ffmpeg, free_port, probe, reading, writing

import dflowc as df

pytestmark = pytest.mark.heavy


def gradient(number, height=48, width=64):
    rows, columns = np.mgrid[:height, :width]
    return np.dstack([rows * 4, columns * 3, np.full_like(rows, 8 * number)]).astype(np.uint8)


@pytest.mark.parametrize(
    ("name", "codec", "placement"),
    [('a "b" ! c.MP4', "h264", "thread"), ("a.mkv", "h264", "process"), ("a.webm", "vp8", "thread")],
)
def test_a_file_has_every_frame_at_its_rate_and_odd_sides_are_made_even(tmp_path, name, codec, placement):
    frames = [gradient(number, 47, 61) for number in range(30)]
    with writing(tmp_path / name, 12.5, placement=placement).start() as run:
        list(run.map(frames))
    found = probe(tmp_path / name)
    assert (found["codec_name"], found["r_frame_rate"]) == (codec, "25/2")
    assert (found["width"], found["height"]) == (62, 48)
    assert float(found["duration"]) == pytest.approx(2.4, abs=0.01)
    assert np.abs(np.int16(decode(tmp_path / name, 48, 62))[:, :47, :61] - frames).mean() < 3
    assert len(reading(tmp_path / name).run()) == 30


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.webm"])
def test_hd_keeps_its_colours(tmp_path, name):
    colours = np.uint8([(255, 0, 0), (0, 200, 0), (0, 0, 255), (200, 150, 100)])
    with writing(tmp_path / name, 25).start() as run:
        run(np.tile(colours.repeat(320, axis=0), (720, 1, 1)))
    for frames in (decode(tmp_path / name, 720, 1280), reading(tmp_path / name).run()):
        # Rounding, there and back, costs up to 8, and the wrong matrix 30.
        assert np.abs(np.int16(frames[0][360, 160::320]) - colours).max() < 12


def test_a_wrong_frame_fails_alone(tmp_path):
    with writing(tmp_path / "a.mp4", 25).start() as run:
        for wrong in (gradient(0).astype(np.float32), gradient(0)[..., 0], gradient(0)[:0], "text"):
            with raises("misconfig.type"):
                run(wrong)
        run(gradient(0))
        with raises("misconfig.type", "the first was uint8[48 64 3]", "hint: resize"):
            run(gradient(0, 50))
        run(gradient(1))
    assert len(decode(tmp_path / "a.mp4", 48, 64)) == 2


@pytest.mark.parametrize("name", ["a.mp4", "a.webm"])
def test_the_smallest_frame_at_the_lowest_rate_is_written(tmp_path, name):
    with writing(tmp_path / name, 0.01).start() as run:
        list(run.map([gradient(0, 1, 1)] * 2))
    assert len(decode(tmp_path / name, 2, 2)) == 2 and float(probe(tmp_path / name)["duration"]) == 200


def test_a_run_without_frames_leaves_the_file_alone_and_a_bad_path_fails_the_start(tmp_path):
    (tmp_path / "a.mp4").write_text("earlier")
    writing(tmp_path / "a.mp4", 25).start().close()
    assert (tmp_path / "a.mp4").read_text() == "earlier"
    with raises("io.file_not_found", "No such file"):
        writing(tmp_path / "none" / "a.mp4", 25).start()


@pytest.mark.parametrize(("name", "count"), [("a.mkv", 1), ("a.mp4", 200)])
def test_a_full_disk_is_a_failure(tmp_path, name, count):
    (tmp_path / name).symlink_to("/dev/full")
    noise = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    with raises("resource.memory", name), writing(tmp_path / name, 25).start() as run:
        list(run.map([noise] * count))


@pytest.mark.parametrize("fate", [signal.SIGINT, signal.SIGKILL])
def test_a_file_is_finished_on_ctrl_c_and_plays_after_a_kill(tmp_path, fate):
    script = f"""
        frames = lambda: df.video.gst_source("videotestsrc ! video/x-raw,width=640,height=480")
        with df.graph(lambda: df.video.file_sink(frames(), {str(tmp_path / "a.mp4")!r}, 25)).start() as run:
            run.wait()
        """
    with subprocess.Popen(script_command(script), stderr=subprocess.DEVNULL) as process:
        eventually(
            lambda: (tmp_path / "a.mp4").exists() and (tmp_path / "a.mp4").read_bytes().count(b"moof") > 1
        )
        process.send_signal(fate)
    assert int(probe(tmp_path / "a.mp4", "-count_frames")["nb_read_frames"]) >= 25
    # Only a finished file has one index of all its frames.
    assert fate == signal.SIGKILL or int(probe(tmp_path / "a.mp4")["nb_frames"]) >= 50


@pytest.mark.parametrize("count", [15, 25])
def test_each_whole_second_of_a_quiet_picture_is_on_disk_while_the_run_is_open(tmp_path, count):
    path = tmp_path / "a.mp4"
    counting = "ffprobe -v quiet -count_frames -show_entries stream=nb_read_frames -of csv"
    with writing(path, 10).start() as run:
        list(run.map(np.zeros((count, 48, 64, 3), np.uint8)))
        eventually(lambda: execute(*counting.split(), path).stdout == f"stream,{count - 5}\n")


def test_the_command_finishes_its_file_when_it_is_terminated(tmp_path):
    source = """
        import dflowc as df
        endless = df.graph(lambda: df.video.file_sink(df.video.gst_source("videotestsrc"), "a.mp4", 25))
    """
    command = [sys.executable, "-m", "dflowc", "run", write(tmp_path / "endless.py", source)]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as process:
        eventually(lambda: (tmp_path / "a.mp4").exists() and b"moof" in (tmp_path / "a.mp4").read_bytes())
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM and int(probe(tmp_path / "a.mp4")["nb_frames"]) >= 25


def test_a_script_that_ends_with_its_run_open_finishes_the_file(tmp_path):
    script = f"""
        run = df.graph(lambda x: df.video.file_sink(x, {str(tmp_path / "a.mp4")!r}, 25)).start()
        list(run.map(np.zeros((10, 48, 64, 3), np.uint8)))
        """
    assert run_script(script).returncode == 0 and probe(tmp_path / "a.mp4")["nb_frames"] == "10"


@contextlib.contextmanager
def serving(graph, frame, pause=0.01):
    stop = threading.Event()

    def feed():
        while not stop.wait(pause):
            run(frame, attributes={"pixel_aspect_ratio": "2:1"}, timeout=PATIENCE)

    with graph.start() as run:
        (feeder := threading.Thread(target=feed)).start()
        try:
            yield run
        finally:
            stop.set()
            feeder.join()


def watch(url):
    line = (
        f"rtspsrc location={url} protocols=tcp latency=0 ! decodebin ! identity eos-after=21 ! checksumsink"
    )
    return subprocess.Popen(["gst-launch-1.0", "-q", *line.split()], stdout=subprocess.PIPE)


def frames_seen(client):
    """Its exit status says nothing: rtspsrc may cut off its own last PAUSE request, and call that an error."""
    return len(client.communicate(timeout=PATIENCE)[0].splitlines())


def test_several_clients_come_and_go_and_two_sinks_share_a_port():
    port = free_port()
    shrink = df.pyflow(lambda frame: frame[::2, ::2])

    @df.graph
    def graph(frame):
        df.video.rtsp_sink(frame, port, 10)
        df.video.rtsp_sink(shrink(frame), port, 10, path="/stream/small")

    url = f"rtsp://127.0.0.1:{port}/stream"
    with serving(graph, gradient(20)):
        for _ in range(2):
            clients = [watch(url), watch(f"{url}?viewer=2"), watch(url)]
            assert list(map(frames_seen, clients)) == [20, 20, 20]
        found = [probe(each, "-rtsp_transport", "tcp") for each in (url, f"{url}/small")]
        assert [(each["codec_name"], each["width"]) for each in found] == [("h264", 64), ("h264", 32)]
        assert found[0]["sample_aspect_ratio"] == "2:1"
        with reading(url).start() as viewer:
            assert np.abs(np.int16(viewer.pull(timeout=PATIENCE).value) - gradient(20)).mean() < 6
        with raises("io.connection_failed", "hint: try the other transport="):
            reading(url, transport="udp").start()
        # Another address of loopback, on which it must not be listening.
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.2", port))
    socket.create_server(("127.0.0.1", port)).close()


def test_ffmpeg_gets_whole_frames_and_each_key_frame_has_its_parameter_sets():
    port = free_port()
    # Tall enough to be encoded in slices.
    photo = skimage.data.coffee()
    client = ("-rtsp_transport", "tcp", "-i", f"rtsp://127.0.0.1:{port}/stream", "-frames", 25)
    with serving(df.graph(lambda frame: df.video.rtsp_sink(frame, port, 10)), photo):
        raw = ffmpeg(*client, "-fps_mode", "passthrough", "-f", "rawvideo", "-pix_fmt", "rgb24", "-")
        packets = ffmpeg(*client, "-c", "copy", "-f", "h264", "-")
    frames = np.frombuffer(raw, np.uint8).reshape(25, *photo.shape)
    assert np.abs(np.int16(frames) - photo).mean(axis=(1, 2, 3)).max() < 6
    assert packets.count(b"\0\0\1\x67") >= 3


def test_frames_that_come_while_the_encoder_starts_do_not_stall_its_client():
    port = free_port()
    with serving(df.graph(lambda frame: df.video.rtsp_sink(frame, port, 10)), gradient(0), pause=0):
        for _ in range(100):
            with RtspClient(port) as client:
                client.play()
                times = [client.next_frame_time() for _ in range(8)]
                # RTP's clock has 32 bits, and ticks 90,000 times a second.
                assert (times[-1] - times[0]) % 2**32 < PATIENCE * 90_000
                client.ask("TEARDOWN")


def test_a_client_that_comes_as_the_last_one_leaves_is_served():
    port = free_port()
    with serving(df.graph(lambda frame: df.video.rtsp_sink(frame, port, 10)), gradient(0)):
        for _ in range(40):
            with RtspClient(port) as client:
                assert "H264" in client.ask("DESCRIBE")


def test_a_frozen_client_stalls_neither_the_graph_nor_another_client_nor_the_end(caplog):
    port = free_port()
    url = f"rtsp://127.0.0.1:{port}/stream"
    noise = np.random.default_rng(0).integers(0, 256, (8, 240, 320, 3), np.uint8)
    line = f"rtspsrc location={url} protocols=tcp latency=0 ! fdsink sync=false"
    with (
        df.graph(lambda frame: df.video.rtsp_sink(frame, port, 100)).start() as run,
        subprocess.Popen(["gst-launch-1.0", "-q", *line.split()], stdout=subprocess.PIPE) as frozen,
    ):
        try:
            os.set_blocking(frozen.stdout.fileno(), False)

            def send(count):
                for number in range(count):
                    run(noise[number % 8], timeout=PATIENCE)
                    time.sleep(0.005)

            eventually(lambda: send(1) or frozen.stdout.read(1))
            frozen.send_signal(signal.SIGSTOP)
            send(300)
            before = resident_bytes()
            send(300)
            assert resident_bytes() - before < 30 << 20
            other = watch(url)
            eventually(lambda: send(1) or other.poll() is not None)
            assert frames_seen(other) == 20
            run.close()
        finally:
            frozen.kill()
    assert "did not" not in caplog.text


def test_a_port_or_a_path_that_is_taken_fails_the_start():
    with socket.create_server(("127.0.0.1", 0)) as taken, raises("io.connection_failed", "cannot listen"):
        df.graph(lambda x: df.video.rtsp_sink(x, taken.getsockname()[1], 25)).start()
    port = free_port()
    with raises("misconfig.option", "another sink serves /stream"):
        df.graph(lambda x: df.video.rtsp_sink(x, port, 25) or df.video.rtsp_sink(x, port, 25)).start()
