"""`dflowc new`."""

import io
from pathlib import Path, PurePosixPath

import numpy as np

from dflowc.compiler.emit.project import Files, write_files
from dflowc.compiler.emit.render import render
from dflowc.compiler.errors import DflowError, os_errors

CPP_SOURCE = "smooth.cpp"


def _files(name: str, is_cpp: bool) -> Files:
    language = "cpp" if is_cpp else "python"
    code = ["pipeline.py", "test_pipeline.py", *([CPP_SOURCE] if is_cpp else [])]
    np.save(sample := io.BytesIO(), np.array([0, 4, 8, 4], np.float32))
    files = {
        **{file: render(f"starter/{language}/{file}") for file in code},
        "README.md": render("starter/README.md", name=name, is_cpp=is_cpp),
        ".gitignore": render("starter/gitignore"),
        "sample.npy": sample.getvalue(),
    }
    return {PurePosixPath(file): content for file, content in files.items()}


def create_starter(folder: Path, *, is_cpp: bool) -> None:
    """Writes the starter project. The folder's name appears in no code, so it may be anything."""
    with os_errors(f"create {folder}"):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            problem = "is not empty" if folder.is_dir() else "is a file"
            raise DflowError("misconfig.option", f"{folder} {problem}", hint="choose a new or empty folder")
        files = _files(folder.resolve().name, is_cpp)
        try:
            write_files(folder, files)
        except BaseException:
            # Half a project would make the next try refuse the folder.
            for place in files:
                (folder / place).unlink(missing_ok=True)
            raise
