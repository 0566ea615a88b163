"""The UDFs of a script, a notebook or a package run in executors, with no guard around `__main__`."""

import os
import sys
import threading

from support.commands import execute, output_of, succeed
from support.helpers import write
from support.udfs import PATIENCE, PROCESS, Gate, through

import dflowc as df


def test_a_script_needs_no_main_guard_and_its_bundle_no_sibling_module(tmp_path):
    write(tmp_path / "project" / "sibling.py", "def triple(x):\n    return 3 * x\n")
    script = write(
        tmp_path / "project" / "script.py",
        """
        import dataclasses
        import dflowc as df
        import sibling

        @dataclasses.dataclass
        class Point:
            x: int

        @df.pyflow(placement="process", restarts=1, env={"A": "b"})
        class Move:
            def __call__(self, x):
                import os
                return Point(sibling.triple(x)), os.environ["A"], os.getppid()

        graph = df.graph(lambda x: Move()(x))
        print("started")
        print(isinstance(graph.run(2)[0], Point))
        graph.save("bundle")
        """,
    )
    assert succeed(sys.executable, script, cwd=tmp_path) == "started\nTrue\n"
    (tmp_path / "project" / "sibling.py").unlink()
    point, variable, parent = df.load((tmp_path / "bundle").rename(tmp_path / "moved")).run(5)
    assert (point.x, variable, parent) == (15, "b", os.getpid())


def test_a_module_that_a_udf_imports_in_its_body_is_one_module(tmp_path):
    write(tmp_path / "shapes.py", "class Box: pass\n")
    script = write(
        tmp_path / "script.py",
        """
        import dflowc as df
        import shapes

        @df.pyflow(placement="process")
        def early(box):
            return shapes.Box() if isinstance(box, shapes.Box) else None

        @df.pyflow(placement="process")
        def late(box):
            from shapes import Box
            return isinstance(box, Box), Box()

        is_box, box = df.graph(lambda x: late(early(x))).run(shapes.Box())
        print(is_box, type(box) is shapes.Box)
        """,
    )
    assert succeed(sys.executable, script) == "True True\n"


def test_a_module_may_start_executors_as_it_is_imported_unless_they_import_it(tmp_path):
    write(
        tmp_path / "eager.py",
        """
        import os
        from support.udfs import same, through

        # Should the check fail, the executors' executors stop here.
        depth = os.environ["DEPTH"] = os.environ.get("DEPTH", "") + "."
        assert len(depth) < 3

        def importing(_):
            import eager

        if depth == ".":
            print(through(same, placement="process").run("works"))
        through(importing, placement="process").run(1)
        """,
    )
    script = """
        from support.helpers import raises
        with raises("runtime.deadlock", "importing: an executor imports eager"):
            import eager
    """
    assert output_of(script, cwd=tmp_path) == "works\n"


def test_executors_start_while_another_thread_holds_a_lock_that_they_need(tmp_path, monkeypatch):
    # A forked executor would find the lock of this import taken, by a thread that it does not have.
    write(tmp_path / "locked.py", "import sys\ngetattr(sys, 'hold_import', int)(0)\nANSWER = 42\n")
    gate = Gate()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "hold_import", gate, raising=False)

    def answer(_):
        import locked

        return locked.ANSWER

    holder = threading.Thread(target=answer, args=(None,))
    holder.start()
    try:
        gate.await_entry()
        assert through(answer, **PROCESS).run(None, timeout=PATIENCE) == 42
    finally:
        gate.open()
        holder.join()
        del sys.modules["locked"]


def test_a_udf_of_a_notebook_runs_in_an_executor_and_from_a_moved_bundle(tmp_path):
    cells = [
        "import dataclasses, os\n@dataclasses.dataclass\nclass Point:\n    x: int",
        "@df.pyflow(placement='process')\ndef move(x):\n    return Point(scale(x)), os.getppid()",
        "def scale(x):\n    return 3 * x",
        "graph = df.graph(lambda x: move(x))\nprint(graph.run(2) == (Point(6), os.getpid()))\ngraph.save('bundle')",
    ]
    # As a kernel runs them: in __main__, under the names of files that do not exist.
    script = f"for at, cell in enumerate({cells!r}): exec(compile(cell, f'<cell {{at}}>', 'exec'))"
    assert output_of(script, cwd=tmp_path) == "True\n"
    point, parent = df.load((tmp_path / "bundle").rename(tmp_path / "moved")).run(5)
    assert (point.x, parent) == (15, os.getpid())


def test_a_package_that_a_udf_imports_relatively_in_its_body_is_the_drivers(tmp_path):
    write(tmp_path / "shop/__init__.py", "")
    write(tmp_path / "shop/shapes.py", "class Box: ...")
    udfs = """
        import dflowc as df

        @df.pyflow(placement="process")
        def is_box(x):
            from .shapes import Box
            return isinstance(x, Box)

        graph = df.graph(lambda x: is_box(x))
    """
    write(tmp_path / "shop/udfs.py", udfs)
    script = "from shop import shapes, udfs; print(udfs.graph.run(shapes.Box()))"
    assert execute(sys.executable, "-c", script, cwd=tmp_path).stdout == "True\n"
