"""Where the private modules and names that stored pickles refer to are now.

A pickle names a class or function by its module. Public names are stored under their public module, but a UDF can
also hold private ones: `df.pyflow(name="a")` is a partial of a private function, and `graph.validate()` gives an
instance of a private class. Whoever moves or renames such a thing adds a row here, and corrects the rows that led to
its old place. The modules behind `df.Run` and the command line give users nothing that can be pickled, so have no rows.
"""


def _moved(old_prefix: str, new_package: str, modules: str) -> dict[str, str]:
    return {old_prefix + each: f"{new_package}.{each}" for each in modules.split()}


# Old to new, relative to `dflowc`. Each is a module, or `module:name` for one name that left its module.
MOVED = {
    **_moved("_", "compiler", "errors origins port_spec stamps values"),
    **_moved("_", "_base", "attachments bytecode extras importing missing_files signatures unpickling"),
    **_moved("_graph.", "_udf", "annotations arguments builtins code configured cpp native options"),
    **_moved("_graph.", "_udf", "python python_code recorder"),
    **_moved("_graph.", "_api", "graphs loading"),
    **_moved("_images.", "vision._decoding", "pillow pixels reading tiff"),
    **_moved("_run.", "_udf", "context torch_host"),
    **_moved("flow_func._", "_binding.low_level", "balance context message statuses wrappers"),
    "_graph.graphs:Definition": "_graph.definition",
    "_graph.options:check_options": "_udf.configured",
    "_spec": "compiler.specs",
}


def current_name(module: str, name: str = "") -> tuple[str, str]:
    """Today's module and name for stored ones. `name` may be dotted, as a method's is."""
    package, _, inner = module.partition(".")
    if package != "dflowc" or not inner:
        return module, name
    head, dot, rest = name.partition(".")
    moved = MOVED.get(f"{inner}:{head}") or MOVED.get(inner, inner)
    new_module, _, new_head = moved.partition(":")
    return f"dflowc.{new_module}", (new_head or head) + dot + rest
