"""`placement="ray"`: what is particular to it. `--placement=ray` runs the shared suite there."""

import dataclasses
import logging
import os
import re
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from support.cluster import count_message_batches, living_actors
from support.commands import run_script, script_command, started
from support.helpers import CPP, ROOT, deploy_file, is_running, raises, write
from support.models import scaling
from support.udfs import PATIENCE, Gate, Journal, apply, count_up, eventually, relay, same, through

import dflowc as df
from dflowc import flow_func as ff

pytestmark = pytest.mark.ray
FRAME = np.arange(1 << 20, dtype=np.int32).reshape(1024, 1024)


def on_ray(*functions, **options):
    return through(*functions, placement="ray", **options)


@pytest.fixture(scope="module")
def other(cluster):
    with cluster.host("other") as host:
        yield host


def test_resources_choose_the_host_and_env_and_devices_reach_the_actor(other, tmp_path):
    def where(_):
        import ray

        context = df.context()
        names = ("HOST_NAME", "GREETING", "CUDA_VISIBLE_DEVICES")
        return *map(os.environ.get, names), context.device, ray.get_runtime_context().get_node_id()

    entry = {"placement": "ray", "resources": {"other": 0.5}, "devices": "3,5", "env": {"GREETING": "grüß"}}
    deploy = deploy_file(tmp_path, 1, where=entry)
    with through(where, balance="stream").start(deploy=deploy) as run:
        found = {run(0, stream_id=number) for number in range(2)}
        assert found == {("other", "grüß", each, each, other.node_id) for each in "35"}
        stats = run.stats()["nodes"]["where"]
        assert len(stats["hosts"]) == len(set(stats["pids"])) == len(living_actors()) == 2
    assert living_actors() == []


def test_libraries_models_and_modules_are_sent_once_to_a_host_without_a_compiler(
    cluster, tmp_path, monkeypatch
):
    from dflowc._remote.artifacts import Artifacts

    write(tmp_path / "late_package/__init__.py", "from .part import FACTOR")
    write(tmp_path / "late_package/part.py", "import late_sibling\nFACTOR = late_sibling.TEN")
    write(tmp_path / "late_sibling.py", "TEN = 10")
    monkeypatch.syspath_prepend(tmp_path)
    shipped, ship = [], Artifacts.upload
    monkeypatch.setattr(
        Artifacts, "upload", lambda artifacts, digest: shipped.append(digest) or ship(artifacts, digest)
    )

    def late(x):
        import late_package

        assert str(tmp_path) not in sys.path
        return x * late_package.FACTOR

    path = scaling(tmp_path / "m.onnx", 3, save_as_external_data=True, size_threshold=0, location="weights")
    there = {"placement": "ray", "resources": {"bare": 0.5}, "replicas": 2, "group": "g"}

    @df.graph
    def graph(x):
        x = df.cpp_udf(CPP / "scale.cpp", "Scale").options(**there)(factor=2.0)(x)
        return apply.options(**there)(df.onnx_model(path).options(**there)(x), late)

    with cluster.host("bare"):
        for _ in range(2):
            assert graph.run(np.ones((1, 4), np.float32)).tolist() == [[60] * 4]
    cached = [each.name for each in (cluster.caches["bare"] / "shipped").iterdir()]
    assert sorted(shipped) == sorted(cached) and len(cached) >= 4
    assert any((cluster.caches["bare"] / "shipped").glob("*/weights"))


@pytest.mark.parametrize(
    ("name", "ours"), [("architecture", "riscv64"), ("Python", "CPython 3.99"), ("dflowc", "99")]
)
def test_a_host_that_is_unlike_the_driver_is_refused_by_name(name, ours, monkeypatch):
    from dflowc._remote.ray import actor_class

    actor_class.actor_class()
    facts = actor_class._facts()
    monkeypatch.setattr(actor_class, "_facts", lambda: {**facts, name: ours})
    with raises("misconfig.version", "same", "127.0.0.1", f"{name} is {facts[name]}, and here {ours}"):
        on_ray(same).start()
    assert living_actors() == []


def test_resources_that_are_lacking_or_taken_fail_the_start_in_the_stated_time(monkeypatch):
    with on_ray(same, resources={"head": 1}).start() as holder:
        monkeypatch.setenv("DFLOWC_RAY_TIMEOUT", "0.5")
        with raises("misconfig.option", "within 0.5 s", "needs GPU=1 on one host", "any has is GPU=0"):
            on_ray(same, resources={"num_gpus": 1}).start()
        with raises("misconfig.option", "needs head=1", "only head=0 free"):
            on_ray(same, resources={"head": 1}).start()
        holder.replace("same", apply, str)
        assert holder(1) == "1"
    assert living_actors() == []


def test_ctrl_c_ends_the_wait_for_resources():
    threading.Timer(0.5, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        on_ray(same, resources={"nowhere": 1}).start()
    assert living_actors() == []


def test_a_chain_sends_many_messages_to_a_message_batch_and_only_its_head_hears_from_the_driver(monkeypatch):
    sent = count_message_batches(monkeypatch)
    with on_ray(same, same, same).start() as run:
        run(0)
        sent.clear()
        assert list(run.map(range(20_000))) == list(range(20_000))
    assert len(sent) == 1 and sum(sent.values()) < 20_000 / 16
    assert [node["calls"] for node in run.stats()["nodes"].values()] == [20_001] * 3


def test_large_arrays_between_hosts_do_not_pass_through_the_driver(other, monkeypatch):
    import ray

    def on(host, **options):
        return apply.options(placement="ray", resources={host: 0.1}, **options)

    @df.graph
    def graph(number):
        frame = on("head")(number, lambda number: FRAME + number)
        rows = on("other", batch=df.Batch(3, 0.01))(frame, lambda frames: frames[:, 1:] * 2)
        both = df.pyflow(lambda x, y: int(x[-1, -1] + y[-1, -1]), placement="ray")
        return both(frame, on("head")(rows, lambda x: x[1:]))

    with graph.start() as run:
        get, largest = ray.get, []
        monkeypatch.setattr(ray, "put", None)
        monkeypatch.setattr(
            ray, "get", lambda *args, **kwargs: largest.append(got := get(*args, **kwargs)) or got
        )
        assert list(run.map(range(12))) == [3 * (FRAME.size - 1 + number) for number in range(12)]
        assert largest and not any(isinstance(got, list) and list in map(type, got) for got in largest)


def test_no_stored_message_is_freed_before_its_readers_have_it(other):
    with on_ray(np.negative, np.abs, replicas=2).start() as run:
        results = run.map(np.full(20_000, number) for number in range(1500))
        assert [each[0] for each in results] == list(range(1500))


def test_a_group_passes_arrays_and_objects_by_reference():
    def forbid_the_store(_):
        import threading

        import ray

        ray.put = None
        frame = FRAME.copy()
        return frame, (threading.Lock(), frame.ctypes.data)

    there = {"placement": "ray", "group": "g"}

    @df.graph
    def graph(x):
        frame, note = df.pyflow(forbid_the_store, outputs=2, **there)(x)
        frame = relay.options(**there)(relay.options(**there)(frame))
        return df.pyflow(lambda frame, note: frame.ctypes.data == note[1], **there)(frame, note)

    with graph.start() as run:
        assert all(run.map(range(40)))
        assert len({node["pids"][0] for node in run.stats()["nodes"].values()}) == 1


@dataclasses.dataclass
class Box:
    array: np.ndarray


def test_objects_logs_and_prints_cross_hosts_and_processes(capsys, caplog):
    def chat(box):
        print("hello")
        logging.getLogger("mine").warning("careful")
        return Box(box.array + 1)

    @df.graph
    def graph(box):
        box = apply.options(placement="process")(box, lambda box: Box(box.array * 2))
        return relay.options(placement="process")(apply.options(placement="ray", name="far")(box, chat))

    result = graph.run(Box(FRAME))
    assert isinstance(result, Box) and np.array_equal(result.array, FRAME * 2 + 1)
    assert "[far] hello\n" in capsys.readouterr().out and "[far] careful" in caplog.text


def test_a_node_that_gives_several_messages_keeps_their_order_and_the_later_ones():
    @df.pyflow(placement="ray")
    class Stutter:
        @ff.proc_wrapper(outputs=1)
        def __call__(self, context, inputs):
            for _ in range(1 + (context_number(inputs) % 50 == 20)):
                context.set_output(0, inputs[0])

    def context_number(inputs):
        return inputs[0].get_transaction_id()

    seen = Journal()
    graph = df.graph(
        lambda x: df.gather(apply.options(placement="ray")(Stutter()(x), lambda x: seen.append(int(x)) or 0))
    )
    with graph.start() as run:
        counts = list(map(len, run.map(np.arange(1, 200))))
    assert counts == [1 + (number % 50 == 20) for number in range(1, 200)] and list(seen) == sorted(seen)


def test_a_chain_is_cancelled_suspended_and_resumed_in_its_middle():
    gate = Gate()
    with on_ray(same, gate, str).start() as run:
        first, *others = (run.submit(number) for number in range(6))
        gate.await_entry()
        others.pop(1).cancel()
        assert [node["state"] for node in run.stats()["nodes"].values()][1:] == ["CallFlowFunc", "Ready"]
        run.suspend("gate")
        gate.open()
        assert first.result() == "0" and {each.exception().code for each in others} == {"runtime.suspended"}
        run.resume("gate")
        assert list(run.map(range(100, 200))) == list(map(str, range(100, 200)))
    assert gate.seen == [0, *range(100, 200)]


@pytest.mark.parametrize("size", [1, FRAME.size])
def test_each_member_of_a_busy_chain_is_replaced_and_nothing_is_lost(size):
    def step(version):
        def add(x):
            time.sleep(0.001)
            return x + version

        return add

    is_done = False
    with on_ray(step(0), step(0), step(0)).start() as run:
        results = run.map(np.zeros((1, size), np.int32) for _ in iter(lambda: is_done, True))
        firsts = []
        for number, name in enumerate(("add_2", "add", "add_3"), 1):
            firsts.append(int(next(results)[0, 0]))
            run.replace(name, apply, step(1))
            while firsts[-1] < number:
                firsts.append(int(next(results)[0, 0]))
        is_done = True
        assert firsts == sorted(firsts) and all(each[0, 0] == 3 for each in results)
    assert run.stats()["failed"] == 0


def test_a_slow_consumer_holds_the_chain_back():
    with df.graph(lambda n: on_ray(lambda x: FRAME + x, np.negative)(count_up(n))).start() as run:
        run.push(10_000)
        eventually(
            lambda: (
                run.stats()["nodes"]["count_up"]["state"] == "RepublishOutputData"
                and "output 0" in run.explain()
            )
        )
        assert run.stats()["nodes"]["lambda"]["calls"] < 50
        assert [run.pull().value[0, 0] for _ in range(100)] == list(range(0, -100, -1))
        run.close()


def test_a_call_that_never_returns_is_killed_by_close(caplog):
    gate = Gate()
    run = on_ray(same, gate).start()
    run.push(0)
    gate.await_entry()
    run.close(0.1)
    assert "gate did not return, and was killed" in caplog.text and living_actors() == []


@pytest.mark.parametrize("ending", ["killed", "exit", "shutdown"])
def test_a_driver_that_is_killed_or_ends_with_its_run_open_leaves_no_actor(cluster, ending):
    script = """
        import ray
        from ray import shutdown

        run = df.graph(lambda x: df.pyflow(lambda x: x, placement="ray")(x)).start()
        print(run.stats()["nodes"]["lambda"]["pids"][0], flush=True)
        run.submit(ending := input())
        if ending == "shutdown":
            shutdown()
            assert "closed" in repr(run) and not ray.is_initialized()
    """
    environment = {**os.environ, "RAY_ADDRESS": cluster.address}
    with started(script_command(script), env=environment, stdin=subprocess.PIPE) as driver:
        pid = int(driver.stdout.readline())
        assert len(living_actors()) == 1
        if ending == "killed":
            driver.kill()
        _, errors = driver.communicate(f"{ending}\n", timeout=PATIENCE)
    assert ending == "killed" or (driver.returncode == 0 and "Traceback" not in errors), errors
    eventually(lambda: not is_running(pid) and living_actors() == [])


def test_an_address_where_nothing_listens_fails_the_start_in_the_stated_time(monkeypatch):
    import ray

    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    monkeypatch.setenv("DFLOWC_RAY_TIMEOUT", "0")
    with raises("io.connection_failed", "at 127.0.0.1:1", "Connection refused"):
        on_ray(same).start()


def test_the_page_runs_on_a_local_cluster_of_its_own():
    [block] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/ray.md").read_text(), re.DOTALL)
    result = run_script(block)
    assert result.returncode == 0 and "[0, 1, 4, 9, 16]" in result.stdout, result.stderr
    assert living_actors() == []
