"""Prints the lowest version that pyproject.toml allows of each requirement, for `make test-floors`.

The arguments name the extras to include.
"""

import sys
import tomllib
from pathlib import Path


def pins(extras):
    declared = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))
    project = declared["project"]
    requirements = [*declared["build-system"]["requires"], *project["dependencies"]]
    requirements += [each for extra in extras for each in project["optional-dependencies"][extra]]
    if unbounded := [each for each in requirements if ">=" not in each.partition(";")[0]]:
        sys.exit(f"pyproject.toml gives no lowest version for {', '.join(unbounded)}")
    return [each.replace(">=", "==", 1) for each in requirements]


if __name__ == "__main__":
    print(*pins(sys.argv[1:]), sep="\n")
