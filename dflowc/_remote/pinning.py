"""Gives a run copies of its libraries and models, so that it keeps the code and weights that it started with."""

import dataclasses
import os
import re
from pathlib import Path, PurePosixPath

from dflowc._base.attachments import Attachment
from dflowc._binding.plan import Plan
from dflowc._remote.private_copies import Copy, private_copy
from dflowc.compiler.errors import os_errors
from dflowc.compiler.origins import is_installed
from dflowc.compiler.stamps import require_unchanged

# Matches $ORIGIN in a run path, in the name of a needed library, or in a name that is given to dlopen().
_FROM_ORIGIN = re.compile(rb"\$(?:ORIGIN|\{ORIGIN\})([^\0:]*)")
# With these, a library can learn its own path, and so open files beside it.
_SELF_LOCATING = (b"dladdr\0", b"dladdr1\0", b"dlinfo\0")


def _find_neighbours(library: Path) -> tuple[list[Path], set[Path]]:
    """The library, with those that it finds through `$ORIGIN`; and the folders in which they may look for more.

    It searches their text and not their dynamic sections, which lack the libraries that are opened with dlopen().
    """
    found, folders = [library], set[Path]()
    for each in found:
        with os_errors(f"load {each}"):
            content = each.read_bytes()
        named = {
            Path(os.path.normpath(f"{each.parent}{os.fsdecode(end)}"))
            for end in _FROM_ORIGIN.findall(content)
        }
        siblings = set(filter(os.path.isfile, named))
        folders |= {*filter(os.path.isdir, named), *(sibling.parent for sibling in siblings)}
        if any(name in content for name in _SELF_LOCATING):
            folders |= {each.parent, each.parent.parent}
        # A DT_RPATH also serves the libraries that its owner loads, so every folder so far is searched.
        for path in (path for folder in folders for path in folder.glob("*.so*")):
            if os.fsencode(path.name) + b"\0" in content and path.is_file():
                siblings.add(path)
        found += sorted(siblings.difference(found))
    return found, folders


class Pins:
    """The copies that one run uses. They last until `release()`."""

    def __init__(self) -> None:
        self._kept: set[Copy | Attachment] = set()

    def release(self) -> None:
        self._kept.clear()

    def pin_libraries(self, plan: Plan) -> Plan:
        libraries = {
            each: self._library(Path(each)) for each in {node.library for node in plan.nodes} if each
        }
        nodes = (
            node._replace(library=libraries[node.library]) if node.library else node for node in plan.nodes
        )
        return plan._replace(nodes=tuple(nodes))

    def pin_revision(self, old: Plan, new: Plan, index: int) -> Plan:
        """For `run.replace`: pins the library of node `index` in `new`. The others keep their copies from `old`."""
        libraries = {node.name: node.library for node in old.nodes}
        nodes = [node._replace(library=libraries.get(node.name)) for node in new.nodes]
        [nodes[index]] = self.pin_libraries(new._replace(nodes=(new.nodes[index],))).nodes
        return new._replace(nodes=tuple(nodes))

    def pin(self, attachment: Attachment) -> Attachment:
        """Gives the run's copy of an attachment. Raises if its files have changed since they were first read."""
        if attachment.keeper is None:
            pinned = self._copy(attachment, set())
            require_unchanged(attachment.stamps)
            return pinned
        if attachment.keeper is not self:
            self._kept.add(attachment)
        return attachment

    def _library(self, path: Path) -> Attachment:
        # The loader takes ".." from the folder that the file really is in.
        path = path.parent.resolve() / path.name
        (_, *siblings), folders = _find_neighbours(path)
        if folders and is_installed(str(path)):
            # It is part of an installed package, which may be gigabytes, and which the run does not own.
            return Attachment(path, keeper=self)
        companions = tuple(PurePosixPath(os.path.relpath(each, path.parent)) for each in siblings)
        return self._copy(Attachment(path, companions), folders)

    def _copy(self, attachment: Attachment, linked: set[Path]) -> Attachment:
        files = attachment.files()
        if (copy := private_copy(files, linked)) is None:
            return dataclasses.replace(attachment, keeper=self)
        self._kept.add(copy)
        return Attachment(copy.path_of(files[0]), attachment.companions, keeper=self)
