"""Functions, classes and graphs."""

import dataclasses
import functools
import inspect
import json
import pickle
import sqlite3
import threading

import numpy as np
import pytest
from support.commands import UNPRIVILEGED, script_command, succeed
from support.helpers import ROOT, raises
from support.udfs import apply, relay, same, through

import dflowc as df


@df.pyflow
def add(a, b=10, *more, scale=1, **named):
    return (a + b + sum(more) + sum(named.values())) * scale


@df.pyflow
def split(x) -> tuple[int, int]:
    return divmod(x, 10)


@df.pyflow
class Account:
    def __init__(self, balance, *, log=None):
        self.balance = balance
        self.log = [] if log is None else log
        self.log.append(("init", threading.get_ident()))

    def deposit(self, amount):
        self.log.append(("deposit", threading.get_ident()))
        self.balance += amount
        return self.balance

    def double(self, _):
        self.balance *= 2
        return self.balance

    @staticmethod
    def negate(amount):
        return -amount

    def close(self):
        self.log.append(("close", threading.get_ident()))


def test_outside_a_graph_a_udf_is_the_ordinary_function_or_class():
    assert add(1, 2) == add.options(name="other")(1, 2) == 3
    assert inspect.isfunction(add) and add.__name__ == "add"
    assert pickle.loads(pickle.dumps(add)) is add
    account = Account(5)
    assert type(account) is Account and account.deposit(1) == 6
    assert list(inspect.signature(Account).parameters) == ["balance", "log"]
    assert pickle.loads(pickle.dumps(account)).balance == 6


def test_a_class_keeps_its_own_new_options_and_errors():
    @df.pyflow
    class Odd:
        def __new__(cls, value):
            made = super().__new__(cls)
            made.value = value
            return made

        def options(self):
            return "mine"

    @df.pyflow
    class Plain:
        pass

    assert (Odd(3).value, Odd(3).options()) == (3, "mine")
    with pytest.raises(TypeError, match="takes no arguments"):
        Plain(1)


def test_constants_keywords_and_defaults_work_as_in_python():
    @df.graph
    def graph(x, y):
        return add(x), add(1, b=x), add(x, y, 100, y, scale=2), add(a=y, extra=x, scale=y), add(1, 2)

    assert graph.run(3, 5) == (13, 4, 226, 90, 3)


def test_a_graph_returns_a_stream_a_tuple_a_dict_or_nothing():
    seen = []
    assert df.graph(lambda x: relay(x)).run(1) == 1
    assert df.graph(lambda x: (x, relay(x))).run(1) == (1, 1)
    assert df.graph(lambda x: (x,)).run(1) == (1,)
    assert df.graph(lambda x: dict(zip("to", split(x), strict=True))).run(42) == {"t": 4, "o": 2}

    @df.graph
    def sink(x):
        apply(x, seen.append)

    assert sink.run("unread") is None
    assert seen == ["unread"]


def test_a_graph_without_inputs_gives_a_list():
    assert df.graph(lambda: add(1, 2)).run() == [3]


def test_settings_are_bound_into_a_new_graph_and_nested_graphs_are_inlined():
    @df.graph
    def inner(x, *, amount, scale=1):
        return add(x, amount, scale=scale)

    @df.graph
    def outer(x):
        return inner(inner.bind(amount=1)(x), amount=2, scale=10)

    assert inner.bind(amount=5).bind(scale=2).run(1) == 12
    assert [issue.code for issue in inner.validate().issues] == ["misconfig.option"]
    with raises("misconfig.option", "no setting 'amont'", "amount"):
        inner.bind(amont=1)
    with outer.start() as run:
        assert run(1) == 40
        assert list(run.stats()["nodes"]) == ["add", "add_2"]


def test_procs_share_one_object_on_one_thread_from_construction_to_close():
    log = []

    @df.graph
    def graph(x):
        account = Account(1, log=log)
        return account.deposit(x), account.double(x), account.negate(x)

    with graph.start() as run:
        assert list(run.map([1, 2, 3])) == [(2, 4, -1), (6, 12, -2), (15, 30, -3)]
    assert [step for step, _ in log] == ["init", "deposit", "deposit", "deposit", "close"]
    assert len({thread for _, thread in log} - {threading.get_ident()}) == 1


@pytest.mark.any_placement
def test_a_class_may_keep_an_sqlite_connection():
    @df.pyflow
    class Store:
        def __init__(self):
            self.db = sqlite3.connect(":memory:")
            self.db.execute("create table t (x)")

        def __call__(self, x):
            self.db.execute("insert into t values (?)", (x,))
            return self.db.execute("select sum(x) from t").fetchone()[0]

        def close(self):
            self.db.close()

    with df.graph(lambda x: Store()(relay(x))).start() as run:
        assert list(run.map(range(200)))[-1] == sum(range(200))


def test_options_per_use_leave_the_udf_alone():
    @dataclasses.dataclass
    class Scale:
        factor: int

        def __call__(self, x):
            return x * self.factor

    class Richer(Account):
        pass

    @df.graph
    def graph(x):
        x = df.pyflow(Scale, name="triple")(3)(x)
        x = df.pyflow(Account, name="bank")(0).deposit(x)
        x = Account.options(name="bank", queue_depth=1)(0).deposit(x)
        return Richer(100).deposit(Account(0).deposit(x))

    with graph.start() as run:
        assert run(2) == 106
        assert list(run.stats()["nodes"]) == ["triple", "bank", "bank_2", "Account", "Richer"]
    assert not hasattr(Scale, "options")


def test_any_callable_can_be_a_udf():
    negative, cube = df.pyflow(np.negative), df.pyflow(functools.partial(pow, exp=3))
    assert df.graph(lambda x: cube(negative(x))).run(2) == -8


def test_the_number_of_outputs_comes_from_the_annotation_or_the_option():
    @df.pyflow
    def maybe(x) -> tuple[int | df.Skip, int] | df.Skip:
        return df.SKIP if x == 0 else (df.SKIP if x == 1 else x, -x)

    @df.pyflow
    def many(x) -> tuple[int, ...]:
        return (x, x, x)

    @df.pyflow
    def nothing(x) -> None:
        pass

    @df.graph
    def graph(x):
        assert nothing(x) is None
        return *maybe(x), many(x), split.options(outputs=1)(x), *apply.options(outputs=2)(x, lambda x: [x, 7])

    with graph.start() as run:
        assert run(12) == (12, -12, (12, 12, 12), (1, 2), 12, 7)
        assert run(1)[:2] == (df.SKIP, -1)
        assert run(0)[:2] == (df.SKIP, df.SKIP)


def test_a_join_is_skipped_for_a_missing_message_unless_it_takes_none():
    @df.pyflow
    def pair(x, even: int | None):
        return x, even

    @df.graph
    def graph(x):
        even = apply(x, lambda x: df.SKIP if x % 2 else x)
        return add(x, even), pair(x, even)

    with graph.start(queue_depth=1) as run:
        assert list(run.map([1, 2, 3])) == [(df.SKIP, (1, None)), (4, (2, 2)), (df.SKIP, (3, None))]


def test_a_udf_sees_its_own_closure_and_calls_other_udfs_as_functions():
    lock, seen = threading.Lock(), []

    def note(x):
        with lock:
            seen.append(add(x, 1))

    through(note).run(1)
    assert seen == [2]


def test_a_constructor_or_a_udf_may_run_another_graph():
    @df.pyflow
    class Nested:
        def __init__(self):
            self.run = through(same).start()

        def __call__(self, x):
            return df.graph(lambda y: add(y)).run(self.run(x))

        def close(self):
            self.run.close()

    assert df.graph(lambda x: Nested()(x)).run(1) == 11


def test_a_long_chain_runs():
    with through(*[same] * 1000).start() as run:
        assert list(run.map(range(50))) == list(range(50))


def test_describe_shows_the_wiring():
    @df.graph
    def graph(x):
        tens, ones = split(x)
        return {"sum": add(tens, ones, scale=2)}

    assert graph.describe().splitlines() == [
        "graph graph(x)",
        "  split(x) -> any, any                               Python function, thread",
        "  add(split[0], split[1], scale=<constant>) -> any   Python function, thread",
        "  returns 'sum': add",
    ]


def _leak():
    streams = []
    df.graph(lambda x: streams.append(x)).validate()
    return streams[0]


def _recursive(x):
    return df.graph(_recursive)(x)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: relay(x) if x else x, "df.SKIP"),
        (lambda x: relay(x) if x == 1 else x, "df.SKIP"),
        (lambda x: x + 1, "inside a @df.pyflow function"),
        (lambda x: np.sqrt(x), "inside a @df.pyflow function"),
        (lambda x: [*relay(x)], "outputs=2"),
        (lambda x: relay(x, x), "too many positional arguments"),
        (lambda x: relay([x, x]), "inside a list"),
        (lambda x: relay(split(x)), "inside a tuple"),
        (lambda x: df.pyflow(lambda y: (x, y))(x), "holds a stream"),
        (lambda x: Account(x), "the constructor of Account is given a stream"),
        (lambda x: Account().deposit(x), "missing a required argument: 'balance'"),
        (lambda x: Account(1)(x), "Account.__call__ is not a method"),
        (lambda x: Account(1).close(x), "when the run closes"),
        (lambda x: Account(1) and x, "never called"),
        (lambda x: 5, "returns 5, which is no stream"),
        (lambda x: relay(_leak()), "another graph"),
        (lambda *x: x, "any number of inputs"),
        (_recursive, "no cycles"),
    ],
)
def test_bad_wiring_is_reported_at_the_user_s_line(function, words):
    graph = df.graph(function)
    report = graph.validate()
    assert not report.ok and report.issues[0].code == "misconfig.graph_shape"
    with raises("misconfig.graph_shape", words, "test_graphs.py:"):
        graph.start()


def test_a_graph_called_outside_a_graph_says_how_to_run_it():
    with raises("misconfig.graph_shape", "chain.run("):
        through(same)(1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"queue_dept": 1}, "did you mean queue_depth?"),
        ({"queue_depth": 0}, "from 1"),
        ({"queue_depth": True}, "from 1"),
        ({"outputs": -1}, "from 0"),
        ({"name": "two\nlines"}, "one line"),
        ({"placement": "moon"}, "not 'moon'"),
    ],
)
def test_a_bad_option_names_the_udf(options, words):
    with raises("misconfig.option", words) as caught:
        relay.options(**options)
    assert caught.value.node == "relay"


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("queue_depth", 0, ""),
        ("memory_limit", -1, ""),
        ("overflow", "spill", ""),
        ("errors", "no", "raise, log"),
    ],
)
def test_a_bad_argument_of_start_is_refused(name, value, words):
    with raises("misconfig.option", name, words):
        through(same).start(**{name: value})


def test_a_library_s_class_is_not_changed_and_a_copied_class_still_works():
    @dataclasses.dataclass(slots=True)
    @df.pyflow
    class Times:
        factor: int

        def __call__(self, x):
            return x * self.factor

    decoder = df.pyflow(json.JSONDecoder)
    graph = df.graph(lambda x: Times(json.JSONDecoder().decode("2"))(decoder().decode(x)))
    assert graph.run("21") == Times(2)(21) == 42


def test_every_public_name_is_in_the_docs():
    docs = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    for owner, prefix in [(df, "df."), (through(same), "graph."), (df.Run, "run."), (df.Spec(), "`.")]:
        assert [name for name in dir(owner) if name[0] != "_" and prefix + name not in docs] == []


def test_a_file_that_may_not_be_read_is_permission_denied(tmp_path):
    (tmp_path / "deploy.json").touch(mode=0)
    script = """
        from support.helpers import raises
        from support.udfs import same, through
        graph = through(same)
        assert graph.validate().ok
        with raises("io.permission_denied", "deploy.json"):
            graph.start(deploy="deploy.json")
    """
    succeed(*UNPRIVILEGED, *script_command(script), cwd=tmp_path)
