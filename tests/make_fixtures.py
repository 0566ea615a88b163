"""Makes the fixtures of format version 2: `python tests/make_fixtures.py`, on x86-64 with CPython 3.11.

Run it only until that version is released. After that, the fixtures stand for what users have stored.
"""

import json
import shutil
import tarfile
import tempfile
from pathlib import Path

from support.commands import output_of
from support.helpers import FIXTURES, ROOT, write

# Version 1's UDFs, now a module of the project, wired with what version 2 added.
PIPELINE = """
    from typing import Annotated

    import numpy as np
    from steps import Relay, Row, Scale, Total, elements, forward, shift

    import dflowc as df


    @df.pyflow
    def checked(items: list[Annotated[np.ndarray, df.Spec(np.float32, "")]]):
        return items


    @df.graph
    def pipeline(row: Row):
        scaled = Scale(factor=2.0, unused=[np.int8, float("inf"), "text"])(row)
        shifted = shift.options(batch=df.Batch(4, 0.001, retry=False))(elements(scaled), amount=np.float32(4))
        items = checked(df.gather(df.merge(shifted)))
        return df.count_batch(forward(Relay().forward(Total(2)(items, scaled))), 2)
    """


def take_sources(archive, folder, *names):
    with tarfile.open(FIXTURES / archive) as tar:
        for name in names:
            tar.extract(name, folder, filter="data")


def pack(folder, archive):
    def anonymous(entry):
        # The program and the runtime's sources are large, and Python loads a bundle without them.
        if Path(entry.name).name in ("__pycache__", "dflow-exec") or entry.name.endswith("sdk/runtime"):
            return None
        return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(FIXTURES / archive, "w:gz") as tar:
        for path in sorted(folder.iterdir()):
            tar.add(path, path.name, filter=anonymous)


def make_bundle(folder):
    take_sources("bundle-1.tar.gz", folder, "pipeline.py", "scale.cpp")
    shutil.move(folder / "pipeline.py", folder / "steps.py")
    write(folder / "pipeline.py", PIPELINE)
    output_of("from pipeline import pipeline; pipeline.save('bundle')", cwd=folder)
    pack(folder, "bundle-2.tar.gz")


def make_native(folder):
    output_of(
        f"from test_native_fusion import chain; chain.save({str(folder / 'bundle')!r})",
        cwd=ROOT / "tests/compiler/native",
    )
    pack(folder, "native-2.tar.gz")


def make_dump(folder):
    take_sources("dump-1.tar.gz", folder, "pipeline.py")
    script = """
        from pipeline import pipeline
        with pipeline.start(dump="dump") as run:
            list(run.map(range(5)))
        """
    output_of(script, cwd=folder)
    pack(folder, "dump-2.tar.gz")


def make_deploy():
    content = json.loads((FIXTURES / "deploy-1.json").read_bytes()) | {"format_version": 2}
    content["nodes"]["look"]["batch"] = {"max_size": 4, "retry": False}
    (FIXTURES / "deploy-2.json").write_text(json.dumps(content, indent=2) + "\n")


if __name__ == "__main__":
    for make in (make_bundle, make_native, make_dump):
        with tempfile.TemporaryDirectory() as scratch:
            make(Path(scratch))
    make_deploy()
