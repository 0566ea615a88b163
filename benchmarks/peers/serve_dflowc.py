"""The jobs of serving.py, for `dflowc serve`."""

from typing import Annotated

import numpy as np
import served_jobs

import dflowc as df

Numbers = Annotated[np.ndarray, df.Spec(np.float32, "n")]
Image = Annotated[np.ndarray, df.Spec(np.uint8, "224 224 3")]


@df.graph
def numbers(x: Numbers) -> df.Stream:
    return df.pyflow(served_jobs.double)(x)


@df.graph
def tensor(x: Image) -> df.Stream:
    return df.pyflow(served_jobs.brightness)(x)


@df.graph
def text(x: df.Stream) -> df.Stream:
    return df.pyflow(served_jobs.Embedder, batch=df.Batch(32))()(x)
