"""Small public values that travel with messages."""

import enum
from dataclasses import dataclass
from typing import Any, Final, Literal, get_args

# Which earlier transactions one waits its turn behind: all, those with its stream_id, or none.
Order = Literal["run", "stream", "none"]
ORDERS: tuple[Order, ...] = get_args(Order)

MAX_QUEUE_DEPTH = 2**20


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
    """One message from an output of a graph: its `value`, and its transaction's metadata.

    `output` is the output's key if the graph returns a dict, or else its index. `trans_id`, `stream_id`, `user_data`,
    `attributes` and `flags` are as the caller gave them; `trans_id` counts from 1 by default. `start_time` and `end_time`
    default to `time.time()` on entry. `data_label` tells apart a transaction's items, and `route_label` picks a replica.
    """

    value: Any
    output: int | str
    trans_id: int
    user_data: bytes
    attributes: dict[str, str]
    start_time: float
    end_time: float
    flags: Flag
    stream_id: int | str
    data_label: int = 0
    route_label: int = 0


@dataclass(frozen=True)
class Batch:
    """The option that calls a node on several messages at once.

    Args:
        max_size: The most members that a batch may have.
        timeout: How many seconds a batch that is not full waits for more members.
        retry: Whether the members of a batch that failed are tried again, each alone. None does so only where
            that is unlikely to repeat an effect: in a function with outputs, or a model.
    """

    max_size: int
    timeout: float = 0.0
    retry: bool | None = None


@dataclass(frozen=True)
class Align:
    """The option that lets a join give up on a set of messages that is still incomplete.

    Args:
        timeout: How many seconds a set waits for its other messages. None is no limit.
        max_cache: How many incomplete sets may wait.
        drop: Whether a set that is given up is dropped and counted, or delivered with None for what it lacks.
    """

    timeout: float | None = None
    max_cache: int = 1024
    drop: bool = True


# Pickles then name the public module, which stays.
Skip.__module__ = Flag.__module__ = Sample.__module__ = Batch.__module__ = Align.__module__ = "dflowc"
