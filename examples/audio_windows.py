"""Follows the pitch of a sound through a sliding window of its chunks.

python examples/audio_windows.py
"""

from collections.abc import Iterator

import numpy as np

import dflowc as df

RATE = 16_000
CHUNK = 400


@df.pyflow
def microphone(notes: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Stands in for a device: a tenth of a second of each note, in chunks of 25 ms."""
    for hertz in notes:
        wave = np.sin(2 * np.pi * hertz * np.arange(RATE // 10) / RATE).astype(np.float32)
        yield from wave.reshape(-1, CHUNK)


@df.pyflow
def pitch(chunks: np.ndarray) -> int:
    samples = chunks.ravel()
    spectrum = np.abs(np.fft.rfft(samples * np.hanning(len(samples)), n=RATE))
    return int(spectrum.argmax())


@df.graph
def track_pitch(*, notes: tuple[int, ...] = (440, 660, 880)) -> df.Stream:
    # 75 ms of sound, every 25 ms.
    return pitch(df.count_batch(microphone(notes), batch_size=3, slide_stride=1))


if __name__ == "__main__":
    print(track_pitch.run())
