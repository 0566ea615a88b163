"""Failures that no caller received are raised at the run's end."""

import pytest
from support.helpers import raises
from support.udfs import PATIENCE, apply, eventually, fail_on_bad, same, through, values

import dflowc as df

pytestmark = pytest.mark.any_placement


def feed(run, *items):
    for item in items:
        run.push(item)
    run.close_input()


@df.pyflow
def dying(*items):
    yield from items
    raise OSError("the mount is gone")


def test_a_loop_goes_on_after_failures_and_leaving_raises_the_first_with_the_count():
    with (
        raises("runtime.udf_failed", "2 failures", 'errors="log"') as caught,
        through(fail_on_bad).start() as run,
    ):
        feed(run, "a", "bad", "b", "bad")
        got = values(run)
    assert (got, caught.value.trans_id, caught.value.report["failures"]) == (["a", "b"], 2, 2)


def test_with_errors_log_they_are_only_logged_but_a_caller_still_gets_its_own(caplog):
    with through(fail_on_bad).start(errors="log") as run:
        with raises("runtime.udf_failed"):
            run("bad")
        feed(run, "a", "bad", "b", "bad")
        assert next(iter(run)).value == "a"
        run.wait()
    assert caplog.text.count("runtime.udf_failed") == 2


@pytest.mark.parametrize("outputs", [0, 1])
def test_a_sink_s_failures_are_logged_at_once_are_counted_and_hold_nothing_up(outputs, caplog):
    @df.graph
    def sink(x):
        apply.options(outputs=outputs)(x, fail_on_bad)

    with raises("runtime.udf_failed") as caught, sink.start() as run:
        run.push("bad")
        eventually(lambda: "a bad item" in caplog.text)
        for _ in range(1100):
            run.push("bad", timeout=PATIENCE)
    assert caplog.text.count("runtime.udf_failed") == 1101
    assert (caught.value.trans_id, caught.value.report["failures"]) == (1, 1101)


@pytest.mark.parametrize("errors", ["raise", "log"])
def test_a_dead_source_is_always_raised_and_no_bad_record_hides_it(errors):
    graph = df.graph(lambda: through(fail_on_bad)(dying("a", "bad", "b")))
    with raises("runtime.udf_failed", "mount is gone", "rest of its data"), graph.start(errors=errors) as run:
        got = values(run)
    assert got == ["a", "b"]


def test_without_a_with_block_the_loop_itself_raises_a_dead_source_at_its_end():
    run, got = df.graph(lambda: dying(1, 2)).start(errors="log"), []
    with raises("runtime.udf_failed", "mount is gone"):
        got.extend(sample.value for sample in run)
    run.close()
    assert got == [1, 2]


def test_a_failed_close_is_raised_even_with_errors_log():
    @df.pyflow
    class Upload:
        def __call__(self, x) -> None: ...

        def close(self):
            raise OSError("no network")

    with raises("runtime.udf_failed", "no network"), df.graph(lambda x: Upload()(x)).start(errors="log"):
        pass


def test_drops_are_counted_and_not_raised():
    with through(same).start() as run:
        run.suspend("same")
        feed(run, 1, 2)
        assert values(run) == []
    assert run.stats()["dropped"] == 2


def test_a_udf_that_uses_another_closed_run_has_failed_and_does_not_end_the_loop():
    def nested(x):
        if x == "bad":
            raise df.DflowError("runtime.closed", "another run is closed", facts={"ends_run": True})
        return x

    with raises("runtime.udf_failed", "another run"), through(nested).start() as run:
        feed(run, "bad", "a")
        got = values(run)
    assert got == ["a"]
