"""The jobs of serving.py, for `dflowc serve`."""

import time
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
    # Only equal shapes share a batch, so padding to a few lengths also sorts the texts by length.
    ids = df.pyflow(served_jobs.Tokenize)(pad_to=4)(x)
    return df.pyflow(served_jobs.Transformer, batch=df.Batch(32), replicas=2)(workers=2)(ids)


@df.pyflow
def nap(x: Image) -> int:
    time.sleep(0.002)
    return len(x)


slow = df.graph(lambda x: nap(x))
