"""The environment of a build. It is made from these lists, so that no other variable can change a library.

CMake, Ninja, pkg-config, the compiler and the linker read hundreds of variables between them, and each release adds
more, so a list of variables to remove would never be complete.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from dflowc.compiler.emit.files import Files
from dflowc.compiler.emit.sources import is_cmake_file

# Names further variables to pass on, separated by commas.
EXTRA = "DFLOWC_BUILD_ENV"

HEADER_PATHS = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
PACKAGE_PATHS = ("PKG_CONFIG_PATH", "PKG_CONFIG_LIBDIR")
_SEARCH_PATHS = {*HEADER_PATHS, *PACKAGE_PATHS, "LIBRARY_PATH", "CMAKE_PREFIX_PATH", "PATH"}

# These change the library, so they are part of its cache key. Nix's compilers find their headers through NIX_*.
_SETTINGS = re.compile(
    r"CC|(C|CXX|LD)FLAGS|CPATH|C(PLUS)?_INCLUDE_PATH|LIBRARY_PATH|PKG_CONFIG(_\w+)?"
    r"|CMAKE_(PREFIX_PATH|TOOLCHAIN_FILE)|NIX_(CC|BINTOOLS|CFLAGS|CXXSTDLIB|LDFLAGS|HARDENING)\w*"
)
# So do these for a user's CMake project, whose find_package() and find_program() search by them.
_PROJECT_SETTINGS = re.compile(
    r"PATH|HOME|LD_RUN_PATH|CMAKE_(INCLUDE|LIBRARY|PROGRAM)_PATH|CUDA(CXX|FLAGS|ARCHS|HOSTCXX|_PATH|_HOME)"
    r"|(?!XDG_|DFLOWC_)\w+_(ROOT|DIR)"
)
# These let the tools start, and reach their own caches and the network. The key names the tools that PATH finds.
_ACCESS = re.compile(
    r"PATH|HOME|LD_LIBRARY_PATH|XDG_(CACHE|CONFIG)_HOME|S?CCACHE_(DIR|CONFIGPATH|DISABLE)|DISTCC_HOSTS"
    r"|SSH_AUTH_SOCK|SSL_CERT_(FILE|DIR)|(?i:(https?|all|no)_proxy)"
)
# The C locale keeps the tools' messages in the English that diagnostics.py reads.
_FIXED = {"LC_ALL": "C.UTF-8", "NINJA_STATUS": "[%f/%t] "}
_READ_BY_CMAKE = re.compile(rb"\bENV(?:\{|\s+)(\w+)")


def _select(pattern: re.Pattern[str], names: Iterable[str] = ()) -> dict[str, str]:
    chosen = {*filter(pattern.fullmatch, os.environ), *(name for name in names if name in os.environ)}
    return {name: _absolute(name, os.environ[name]) for name in sorted(chosen)}


def _absolute(name: str, value: str) -> str:
    """A relative path means one from the user's working folder, and the build runs in another."""
    if name in _SEARCH_PATHS or name == "CMAKE_TOOLCHAIN_FILE":
        parts = filter(None, value.split(":")) if name in _SEARCH_PATHS else filter(None, [value])
        return ":".join(part if part.startswith("/") else str(Path(part).absolute()) for part in parts)
    return value


def settings() -> dict[str, str]:
    """The variables that every build gets, and that every cache key holds."""
    return _select(_SETTINGS, os.environ.get(EXTRA, "").replace(",", " ").split())


def project_settings(files: Files) -> dict[str, str]:
    """The further variables of a user's CMake project, with those that its files read as $ENV{NAME}."""
    cmake_files = (text for place, text in files.items() if is_cmake_file(place))
    named = (name.decode() for text in cmake_files for name in _READ_BY_CMAKE.findall(text))
    return _select(_PROJECT_SETTINGS, named)


def complete(keyed: dict[str, str]) -> dict[str, str]:
    """The whole environment of a build whose cache key holds the variables `keyed`."""
    return {**_select(_ACCESS), **keyed, **_FIXED}
