"""The rest of the C++ API, and `flow_func`, which must behave the same."""

import numpy as np
import pytest
from support.helpers import CPP, raises
from support.udfs import PATIENCE, apply, count_up, eventually, pair

import dflowc as df
from dflowc import flow_func as ff

pytestmark = pytest.mark.any_placement


def read(msg):
    return int(msg.get_tensor().get_data())


def number(context, value):
    msg = context.alloc_tensor_msg((), np.int64)
    msg.get_tensor().get_mutable_data()[...] = value
    return msg


@df.pyflow
class Streams:
    inits = calls = total = 0

    @ff.init_wrapper
    def init(self, params):
        self.affinity, self.weights = params.get_attr("affinity", 0), params.get_attr("weights", None)
        self.inits += 1
        return ff.FLOW_FUNC_ERR_INIT_AGAIN if self.inits < 3 else ff.FLOW_FUNC_SUCCESS

    @ff.proc_wrapper(outputs=1)
    def count(self, context, inputs):
        self.calls += 1
        if self.calls % 2:
            return ff.FLOW_FUNC_ERR_PROC_PENDING
        msg = number(context, self.inits * 100 + self.calls)
        if self.calls == 6:
            msg.set_flow_flags(ff.FlowFlag.EOS)
        return context.set_output(0, msg)

    @ff.proc_wrapper(outputs=1)
    def add(self, context, inputs):
        self.total += read(inputs[0])
        context.set_output(0, np.int64(self.total))

    @ff.proc_wrapper(outputs=2)
    def drain(self, context, queues: list[ff.FlowMsgQueue]):
        with pytest.raises(TimeoutError):
            queues[0].dequeue(0.001)
        context.set_output(1, number(context, -1))
        for msg in queues[0]:
            for index in range(read(msg)):
                context.set_output(0, number(context, self.total))
                context.set_output(1, number(context, index))

    @ff.proc_wrapper
    def sizes(self, context, inputs):
        tensors = inputs[0].get_tensor_list()
        out = context.alloc_tensor_list_msg([(), (len(tensors),)], [np.int64] * 2)
        count, doubled = (tensor.get_mutable_data() for tensor in out.get_tensor_list())
        for tensor in tensors:
            tensor.get_mutable_data()[...] *= 2
        count[...], doubled[...] = len(tensors), [tensor.get_data() for tensor in tensors]
        context.set_output(0, out)

    @ff.proc_wrapper
    def fail(self, context, inputs):
        if read(inputs[0]) < 0:
            context.raise_exception(5, 60)
        context.set_output(0, inputs[0])

    @ff.proc_wrapper
    def catch(self, context, inputs):
        while exception := context.get_exception():
            self.total += sum(exception)
        if inputs:
            context.set_output(0, number(context, self.total))

    @ff.proc_wrapper
    def place(self, context, inputs):
        cells = range(5, -1, -1)
        config = ff.BalanceConfig(
            self.affinity, ff.BalanceWeight(2, 3, self.weights), [divmod(each, 3) for each in cells]
        )
        return context.set_multi_outputs(0, [number(context, each) for each in cells], ff.OutOptions(config))


OUTPUTS = {**dict.fromkeys(["count", "add", "sizes", "fail", "catch", "place"], 1), "drain": 2}


@pytest.fixture(
    params=[Streams, df.cpp_udf(CPP / "streams.cpp", "Streams", outputs=OUTPUTS)], ids=["ff", "C++"]
)
def udf(request):
    return request.param


def test_a_proc_without_inputs_is_a_source_and_init_and_proc_are_retried(udf):
    assert df.graph(lambda: udf().count()).run() == [302, 304, 306]


def test_a_queue_proc_shares_its_object_and_its_outputs_wait_for_room(udf):
    @df.graph
    def graph(amount, times):
        node = udf()
        total, index = node.drain(times)
        return node.add(amount), index, pair(total, index)

    with graph.start(queue_depth=1) as run:
        assert run.pull(1, PATIENCE).value == -1
        run.push(np.int64(7), input="amount")
        assert run.pull(0, PATIENCE).value == 7
        run.push(np.int64(100), input="times")
        eventually(lambda: run.stats()["nodes"]["pair"]["calls"] > 0)
        assert run.stats()["nodes"]["pair"]["calls"] < 10
        run.close_input()
        assert [sample.value for sample in run if sample.output == 2] == [(7, index) for index in range(100)]


def test_a_queue_proc_can_have_no_replicas(udf):
    with raises("misconfig.option", "no replicas") as caught:
        df.graph(lambda x: udf.options(replicas=2)().drain(x)).start()
    assert caught.value.node == "Streams"


def test_tensor_lists(udf):
    @df.graph
    def graph(n):
        gathered = df.gather(count_up(n))
        return udf().sizes(gathered), gathered

    (count, doubled), untouched = graph.run(np.int64(3))
    assert (count, doubled.tolist(), untouched) == (3, [0, 2, 4], [0, 1, 2])


def test_an_exception_fails_one_transaction_and_reaches_a_catcher_once(udf):
    @df.graph
    def graph(x):
        checked = udf().fail(x)
        return udf.options(catch_exceptions=True)().catch(checked), pair(x, checked)

    with graph.start() as run:
        assert run(np.int64(1))[0] == 0
        with raises("runtime.udf_failed", "code 5"):
            run(np.int64(-1))
        assert run(np.int64(1)) == (65, (1, 1))
        assert run.stats()["nodes"]["pair"]["calls"] == 2


def replicas_of_cells(udf, balance, replicas, **attributes):
    @df.graph
    def graph(x):
        cells = udf.options(balance=balance)(**attributes).place(x)
        where = apply.options(replicas=replicas)(cells, lambda _: df.context().replica)
        return df.gather(pair(cells, where))

    cells, where = zip(*graph.run(0), strict=True)
    assert cells == tuple(range(6))
    first_seen = list(dict.fromkeys(where))
    return [first_seen.index(replica) for replica in where]


def test_positions_weights_and_affinity_choose_the_replica(udf):
    assert replicas_of_cells(udf, "scatter", 3) == [0, 0, 1, 1, 2, 2]
    assert replicas_of_cells(udf, "scatter", 2, weights=[5, 1, 1, 1, 1, 1]) == [0, 1, 1, 1, 1, 1]
    assert replicas_of_cells(udf, "gather", 2, affinity=1) == [0, 0, 0, 1, 1, 1]
    assert replicas_of_cells(udf, "gather", 3, affinity=2) == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize(
    ("balance", "attributes", "words"),
    [
        ("scatter", {"affinity": 1}, "allows no affinity"),
        ("gather", {}, "needs a row or column"),
        (None, {}, "only a node with balance"),
        ("scatter", {"weights": [1]}, "one weight"),
    ],
)
def test_a_bad_balance_names_the_node(udf, balance, attributes, words):
    with raises("misconfig.option", words) as caught:
        replicas_of_cells(udf, balance, 1, **attributes)
    assert caught.value.node == "Streams"


def test_flow_func_messages_metadata_and_statuses(tmp_path):
    @df.pyflow
    class Stamp:
        def __init__(self, prefix):
            self.prefix = prefix

        @ff.proc_wrapper(outputs=1)
        def __call__(self, context, inputs):
            if inputs[0].get_value() == "stop":
                return ff.FLOW_FUNC_FAILED
            text = (
                self.prefix
                + context.get_attr("suffix")
                + context.get_user_data()
                + context.get_name().encode()
            )
            msg = context.alloc_raw_data_msg(len(text))
            msg.get_raw_data()[:] = text
            msg.set_transaction_id(inputs[0].get_transaction_id() + 10)
            return context.set_output(0, msg)

    df.graph(lambda x: Stamp(prefix=b"a", suffix=b"b")(x)).save(tmp_path)
    with df.load(tmp_path).start() as run:
        [sample] = run.stream(None, user_data=b"c")
        assert (sample.value, sample.trans_id) == (b"abcStamp", 11)
        with raises("runtime.node_failed", "returned 564000"):
            run("stop")


def test_an_exception_in_a_queue_proc_fails_one_transaction_in_its_place():
    @df.pyflow
    class Checker:
        @ff.proc_wrapper(queues=True)
        def __call__(self, context, queues):
            for msg in queues[0]:
                if msg.get_value() == "bad":
                    msg.set_ret_code(3)
                context.set_output(0, msg)

    with df.graph(lambda x: Checker()(x)).start() as run:
        for value in ("a", "bad", "c"):
            run.push(value)
        assert run.pull(timeout=PATIENCE).value == "a"
        with raises("runtime.udf_failed", "code 3") as caught:
            run.pull(timeout=PATIENCE)
        assert (caught.value.trans_id, run.pull(timeout=PATIENCE).value) == (2, "c")
