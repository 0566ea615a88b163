"""The base of the objects that serve a run from a thread of their own."""

import abc
import threading


class BackgroundThread(abc.ABC):
    def __init__(self, name: str, activity: str) -> None:
        """`activity` completes the sentence "the run still waits for ..."."""
        self._activity = activity
        self._thread = threading.Thread(target=self._serve, name=f"dflowc-{name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @property
    def is_current(self) -> bool:
        return threading.get_ident() == self._thread.ident and self._thread.is_alive()

    def join(self, timeout: float | None) -> bool:
        """Says whether the thread has ended, or was never started. It does not wait for itself."""
        if self._thread.is_alive() and not self.is_current:
            self._thread.join(timeout)
        return not self._thread.is_alive()

    def describe(self) -> str:
        return self._activity

    @abc.abstractmethod
    def _serve(self) -> None: ...
