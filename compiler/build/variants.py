"""The ways to build a user's C++. sdk/dflow.cmake has the flags of each."""

import codecs
import enum
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from dflowc.compiler.emit.escape import cpp_string
from dflowc.compiler.emit.files import Files
from dflowc.compiler.emit.sources import CODE_SUFFIXES


class Variant(enum.StrEnum):
    RELEASE = "release"
    DEBUG = "debug"
    SANITIZE = "sanitize"

    def locate(self, files: Files, originals: Mapping[PurePosixPath, Path]) -> Files:
        """Makes copies name their originals, for a debugger or a report: they are gone once they are built.

        With #line, since -ffile-prefix-map reaches no report of UBSan's and takes no path with "=" in it.
        """
        if self is Variant.RELEASE:
            return files
        return files | {
            place: f"#line 1 {cpp_string(str(path))}\n".encode() + files[place].removeprefix(codecs.BOM_UTF8)
            for place, path in originals.items()
            if path.suffix.lower() in CODE_SUFFIXES
        }
