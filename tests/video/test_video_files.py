"""A file gives the frames, times and colours that the ffmpeg program gives, and damage is an error."""

import random
import re
import socket
import subprocess

import numpy as np
import pytest
from support.helpers import raises
from support.udfs import PATIENCE
from support.video import ffmpeg, make_clip, reading, samples_of

import dflowc as df

pytestmark = pytest.mark.heavy

# The encoder's options, and the containers and pixel formats that it takes.
CODECS = [
    ("libx264 -g 5", "mp4 mkv mov ts flv avi h264", "yuv420p yuvj420p yuv422p yuv444p yuv420p10le gray"),
    ("libx265 -x265-params log-level=0", "mp4 mkv ts", "yuv420p yuv420p10le gray gbrp"),
    ("libvpx-vp9 -cpu-used 8", "webm mp4", "yuv420p yuv444p yuva420p"),
    ("libvpx -cpu-used 8", "webm", "yuv420p"),
    ("mpeg4 -bf 2", "avi mp4 mkv", "yuv420p"),
    ("libxvid -bf 2", "avi", "yuv420p"),
    ("mpeg2video -bf 2", "mpg ts mkv", "yuv420p yuv422p"),
    ("mjpeg", "avi mov", "yuvj420p yuvj422p"),
    ("ffv1 -level 3", "mkv avi", "yuv420p gray16le yuv410p bgra yuv444p16le"),
    ("rawvideo", "avi nut", "pal8 gray bgr24 yuyv422 nv12 yuv420p"),
    ("prores", "mov", "yuv422p10le"),
    ("libtheora", "ogv", "yuv420p"),
    ("wmv2", "wmv", "yuv420p"),
    ("gif", "gif", "rgb8"),
]


def reference(path, filters="null"):
    """ffmpeg's frames and their times."""
    command = ["ffmpeg", "-nostdin", "-i", path, "-an", "-vf", f"{filters},showinfo", "-vsync", "passthrough"]
    command += ["-f", "rawvideo", "-pix_fmt", "rgb24", "-"]
    done = subprocess.run(command, capture_output=True, check=True, timeout=PATIENCE)
    found = re.findall(rb"pts_time:(\S+).* s:(\d+)x(\d+)", done.stderr)
    shape = (-1, int(found[0][2]), int(found[0][1]), 3)
    return np.frombuffer(done.stdout, np.uint8).reshape(shape), [float(each[0]) for each in found]


def assert_as_ffmpeg(path, filters="null", levels=0, **options):
    frames, times = reference(path, filters)
    samples = samples_of(reading(path, **options))
    ours = np.int16([each.value for each in samples])
    assert ours.shape == frames.shape
    assert np.abs(ours - frames).max() <= levels and np.abs(ours - frames).mean() < 1.5
    assert np.allclose([each.start_time for each in samples], times, atol=1e-3)
    assert [each.flags for each in samples] == [0] * (len(frames) - 1) + [df.Flag.EOS]
    return samples


def with_matrix(path, a, b, c, d):
    """Sets the display matrix of an MP4 file's first track."""
    data = bytearray(path.read_bytes())
    at = data.index(b"tkhd") + 44
    data[at : at + 20] = np.array(np.array([a, b, 0, c, d]) * 65536, ">i4").tobytes()
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("seed", range(3 * len(CODECS)))
def test_any_container_codec_and_colours(tmp_path, seed):
    choose = random.Random(seed).choice
    codec, containers, formats = CODECS[seed % len(CODECS)]
    takes_odd = codec.startswith(("libvpx", "ffv1", "mjpeg", "gif", "mpeg4"))
    size = choose(["64:48", "70:38", "104:66"] + ["33:47", "65:32"] * takes_odd)
    matrix, levels = choose(["unknown", "bt709", "smpte170m", "bt2020nc"]), choose(["tv", "pc"])
    pixels = choose(formats.split())
    tags = f"-colorspace {matrix} -color_range {levels}" if re.match("yuv[a4]", pixels) else ""
    options = f"-vf scale={size} -c:v {codec} -pix_fmt {pixels} {tags}"
    path = make_clip(tmp_path / f"a.{choose(containers.split())}", *options.split(), seconds=0.48)
    assert_as_ffmpeg(path)


@pytest.mark.parametrize(
    "matrix",
    [
        (0, 1, -1, 0),
        (0, -1, 1, 0),
        (-1, 0, 0, -1),
        (-1, 0, 0, 1),
        (1, 0, 0, -1),
        (0, 1, 1, 0),
        (0, -1, -1, 0),
        (0.8, 0.6, -0.6, 0.8),
    ],
)
def test_display_matrices(tmp_path, matrix):
    pixels = "yuv420p" if sum(matrix) <= 0 else "yuvj422p"
    assert_as_ffmpeg(with_matrix(make_clip(tmp_path / "a.mp4", "-pix_fmt", pixels, seconds=0.2), *matrix))


@pytest.mark.parametrize(
    ("encoding", "copying", "name"),
    [
        ("-g 20", "-ss 0.5 -i {} -t 1", "b.mp4"),
        ("-g 20", "-ss 1 -i {}", "b.mkv"),
        ("-x264-params open-gop=1:keyint=12:b-adapt=0", "-ss 1 -i {}", "b.mp4"),
        ("-x264-params open-gop=1:keyint=12:b-adapt=0", "-ss 1 -i {}", "b.mkv"),
        ("-c:v libx265 -x265-params log-level=0:keyint=12", "-ss 1 -i {}", "b.mkv"),
        ("-g 20", "-i {} -ss 0.3 -copyinkf", "b.ts"),
        ("", "-i {} -use_editlist 0", "b.mp4"),
        ("", "-i {} -movflags frag_keyframe+empty_moov", "b.mp4"),
        ("", "-i {} -output_ts_offset 5", "b.mkv"),
        ("", "-f lavfi -i sine=d=12 -itsoffset 0.5 -i {} -c:a aac", "b.mp4"),
        ("", "-f lavfi -i sine=d=3 -itsoffset 0.5 -i {} -c:a mp2", "b.ts"),
        ("-vf select=lt(mod(n\\,7)\\,3) -vsync vfr", "-i {}", "b.mkv"),
        ("-g 10", "-i {} -hls_time 0.4 -hls_list_size 0", "b.m3u8"),
    ],
)
def test_cuts_edit_lists_and_offsets(tmp_path, encoding, copying, name):
    whole = make_clip(tmp_path / "a.mp4", *encoding.split(), seconds=2)
    ffmpeg(*copying.format(whole).split(), "-c:v", "copy", tmp_path / name)
    samples = assert_as_ffmpeg(tmp_path / name)
    assert [each.end_time for each in samples[:-1]] == [each.start_time for each in samples[1:]]


def test_transport_streams_that_were_joined_are_one(tmp_path):
    (tmp_path / "b.ts").write_bytes(make_clip(tmp_path / "a.ts").read_bytes() * 2)
    assert len(assert_as_ffmpeg(tmp_path / "b.ts")) == 50


@pytest.mark.parametrize("marks", ["0 0", "default 0", "0 default", "attached_pic 0"])
@pytest.mark.parametrize("sizes", ["32x32 64x48", "96x64 64x48"])
def test_the_track_is_the_one_that_ffmpeg_takes(tmp_path, marks, sizes):
    first, second = sizes.split()
    ffmpeg(
        *f"-f lavfi -i color=red:s={first}:d=0.04 -f lavfi -i testsrc2=s={second}:d=0.2 -map 0 -map 1".split(),
        *"-c:v:0 mjpeg -disposition:v:0 {} -disposition:v:1 {}".format(*marks.split()).split(),
        path := tmp_path / ("a.mp4" if "pic" in marks else "a.mkv"),
    )
    assert_as_ffmpeg(path)


@pytest.mark.parametrize("size", [(60, 96), (90, 160), (180, 106), (18, 22), (33, 47), (200, 400), (2, 2)])
@pytest.mark.parametrize("options", ["-colorspace bt709", "-pix_fmt yuvj420p"])
def test_size_scales_as_ffmpeg_does(tmp_path, size, options):
    path = make_clip(tmp_path / "a.mp4", *options.split(), size="320x180", seconds=0.12)
    # In full range, the ringing at a saturated edge is clipped one step earlier than in ffmpeg.
    levels = 16 if "yuvj" in options else 6
    assert_as_ffmpeg(path, f"scale={size[1]}:{size[0]},format=rgb24", levels=levels, size=size)


@pytest.mark.parametrize("fps", [1, 7.5, 10, 25, 60])
def test_fps_takes_the_frames_that_ffmpeg_takes(tmp_path, fps):
    assert_as_ffmpeg(make_clip(tmp_path / "a.mp4", seconds=2.2), f"fps={fps}", fps=fps)


@pytest.mark.parametrize("size", [None, (24, 32)])
@pytest.mark.parametrize("pixels", ["yuv420p", "yuv444p10le"])
@pytest.mark.parametrize(
    ("matrix", "levels"), [("bt709", "tv"), ("bt709", "pc"), ("smpte170m", "pc"), ("bt2020nc", "tv")]
)
def test_nv12_has_the_colours_of_rgb(tmp_path, matrix, levels, pixels, size):
    tags = f"-pix_fmt {pixels} -colorspace {matrix} -color_range {levels}"
    ffmpeg(*f"-f lavfi -i color=0x30B050:s=64x48:d=0.04 {tags}".split(), path := tmp_path / "a.mkv")
    [rgb], [nv12] = reading(path, size=size).run(), reading(path, format="NV12", size=size).run()
    assert np.abs(np.int16(rgb) - df.vision.nv12_to_rgb(nv12)).max() <= 4


def test_pixels_that_are_not_square_say_so(tmp_path):
    def ratio(path, **options):
        return samples_of(reading(path, **options))[0].attributes.get("pixel_aspect_ratio")

    path = make_clip(tmp_path / "a.mp4", "-vf", "setsar=2", seconds=0.04)
    assert [ratio(path), ratio(path, size=(48, 128)), ratio(path, size=(48, 96))] == ["2:1", None, "4:3"]
    assert ratio(with_matrix(path, 0, 1, -1, 0)) == "1:2"


def read_until_failure(path):
    samples = []
    with raises("codec.failed", path.name), reading(path).start() as run:
        samples.extend(iter(run.pull, None))
    return samples


@pytest.mark.parametrize("harm", ["zeros", "noise", "hole", "cut"])
@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *((f"a.{suffix}", "libx264") for suffix in ("mp4", "mkv", "ts", "flv")),
        *(("a.avi", codec) for codec in ("mpeg4", "mjpeg", "ffv1 -level 3")),
        ("a.webm", "libvpx-vp9 -cpu-used 8"),
        ("a.mp4", "libx265 -x265-params log-level=0"),
        ("a.mpg", "mpeg2video"),
        ("a.ogv", "libtheora"),
        ("a.y4m", "wrapped_avframe"),
    ],
)
def test_damage_fails_after_frames_that_are_whole(tmp_path, name, codec, harm):
    options = ["-c:v", *codec.split(), "-g", "5", "-movflags", "faststart"]
    path = make_clip(tmp_path / name, *options, size="160x120", seconds=2)
    whole = {round(each.start_time, 3): each.value for each in samples_of(reading(path))}
    data = bytearray(path.read_bytes())
    start, length = len(data) // 2 + 1, len(data) // 5
    filling = {"zeros": bytes(length), "noise": random.Random(0).randbytes(length)}.get(harm, b"")
    data[start : None if harm == "cut" else start + length] = filling
    path.write_bytes(data)
    samples = read_until_failure(path)
    assert 5 < len(samples) < 50 and not any(each.flags for each in samples)
    assert all(np.array_equal(each.value, whole[round(each.start_time, 3)]) for each in samples)


def test_no_file_opens_the_network(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        url = f"http://127.0.0.1:{port}/a"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n{}\n#EXT-X-ENDLIST\n"
        make_clip(tmp_path / "local.ts")
        files = {
            "segment.m3u8": playlist.format(f"#EXTINF:1,\n{url}.ts"),
            "later.m3u8": playlist.format(f"#EXTINF:1,\nlocal.ts\n#EXTINF:1,\n{url}.ts"),
            "key.m3u8": playlist.format(f'#EXT-X-KEY:METHOD=AES-128,URI="{url}"\n#EXTINF:1,\nlocal.ts'),
            "master.m3u8": f"#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=1\n{url}.m3u8\n",
            "list.mp4": f"ffconcat version 1.0\nfile {url}.mp4\n",
            "a.sdp": f"v=0\nc=IN IP4 127.0.0.1\nm=video {port} RTP/AVP 96\na=rtpmap:96 H264/90000\n",
            "a.mpd": '<MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011" type="static"><Period>'
            '<AdaptationSet contentType="video"><Representation id="0" mimeType="video/mp4">'
            f"<BaseURL>{url}.mp4</BaseURL></Representation></AdaptationSet></Period></MPD>",
            "nested.mp4": "ffconcat version 1.0\nfile a.mpd\n",
        }
        for name, text in files.items():
            (tmp_path / name).write_text(text)
            read_until_failure(tmp_path / name)
        with df.graph(lambda paths: df.video.frames(paths)).start() as run:
            with raises("io.file_not_found"):
                run.submit(url).result()
            for name in (f"tcp:127.0.0.1:{port}", "concat:a|b", "a%d.ts", "-", "~c.ts", "it's\n\udcff.ts"):
                (tmp_path / name).hardlink_to("local.ts")
                assert len(run.submit(name).result()) == len(reading(name).run()) == 25
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_playlist_that_was_never_finished_ends(tmp_path):
    options = "-g 5 -hls_time 0.2 -hls_list_size 0 -hls_flags omit_endlist"
    assert len(reading(make_clip(tmp_path / "a.m3u8", *options.split())).run()) == 25
