"""Fails if a C file uses a later layer's symbol, or if files use each other in a circle.

Usage: check_layers.py BUILD_FOLDER. The build must have a compile_commands.json.
"""

import graphlib
import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
LAYERS = ["base", "memory", "flow", "sched", "local", "run", "observe", "remote", "host", "python", "exec"]


def symbols(object_file: Path, which: str) -> list[str]:
    command = ["nm", "--extern-only", "--just-symbols", which, str(object_file)]
    return subprocess.run(command, capture_output=True, check=True, text=True).stdout.split()


def layer_of(source: Path) -> str:
    return source.parts[source.parts[0] == "src"]


def main(build: Path) -> int:
    objects = {
        source.relative_to(ROOT): build / entry["output"]
        for entry in json.loads((build / "compile_commands.json").read_bytes())
        if (source := Path(entry["file"]).resolve()).is_relative_to(ROOT)
        and layer_of(source.relative_to(ROOT)) in LAYERS
    }
    owners = {name: source for source, file in objects.items() for name in symbols(file, "--defined-only")}
    uses = {
        source: {owners[name]: name for name in symbols(file, "--undefined-only") if name in owners}
        for source, file in objects.items()
    }
    problems = [
        f"{source} uses {name} of {owner}, which is in a later layer"
        for source, used in uses.items()
        for owner, name in used.items()
        if LAYERS.index(layer_of(owner)) > LAYERS.index(layer_of(source))
    ]
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as error:
        problems.append("these files use each other in a circle: " + " <- ".join(map(str, error.args[1])))
    print("\n".join(problems) or f"{len(objects)} C files keep to their layers")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
