"""Who may call: the holder of the key, or without one, programs and pages of this machine."""

import functools
import hmac
import ipaddress
import os
import re

from dflowc.compiler.errors import DflowError
from dflowc.serving._exchange import Exchange
from dflowc.serving._refusals import Refusal

KEY_VARIABLE = "DFLOWC_API_KEY"
_HOST = re.compile(r"(?:\[(?P<bracketed>[^\]]*)\]|(?P<plain>[^:]*))(:\d+)?")


@functools.lru_cache(64)
def is_loopback(address: str) -> bool | None:
    """None if it is no IP address."""
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return None
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


@functools.lru_cache(64)
def _names_this_machine(host: bytes) -> bool:
    match = _HOST.fullmatch(host.decode("latin-1").lower())
    name = (match["bracketed"] or match["plain"] or "") if match else ""
    return name == "localhost" or bool(is_loopback(name))


def _forbidden(text: str) -> Refusal:
    way = f"to allow it, set {KEY_VARIABLE} on the server, or turn this check off with --no-auth"
    return Refusal(403, "io.permission_denied", f"{text}; {way}")


class Gate:
    def __init__(self, no_auth: bool) -> None:
        key = os.environ.get(KEY_VARIABLE)
        if key is not None and not key.strip():
            hint = "give it a long random value, or unset it"
            raise DflowError("misconfig.option", f"{KEY_VARIABLE} is empty", hint=hint)
        # A header cannot end with a space or a newline, which a key from a file often does.
        self._key = None if key is None else os.fsencode(key.strip())
        self.is_local_only = key is None and not no_auth

    def check(self, exchange: Exchange, is_public: bool) -> None:
        """A route that `is_public` needs no key."""
        if self.is_local_only:
            self._check_local(exchange)
        elif self._key is not None and not is_public:
            scheme, _, token = exchange.headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(token.strip(), self._key):
                text = "the API key is wrong" if token else "send the API key, as Authorization: Bearer KEY"
                raise Refusal(401, "io.permission_denied", text, www_authenticate="Bearer")

    @staticmethod
    def _check_local(exchange: Exchange) -> None:
        """A page from elsewhere can make a browser call loopback, by that address or by a name that it points there."""
        host, origin = exchange.headers.get(b"host"), exchange.headers.get(b"origin")
        if origin is not None and origin.partition(b"://")[2].lower() != (host or b"").lower():
            raise _forbidden("the request comes from a page of another origin")
        # A Unix socket and a test client have no IP address.
        is_on_loopback = is_loopback(server[0]) if (server := exchange.scope.get("server")) else None
        if is_on_loopback is False:
            raise _forbidden("the request did not come over loopback")
        if is_on_loopback and host is not None and not _names_this_machine(host):
            raise _forbidden("the request's Host is not this machine's loopback")
