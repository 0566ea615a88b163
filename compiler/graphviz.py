"""Runs Graphviz, which only pictures need."""

import subprocess

from dflowc.compiler.errors import DflowError

INSTALL_HINT = "install Graphviz (Debian: apt install graphviz)"


def to_svg(dot: str) -> str:
    try:
        result = subprocess.run(["dot", "-Tsvg"], input=dot.encode(), capture_output=True)
    except OSError as error:
        message = f"a picture needs Graphviz's dot, which cannot be run: {error.strerror}"
        hint = f"{INSTALL_HINT}; --format dot and graph.to_dot() work without it"
        raise DflowError("build.plugin_missing", message, hint=hint) from None
    if result.returncode:
        message = f"Graphviz's dot failed with status {result.returncode}"
        detail = result.stderr.decode(errors="replace")
        raise DflowError("build.toolchain", message, detail=detail, hint="check it with `dot -V`")
    return result.stdout.decode()
