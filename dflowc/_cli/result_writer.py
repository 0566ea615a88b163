"""What `dflowc run` does for `-o`, `--overwrite` and `--resume`."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dflowc._cli import index, resuming, terminal
from dflowc._cli.feeding import Outcome, refuse_to_overwrite
from dflowc._cli.outputs import ResultEncoder
from dflowc._cli.result_folder import ResultFolder
from dflowc.compiler import ir
from dflowc.compiler.errors import DflowError


@dataclass(frozen=True)
class OutputOptions:
    directory: Path
    overwrite: bool
    resume: bool
    # Names the graph and its settings, so that a resumed run does not mix its results with another's.
    graph: str


class ResultWriter:
    def __init__(
        self, options: OutputOptions, folder: ResultFolder, module: ir.Module, files: Sequence[Path]
    ) -> None:
        """Raises if the run may not write there. It changes no file."""
        self._options, self._folder = options, folder
        self._encoder = ResultEncoder(module.graphs[0])
        self.numbering = resuming.Numbering(folder)
        refuse_to_overwrite(
            files, {folder.path / name: "-o" for name in (*folder.named_like_results, index.NAME)}
        )
        if options.resume:
            resuming.require_resumable(module)
            self.numbering.resume(files, options.graph)
        elif folder.has_results and not options.overwrite:
            hint = "add --resume to go on with them, or --overwrite to remove them"
            if not folder.has_index:
                names = f"{terminal.count(len(folder.results), 'file')}, such as {min(folder.results)}"
                hint = f"it has no {index.NAME}, so they are told by their names alone: --overwrite removes {names}"
            raise DflowError("misconfig.option", f"{folder.path} holds results of an earlier run", hint=hint)

    def begin(self, is_answering: bool) -> None:
        """Called once the run has started, so that a graph which cannot start costs no earlier result."""
        # Checked only now, because it takes the loaded library to know that a C++ proc reads queues.
        if self._options.resume and not is_answering:
            raise resuming.refusal(f"the graph has a Queue function, {resuming.NO_RESULT_FOR_EACH_INPUT}")
        self._folder.begin(self.numbering.kept)

    def write(self, outcome: Outcome, result: Any) -> None:
        self._commit(outcome, self._encoder.files(outcome.number, result), None)

    def write_failure(self, outcome: Outcome, error: DflowError) -> None:
        self._commit(outcome, {}, {"code": error.code, "message": error.report["message"]})

    def _commit(self, outcome: Outcome, files: Mapping[str, bytes], error: dict[str, str] | None) -> None:
        origin = outcome.origin
        entry = index.Entry(
            index.FORMAT_VERSION,
            outcome.number,
            origin.label,
            "failed" if error else "done",
            {name: len(content) for name, content in files.items()},
            self._options.graph,
            self.numbering.path_of(origin.file),
            origin.part,
            origin.digest,
            error,
        )
        self._folder.commit(entry, files)

    def print_summary(self) -> None:
        if self._options.resume:
            print(f"skipped {terminal.count(self.numbering.complete, 'input')} with a complete result")
        if absent := self.numbering.absent:
            results = terminal.count(absent, "result")
            print(
                f"{self._folder.path} also keeps {results} of inputs that are no longer given",
                file=sys.stderr,
            )
