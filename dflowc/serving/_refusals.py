"""What a client is told of a failure. Tracebacks, paths and the text of a UDF's exception go only to the log."""

import logging

from dflowc.compiler.errors import DflowError

log = logging.getLogger("dflowc")

# A transaction that ends with one of these codes has not failed, so it is not logged.
_DROPS = {
    "runtime.cancelled": (409, "the request was cancelled"),
    "runtime.closed": (503, "the model has stopped"),
    "runtime.suspended": (503, "a node of the model is suspended"),
}
_VERBS = {
    "runtime.timeout": "took longer than its call_timeout",
    "runtime.executor_died": "lost its executor during the call",
    "runtime.state_lost": "lost this sequence's state with its executor; the next request begins anew",
}


class Refusal(Exception):
    """A reply with an error status. Its text is fit for the client."""

    def __init__(self, status: int, code: str, text: str, **headers: str) -> None:
        super().__init__(text)
        self.status, self.code, self.text = status, code, text
        self.headers = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]

    @property
    def content(self) -> dict[str, str]:
        # The text may quote a client's JSON, which can hold half of a surrogate pair.
        return {"error": self.text.encode(errors="backslashreplace").decode(), "code": self.code}


def malformed(text: str) -> Refusal:
    return Refusal(400, "io.parse", text)


def mismatched(text: str) -> Refusal:
    return Refusal(400, "misconfig.type", text)


def too_large(what: str, max_body: int) -> Refusal:
    return Refusal(413, "resource.memory", f"{what} is over the limit of {max_body:,} bytes")


def overloaded(reason: str = "too many requests are waiting") -> Refusal:
    return Refusal(429, "runtime.overloaded", f"{reason}; try again later", retry_after="1")


def not_ready(text: str) -> Refusal:
    return Refusal(503, "runtime.closed", text)


def of_a_body(error: DflowError) -> Refusal:
    """For an error in reading a request, which says nothing of the server's own."""
    message = error.report["message"]
    if error.code == "resource.memory" or "max_pixels" in error.report:
        return Refusal(413, "resource.memory", message)
    return Refusal(400, error.code, message)


def of_a_transaction(model: str, error: DflowError) -> Refusal:
    code, report = error.code, error.report
    if code in _DROPS:
        return Refusal(_DROPS[code][0], code, _DROPS[code][1])
    if error.node is None and code in ("runtime.overloaded", "runtime.dropped"):
        return overloaded()
    if error.node is None and code == "resource.memory" and not report.get("ends_run"):
        return overloaded("the model has no memory free for the request")
    # Nothing else keeps the values of a request from being pickled for an executor.
    if error.node is None and code == "build.pickle" and isinstance(error.__cause__, RecursionError):
        return malformed("the body is nested too deeply")
    if code == "runtime.dropped":
        return Refusal(504, code, f"{error.node} gave up waiting for one of its inputs")
    if code == "misconfig.type" and report.get("is_output") is False:
        return mismatched(f"{error.node} takes {report['expected']}, and got {report['received']}")
    log.error("%s: %s", model, error)
    verb = _VERBS.get(code, "failed; the server's log has the cause")
    return Refusal(504 if code == "runtime.timeout" else 500, code, f"{error.node or model} {verb}")
