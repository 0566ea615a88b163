"""Takes the passwords out of a URL or a launch string, which is then safe to show and to store."""

import re
from dataclasses import dataclass, field
from urllib.parse import quote

_CLEARLY_A_HOST = r"(?:\[[\w:.%]+\]|[\w-]+(?:\.[\w-]+)+|localhost|[\w-]+(?=:\d))(?::\d+)?(?![^/?#\s])"
_IN_A_URL = (
    # "host:8080/a@b" and "host:8080?a=b@c" have a port.
    r"://(?P<user>[^\s:/?#\[]*):(?!\d+(?:/|\?[^@]*=))"
    # Up to the host, or else up to the last "@", since people do not escape their passwords.
    rf"(?P<userinfo>[^\s/?#]+(?=@{_CLEARLY_A_HOST})|{{}}+)@"
)
# Cameras take them in the query or the path, and elements as properties.
_NAMED = (
    r"(?:password|passwd|passphrase|token|secret|signature|apikey|(?<![a-z])(?:pass|pwd|pw|key|sig|auth))\s*=\s*"
    r"""(?:"(?P<double>(?:[^"\\]|\\.)+)"|'(?P<single>[^']+)'|(?P<bare>[^\s&;"']+))"""
)
_IN_LOCATION = re.compile(f"{_IN_A_URL.format('.')}|{_NAMED}", re.IGNORECASE)
_IN_LAUNCH = re.compile(_IN_A_URL.format(r"\S") + f"|{_NAMED}", re.IGNORECASE)


@dataclass(frozen=True)
class Guarded:
    # The text between the passwords.
    pieces: tuple[str, ...]
    passwords: tuple[str, ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        return "***".join(self.pieces)

    def then(self, text: str) -> "Guarded":
        return Guarded((*self.pieces[:-1], self.pieces[-1] + text), self.passwords)


def _guard(pattern: re.Pattern[str], text: str) -> Guarded:
    pieces, passwords, end = [], [], 0
    for match in pattern.finditer(text):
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
    return Guarded((*pieces, text[end:]), tuple(passwords))


def guard_url(url: str) -> Guarded:
    return _guard(_IN_LOCATION, url)


def guard_launch(launch: str) -> Guarded:
    return _guard(_IN_LAUNCH, launch)
