"""Takes the passwords out of a URL or a launch string, which is then safe to show and to store.

People do not escape their passwords, so a URL parser would take a part of one for the host, and show the rest. But
"rtsp://a:1/b@c" has either the port 1 or the password "1/b", and a wrong guess shows a password or sends it to another
host. So a URL with an "@" that could still end a password is refused.
"""

import re
from dataclasses import dataclass, field
from urllib.parse import quote

from dflowc.compiler.errors import DflowError

_USER = r"://(?P<user>[^\s:/?#\[]*):"
_CLEARLY_A_HOST = r"(?:\[[\w:.%]+\]|\d+(?:\.\d+){3}|[\w.-]+:\d)"
# Cameras take them in the query or the path, and elements as properties.
_NAMED = (
    r"(?:password|passwd|passphrase|token|secret|signature|apikey|(?<![a-z])(?:pass|pwd|pw|key|sig|auth))\s*=\s*"
    r"""(?:"(?P<double>(?:[^"\\]|\\.)+)"|'(?P<single>[^']+)'|(?P<bare>[^\s&;"']+))"""
)
# Stands for a password. No URL or launch string has one.
_HIDDEN = "\0"


class _Syntax:
    def __init__(self, opening: str, character: str) -> None:
        """Patterns: of what comes before a URL's "://", and of one character that does not end the URL."""

        def other_than(excluded: str) -> str:
            return f"(?:(?![{excluded}]){character})"

        userinfo = (
            # Past a "/" after an "@" only if what came between is no name of a host, and what follows is one.
            f"{other_than('@')}*@{other_than('.:=')}*(?=@{_CLEARLY_A_HOST})"
            f"|{other_than('@')}*@{other_than('/?#')}*"
            f"|{other_than('@')}+"
        )
        self.password = re.compile(rf"{opening}{_USER}(?!\d+[/?#])(?P<userinfo>{userinfo})@|{_NAMED}", re.I)
        self.stray_at = re.compile(f"{opening}{_USER}@?+{character}*(?<!{_HIDDEN})@")


_URL = _Syntax("", r"[\s\S]")
_LAUNCH = _Syntax(r"""(?:(?P<quote>["'])\w+)?""", r"(?(quote)(?!(?P=quote)).|\S)")


@dataclass(frozen=True)
class Guarded:
    # The text between the passwords.
    pieces: tuple[str, ...]
    passwords: tuple[str, ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        return "***".join(self.pieces)

    def then(self, text: str) -> "Guarded":
        return Guarded((*self.pieces[:-1], self.pieces[-1] + text), self.passwords)


def _guard(syntax: _Syntax, text: str) -> Guarded:
    pieces, passwords, end = [], [], 0
    for match in syntax.password.finditer(text):
        kind = str(match.lastgroup)
        if kind == "userinfo":
            # The user may be an email address.
            pieces.append(f"{text[end : match.start('user')]}{match['user'].replace('@', '%40')}:")
        else:
            pieces.append(text[end : match.start(kind)])
        is_unescaped = kind == "userinfo" and not re.fullmatch(
            r"([\w.~!$&'()*+,;=-]|%[0-9A-Fa-f]{2})*", match[kind], re.ASCII
        )
        passwords.append(quote(match[kind], safe="") if is_unescaped else match[kind])
        end = match.end(kind)
    pieces.append(text[end:])
    if syntax.stray_at.search(_HIDDEN.join(pieces)):
        message = 'a URL has an "@" after a "/", "?" or "#", so it is not clear where its host begins'
        hint = 'in a password, write those as %2F, %3F and %23; after the host, write "@" as %40'
        raise DflowError("misconfig.option", message, hint=hint)
    return Guarded(tuple(pieces), tuple(passwords))


def guard_url(url: str) -> Guarded:
    return _guard(_URL, url)


def guard_launch(launch: str) -> Guarded:
    return _guard(_LAUNCH, launch)
