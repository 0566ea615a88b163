"""Names the fields of the tuple in which the bridge gives a failure."""

from typing import NamedTuple


class Failure(NamedTuple):
    code: str
    node: int | None
    trans_id: int | None
    # With a cause, this is the step that raised it, such as b"call".
    message: bytes
    # An exception from an executor is still packed.
    cause: BaseException | bytes | None
    # It ended the run.
    is_fatal: bool
    # It has been logged already.
    was_noticed: bool
    # Its caller gave the transaction up, so it is logged and not raised.
    is_excused: bool
    ends_source: bool
    # Its transaction's place in the order of admission.
    sequence: int
