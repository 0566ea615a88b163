"""Runs a module's top level in a bundle or on another host, where the data files that it reads may be missing.

A statement that needs a missing file is skipped, with those that need its names. `LABELS = read("labels.txt")` then
does no harm, because the globals in use get their saved values afterwards. An object that cannot be pickled gets no
saved value, so each that a skipped statement may have set up is noted, and a UDF that uses one is refused.
"""

import ast
import logging
import os
import sys
import threading
import types
from typing import Any

_HANDLER = "__dflowc_skips__"
# No file's content ends up in one of these.
_STATELESS = (types.ModuleType, types.FunctionType, type, type(threading.Lock()), type(threading.RLock()))
_IMMUTABLE = (str, bytes, int, float, tuple, os.PathLike, types.NoneType)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

# By module: why a statement of it was skipped.
_causes: dict[str, str] = {}


def _guard(body: list[ast.stmt], statements: list[ast.stmt]) -> None:
    """Puts each statement, also of a class, in a `try`. Its handler is told the statement's index in `statements`."""
    for at, statement in enumerate(body):
        is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        if is_docstring or (isinstance(statement, ast.ImportFrom) and statement.module == "__future__"):
            continue
        guard: Any = ast.parse(f"try: pass\nexcept:\n if not {_HANDLER}({len(statements)}): raise").body[0]
        for node in ast.walk(guard):
            ast.copy_location(node, statement)
        statements.append(statement)
        guard.body, body[at] = [statement], guard
        if isinstance(statement, ast.ClassDef):
            _guard(statement.body, statements)


def _names_in(statement: ast.stmt, functions: dict[str, Any]) -> set[str]:
    """The globals that it names, and those that the module's functions among them name in turn."""
    found = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
    waiting = list(found)
    for name in waiting:
        if type(function := functions.get(name)) is types.FunctionType and function.__globals__ is functions:
            waiting += (new := set(function.__code__.co_names) - found)
            found |= new
    return found


def _cause(error: BaseException, module: str) -> str | None:
    """The text of the missing-file error that this one is or follows from. None for any other error."""
    if isinstance(error, FileNotFoundError) or vars(error).get("code") == "io.file_not_found":
        return str(error)
    if isinstance(error, ImportError):
        return _causes.get(error.name or "")
    if isinstance(error, AttributeError):
        owner = error.obj
        return _causes.get(owner.__module__ if isinstance(owner, type) else getattr(owner, "__name__", ""))
    return _causes.get(module) if isinstance(error, NameError) else None


def _is_harmless(statement: ast.stmt) -> bool:
    """Whether it only binds names, which get their saved values."""
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        targets = (node for node in ast.walk(statement) if isinstance(node, ast.Attribute | ast.Subscript))
        return not any(isinstance(node.ctx, ast.Store) for node in targets)
    return isinstance(statement, ast.ImportFrom)


def run_module(
    text: str, code: types.CodeType, names: dict[str, Any], incomplete: dict[int, tuple[object, str]]
) -> None:
    """Adds to `incomplete`, by id, each object that a skipped statement may have left wrong, with the cause."""
    module, tree = names["__name__"], ast.parse(text, code.co_filename)
    top_level = list(tree.body)
    statements: list[ast.stmt] = []
    skipped: set[ast.stmt] = set()
    _guard(tree.body, statements)

    def skips(index: int) -> bool:
        error, statement = sys.exception(), statements[index]
        if error is None or (cause := _cause(error, module)) is None:
            return False
        _causes.setdefault(module, cause)
        skipped.add(statement)
        if not _is_harmless(statement):
            logging.getLogger("dflowc").warning(
                "%s:%d is skipped, because a file that the module reads is not here: %s",
                *(code.co_filename, statement.lineno, cause),
            )
        return True

    names[_HANDLER] = skips
    try:
        exec(compile(tree, code.co_filename, "exec", dont_inherit=True), names)
    finally:
        del names[_HANDLER]
    suspects: set[str] = set()
    for statement in top_level if skipped else ():
        if isinstance(statement, _DEFINITIONS):
            continue
        used = _names_in(statement, names)
        if statement in skipped or used & suspects:
            stored = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
            assigned = {node.id for node in stored if isinstance(node.ctx, ast.Store)}
            changed = {name for name in used if not isinstance(names.get(name), _IMMUTABLE)} | assigned
            suspects |= {name for name in changed if not isinstance(names.get(name, int), _STATELESS)}
    incomplete.update({id(names[name]): (names[name], _causes[module]) for name in suspects})
