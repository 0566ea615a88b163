"""Executors and bundles import the project's modules, and then give their globals the driver's values."""

import shutil
import sys
import textwrap

import pytest
from support.commands import execute, succeed
from support.helpers import deploy_file, write
from support.udfs import PROCESS

from dflowc.compiler.origins import is_installed

PRELUDE = """
import dflowc as df

def graph_of(udf, **options):
    node = df.pyflow(udf, name="node", **options)
    return df.graph(lambda x: node()(x) if isinstance(udf, type) else node(x))

def in_process(udf, x=0):
    return graph_of(udf, placement="process").run(x)
"""


def project(folder, **modules):
    for name, text in modules.items():
        write(folder / f"{name.replace('_DIR_', '/')}.py", text)


def printed(folder, script, *arguments):
    write(folder / "main.py", PRELUDE + textwrap.dedent(script))
    return succeed(sys.executable, "main.py", *arguments, cwd=folder).splitlines()


TOOLS = """
    import contextlib, csv, dataclasses, enum, functools, sys, threading
    import space.config

    csv.field_size_limit(7777777)
    ARGUMENTS, LOCK, SCALE, UNUSED, MISSING = sys.argv[1:], threading.Lock(), 1, 1, object()

    def synchronized(function):
        lock = threading.Lock()
        def wrapper(x):
            with lock:
                return function(x)
        return wrapper

    class Mode(enum.Enum):
        LOW, HIGH = 1, 2

    @dataclasses.dataclass(frozen=True)
    class Client:
        lock: object
        retries: int = 1

    CLIENT, STATE = Client(LOCK), {"lock": threading.Lock(), "level": 1}

    @synchronized
    def scaled(x):
        return x * SCALE

    @functools.cache
    def offset(default=MISSING):
        return space.config.OFFSET * (default is MISSING)

    class Base:
        gain, guard = 1, threading.Lock()

    class Work(Base):
        def __call__(self, x):
            import space.late
            with self.guard, CLIENT.lock, STATE["lock"]:
                found = scaled(x), offset(), self.gain, CLIENT.retries, STATE["level"], space.late.MODE.name
            return *found, csv.field_size_limit(), ARGUMENTS
"""
CHANGES = """
    import space.config, space.late, tools
    tools.SCALE, space.config.OFFSET, tools.Base.gain, tools.STATE["level"] = 2, 3, 4, 6
    object.__setattr__(tools.CLIENT, "retries", 5)
    space.late.MODE = tools.Mode.HIGH
    tools.UNUSED = b"never sent" * 100_000
"""
CHANGED = "(2, 3, 4, 5, 6, 'HIGH', 7777777, ['--fast'])"


def write_tools(folder):
    project(folder, tools=TOOLS, space_DIR_config="OFFSET = 1", space_DIR_late="MODE = None")


def test_set_up_code_runs_locks_are_new_and_used_globals_are_the_drivers(tmp_path):
    write_tools(tmp_path / "src")
    script = """
    print(graph_of(tools.Work).run(1))
    with tools.LOCK:
        print(in_process(tools.Work, 1))
        from tools import LOCK, STATE
        print(in_process(lambda _: (LOCK.locked(), LOCK is tools.CLIENT.lock, STATE["level"])))
    graph_of(tools.Work).save("../bundle")
    """
    assert printed(tmp_path / "src", CHANGES + script, "--fast") == [CHANGED, CHANGED, "(False, True, 6)"]
    assert b"never sent" not in (tmp_path / "bundle/build/objects.pickle").read_bytes()
    shutil.rmtree(tmp_path / "src")
    deploy_file(tmp_path, 1, node=PROCESS)
    script = """
    print(df.load("bundle").run(1))
    df.graph(lambda x: df.load("bundle")(x)).save("again")
    for name in ("bundle", "again"):
        with df.load(name).start(deploy="deploy.json") as run:
            print(run(1))
    """
    assert printed(tmp_path, script) == [CHANGED] * 3


def test_a_global_that_neither_pickling_nor_the_import_can_give_is_refused(tmp_path):
    lazy = """
        import threading
        GIVEN = MADE = None
        def given(_):
            return GIVEN is None
        def made(_):
            global MADE
            MADE = MADE or threading.Lock()
            return MADE.locked()
    """
    project(tmp_path, lazy=lazy)
    script = """
    import threading, lazy
    lazy.GIVEN = threading.Lock()
    print(lazy.made(0), in_process(lazy.made))
    try:
        in_process(lazy.given)
    except df.DflowError as error:
        print(error.code, "lazy.GIVEN is a lock, which cannot be pickled" in str(error))
    """
    assert printed(tmp_path, script) == ["False False", "build.load True"]


def test_a_class_that_only_messages_bring_has_the_drivers_globals_and_leaves_them_alone(tmp_path):
    shapes = """
        import threading
        LOCK, UNIT = threading.Lock(), 1
        class Box:
            def size(self):
                global UNIT
                with LOCK:
                    UNIT += 1
                return UNIT
    """
    project(tmp_path, shapes=shapes)
    script = """
    import shapes
    shapes.UNIT = 10
    size, box = in_process(lambda box: (box.size(), box), shapes.Box())
    print(size, type(box) is shapes.Box, shapes.UNIT)
    """
    assert printed(tmp_path, script) == ["11 True 10"]


def test_closures_share_their_variables_and_a_module_of_graphs_loads_no_compiler(tmp_path):
    counting = """
        import sys, dflowc as df
        def counter(count=0):
            def add():
                nonlocal count
                count += 1
            return add, lambda: count
        add, read = counter()
        @df.pyflow(placement="process")
        def look(_):
            add()
            return read(), {"jinja2", "dflowc.compiler.native.tracing", "dflowc._run.run"} & sys.modules.keys()
        graph = df.graph(lambda x: look(x))
    """
    project(tmp_path, counting=counting)
    assert printed(tmp_path, "import counting; print(counting.graph.run(0))") == ["(1, set())"]


def test_a_restart_runs_the_code_that_the_run_began_with(tmp_path):
    work = """
        import os
        class Work:
            def __call__(self, x):
                import late
                return late.WORD if x else os._exit(1)
    """
    project(tmp_path, work=work, late="from deep import WORD", deep="WORD = 'first'")
    script = """
    import pathlib, work
    with graph_of(work.Work, placement="process", restarts=1).start() as run:
        pathlib.Path("deep.py").write_text("WORD = 'the second'")
        pathlib.Path("work.py").unlink()
        print(list(run.map([1, 0, 1], return_exceptions=True))[::2])
    """
    assert printed(tmp_path, script) == ["['first', 'first']"]


def test_bundles_with_modules_of_one_name_keep_their_own(tmp_path):
    util = """
        from __future__ import annotations
        import dataclasses, importlib
        print("imported")
        SEEN = []
        @dataclasses.dataclass
        class Word:
            text: str
        def word():
            from parts.word import TEXT
            return Word(TEXT + importlib.import_module("parts.word").TEXT + str(len(SEEN)))
    """
    script = """
    import util
    from util import SEEN
    def say(_):
        import parts.word
        SEEN.append(0)
        return parts.word.TEXT + util.word().text
    graph_of(say).save("bundle")
    """
    for name in "ab":
        project(tmp_path / name, util=util, parts_DIR_word=f"TEXT = {name!r}")
        printed(tmp_path / name, script)
    project(tmp_path, util="MINE = True")
    script = """
    a, b = df.load("a/bundle"), df.load("b/bundle")
    import util
    print(a.run(0), b.run(0), a.run(0), util.MINE)
    """
    assert printed(tmp_path, script) == ["imported", "imported", "aaa1 bbb1 aaa2 True"]


def test_a_moved_bundle_needs_no_file_that_its_modules_read_into_globals(tmp_path):
    labels = """
        import pathlib
        LABELS = pathlib.Path(__file__).with_name("labels.txt").read_text().split()
        COUNT = len(LABELS)
        class Label:
            def __call__(self, x):
                return LABELS[x], COUNT
    """
    project(tmp_path / "src", labels=labels)
    write(tmp_path / "src/labels.txt", "cat dog")
    printed(tmp_path / "src", "import labels; graph_of(labels.Label).save('../bundle')")
    shutil.rmtree(tmp_path / "src")
    assert printed(tmp_path, "print(df.load('bundle').run(1))") == ["('dog', 2)"]


def test_the_file_of_a_command_is_not_run_again_for_a_module_that_imports_from_it(tmp_path):
    pipeline = """
        import dflowc as df
        open("runs", "a").write("x")
        FACTOR = 7
        import helper
        @df.pyflow(placement="process")
        def source():
            print("got", helper.scaled(6))
            yield from ()
        graph = df.graph(lambda: source())
    """
    project(tmp_path, pipeline=pipeline, helper="from pipeline import FACTOR\nscaled = lambda x: x * FACTOR")
    result = execute(sys.executable, "-m", "dflowc", "run", "pipeline.py", cwd=tmp_path)
    assert "got 42" in result.stdout + result.stderr and (tmp_path / "runs").read_text() == "x", result.stderr


@pytest.mark.parametrize(
    ("listing", "text", "expected"),
    [
        ("thing-1.dist-info/RECORD", "thing/core.py,sha256=x,1\n", True),
        ("thing-1.egg-info/installed-files.txt", "../thing/core.py\n", True),
        ("thing-1.dist-info/RECORD", "__editable__.thing.pth,,\n", False),
        ("thing.egg-info/SOURCES.txt", "thing/core.py\n", False),
    ],
)
def test_a_package_is_installed_wherever_an_installer_recorded_its_files(tmp_path, listing, text, expected):
    write(tmp_path / listing, text)
    assert is_installed(str(tmp_path / "thing/core.py")) == expected
    assert not is_installed(str(tmp_path / "app.py"))


def test_what_lies_beside_a_lock_and_what_a_late_import_uses_get_the_drivers_values(tmp_path):
    state = """
        import functools, threading
        class Box:
            __slots__ = ("lock", "size")
            def __init__(self):
                self.lock, self.size = threading.Lock(), 1
        BOX, BOXES, RATE = Box(), [Box(), 1], 1
        TABLE = {"lock": threading.Lock(), ("a", 1): 1, "gone": 1}
        @functools.singledispatch
        def kind(x):
            return "any"
    """
    project(tmp_path, state=state, late="import later", later="import state\nRATE = 2 * state.RATE")
    script = """
        import state
        state.BOX.size = state.BOXES[0].size = state.TABLE["a", 1] = state.RATE = 4
        state.BOXES.append(5)
        del state.TABLE["gone"]
        state.kind.register(str, lambda x: "str")
        def look(_):
            import late
            table = list(state.TABLE.items())[1:]
            return state.BOX.size, state.BOXES[0].size, state.BOXES[1:], table, state.kind(""), late.later.RATE
        graph_of(look).save("bundle")
        print(in_process(look), df.load("bundle").run(0), look(0), sep="\\n")
    """
    assert printed(tmp_path, script) == ["(4, 4, [1, 5], [(('a', 1), 4)], 'str', 8)"] * 3


def test_a_missing_data_file_gives_the_saved_value_or_an_error(tmp_path):
    data = """
        import pathlib, sqlite3
        FILE = pathlib.Path(__file__).with_name("rows.txt")
        DB = sqlite3.connect(":memory:", check_same_thread=False)
        DB.execute("create table rows (name)")
        def fill():
            return DB.executemany("insert into rows values (?)", FILE.read_text().split()).rowcount
        COUNT = fill()
        class Label:
            NAMES = FILE.read_text().split()
            def __call__(self, x):
                return self.NAMES[x], COUNT
        def query(_):
            return DB.execute("select count(*) from rows").fetchone()
        def late(_):
            import scale
            return scale.SCALE
    """
    project(tmp_path / "src", data=data, scale="SCALE = 1\nSCALE = len(open('rows.txt').read())")
    write(tmp_path / "src/rows.txt", "a b")
    script = (
        "import data\nfor each in 'Label', 'query', 'late': graph_of(vars(data)[each]).save('../' + each)"
    )
    printed(tmp_path / "src", script)
    shutil.rmtree(tmp_path / "src")
    script = """
        for each in "Label", "query", "late":
            try:
                print(df.load(each).run(1))
            except df.DflowError as error:
                print(error.code == "build.load", "rows.txt" in str(error))
    """
    assert printed(tmp_path, script) == ["('b', 2)", "True True", "False True"]


def test_a_part_that_cannot_be_pickled_may_be_made_late_but_not_be_of_another_class(tmp_path):
    stores = """
        import threading
        class Memory:
            def __init__(self):
                self.lock = threading.Lock()
        class Disk(Memory): ...
        STORES = {"main": Memory()}
        def name(key):
            return type(STORES.setdefault(key, Disk())).__name__
    """
    project(tmp_path, stores=stores)
    script = """
        import stores
        print(stores.name("late"), in_process(stores.name, "late"))
        stores.STORES["main"] = stores.Disk()
        try:
            in_process(stores.name, "main")
        except df.DflowError as error:
            print(error.code, "stores.STORES.main is a Disk" in str(error))
    """
    assert printed(tmp_path, script) == ["Disk Disk", "build.load True"]
