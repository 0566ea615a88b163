"""Small public values that travel with messages."""

import enum
from dataclasses import dataclass
from typing import Any, Final


class Skip(enum.Enum):
    """The type of `df.SKIP`, for annotations such as `-> np.ndarray | df.Skip`."""

    SKIP = "SKIP"

    def __repr__(self) -> str:
        return "df.SKIP"

    __str__ = __repr__


SKIP: Final = Skip.SKIP


class Flag(enum.IntFlag):
    """Marks on a message: the end of a stream, or of a segment of one. Neither ends the run."""

    EOS = 1
    SEG = 2


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    """One message from an output of a graph. `output` is its key if the graph returns a dict, or its index."""

    value: Any
    output: int | str
    trans_id: int
    user_data: bytes
    attributes: dict[str, str]
    start_time: float
    end_time: float
    flags: Flag
    stream_id: int


# Pickles then name the public module, which stays.
Skip.__module__ = Flag.__module__ = Sample.__module__ = "dflowc"
