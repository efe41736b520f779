"""Variables as state, against one LiteRT interpreter that is invoked again and again."""

import contextlib
import copy
from unittest import mock

import numpy as np
import pytest

import manylane as ml
from manylane.formats import read_model
from manylane.formats.tflite.schema import STATE_SLOTS
from manylane.optimizer import driver
from tests import zoo
from tests.tflite import engines
from tests.tflite.cases import CASES, I32, real, weight
from tests.tflite.programs import PROGRAMS, Script, below, handle, running_sum, starting, vector
from tests.tflite.writer import Value, const, fed, write

CELLS = {name: nets for name, nets in CASES.items() if nets[0].ops[0].kind in STATE_SLOTS}
MODELS = CELLS | PROGRAMS | {"resource variables": CASES["resource variables"]}


@pytest.fixture(scope="module")
def runtime():
    with ml.Runtime(threads=1) as runtime:
        yield runtime


def feeds_like(inputs, count=6):
    """Flags take turns, and a loop's counter starts so that it is sometimes skipped."""
    rng = np.random.default_rng(1)

    def draw(x, run):
        if x.dtype == bool:
            return np.full(x.shape, run % 3 != 1)
        if x.dtype == I32:
            return np.full(x.shape, run % 4, I32)
        spread = 2 if x.dtype.kind == "f" else 127
        return rng.uniform(-spread, spread, x.shape).astype(x.dtype)

    return [[draw(x, run) for x in inputs] for run in range(count)]


def play(net, feeds, handle=None):
    names = [info.name for info in net.inputs]
    return [[*net.run(dict(zip(names, x, strict=True)), handle=handle).values()] for x in feeds]


def stream(runtime, data, feeds, **keywords):
    net = runtime.load_blocking(data, state="auto", **keywords)
    with net.create_working_memory() as memory:
        return play(net, feeds, memory)


def assert_close(answers, expected):
    for outputs, wanted in zip(answers, expected, strict=True):
        for ours, theirs in zip(outputs, wanted, strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            if theirs.dtype.kind == "f":
                np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
            else:
                steps = int(theirs.dtype == np.int8)
                np.testing.assert_allclose(ours.astype(int), theirs.astype(int), rtol=0, atol=steps)


@pytest.mark.parametrize("name", MODELS)
def test_a_stream_agrees_with_litert(runtime, name):
    data, feeds = write(*MODELS[name]), feeds_like(MODELS[name][0].feed)
    expected = engines.litert_stream(data, feeds)
    assert_close(stream(runtime, data, feeds), expected)
    with pytest.raises(AssertionError):  # or the model would not need its state
        assert_close([engines.litert(data, inputs) for inputs in feeds], expected)


@pytest.mark.parametrize("name", MODELS)
def test_a_stream_can_be_forked_moved_and_reset(runtime, name):
    data, feeds = write(*MODELS[name]), feeds_like(MODELS[name][0].feed)
    expected, net = engines.litert_stream(data, feeds), runtime.load_blocking(data, state="auto")
    first, moved, copied = (net.create_working_memory() for _ in range(3))
    copied.set_state(first.get_state())
    play(net, feeds[:3], first)
    assert_close(play(net, feeds[:1]), expected[:1])
    moved.set_state(first.get_state())
    for memory in (first.fork(), first, moved):
        assert_close(play(net, feeds[3:], memory), expected[3:])
    first.reset()
    for memory in (first, copied):
        assert_close(play(net, feeds[:2], memory), expected[:2])


@pytest.mark.parametrize("name", ["UNIDIRECTIONAL_SEQUENCE_LSTM int8", "SVDF 2", "in_a_loop"])
def test_the_reference_backend_carries_state(runtime, name):
    data, feeds = write(*MODELS[name]), feeds_like(MODELS[name][0].feed)
    answers = stream(runtime, data, feeds, backends=["reference"])
    assert_close(answers, engines.litert_stream(data, feeds))


def test_models_that_share_a_compilation_keep_their_own_first_values(runtime):
    feeds = feeds_like([real(3).data], 2)

    def check(start):
        data = write(*running_sum(start))
        assert_close(stream(runtime, data, feeds), engines.litert_stream(data, feeds))

    check(weight(3))
    check(weight(3))
    with mock.patch.object(driver, "run_passes", wraps=driver.run_passes) as compiles:
        check(weight(3))
    assert not compiles.called
    check(const([0.0, 0.0, 0.0]))
    check(weight(3))


def test_a_cached_network_keeps_its_first_values(tmp_path):
    data, feeds = write(*PROGRAMS["running_sum"]), feeds_like([real(3).data], 2)
    for _ in range(2):
        with ml.Runtime(threads=1, network_cache=tmp_path) as runtime:
            assert_close(stream(runtime, data, feeds), engines.litert_stream(data, feeds))
            plain = play(runtime.load_blocking(data), feeds)
            assert_close(plain, [engines.litert(data, inputs) for inputs in feeds])


def test_a_loop_that_changes_a_declared_size_fails_its_run_and_keeps_the_state(runtime):
    main, body = Script(start := fed(0), once=1), Script(step := Value(I32))
    main.loop([start], 2, 3)
    body.assign("v", body.join([body.read("v"), weight(1)], vector(4)))
    counted = body.gives(body.op("ADD", [step, const(1)], Value(I32)))
    data = write(main.gives(main.read("v")), starting(v=(first := weight(3))), below(1), counted)
    net = runtime.load_blocking(data, state="auto")
    with net.create_working_memory() as memory:
        with pytest.raises(ml.InputError, match="v/next"):
            net.run(np.array(0, I32), handle=memory)
        np.testing.assert_array_equal(net.run(np.array(1, I32), handle=memory)[0], first.data)


def test_every_operator_with_variable_tensors_has_a_float_and_a_quantized_case():
    operators = [nets[0].ops[0] for nets in CELLS.values()]
    tested = {(op.kind, op.inputs[2].scale is None) for op in operators}
    assert tested == {(kind, is_float) for kind in STATE_SLOTS for is_float in (False, True)}


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name != "cell_in_a_loop"])
def test_without_state_each_run_is_a_first_one(runtime, name):
    data, net = write(*PROGRAMS[name]), runtime.load_blocking(write(*PROGRAMS[name]))
    assert not read_model(data).state
    for inputs in feeds_like(PROGRAMS[name][0].feed, 3):
        outputs = net.run({x.name: value for x, value in zip(net.inputs, inputs, strict=True)})
        assert_close([outputs.values()], [engines.litert(data, inputs)])


def test_a_real_lstm_agrees_with_litert(runtime):
    data = zoo.path("tflm_mnist_lstm_f32.tflite").read_bytes()
    feeds = feeds_like([np.zeros((1, 28, 28), np.float32)])
    assert_close(stream(runtime, data, feeds), engines.litert_stream(data, feeds))


def with_open_batch(name):
    """Declared for a batch of one, as converters write it."""
    (net,) = copy.deepcopy(CASES[name])
    op = net.ops[0]
    axis = int(getattr(op.options, "timeMajor", False))
    shape = list(op.inputs[0].shape)
    op.inputs[0].fields = {
        "shape": [*shape[:axis], 1, *shape[axis + 1 :]],
        "shapeSignature": [*shape[:axis], -1, *shape[axis + 1 :]],
    }
    for slot in STATE_SLOTS[op.kind]:
        op.inputs[slot].shape = (1, *op.inputs[slot].shape[1:])
    return write(net)


@pytest.mark.parametrize(
    "name",
    [
        *("RNN", "LSTM", "SVDF 2", "SVDF int8", "BIDIRECTIONAL_SEQUENCE_LSTM"),
        *("UNIDIRECTIONAL_SEQUENCE_LSTM plain", "UNIDIRECTIONAL_SEQUENCE_LSTM int8"),
    ],
)
def test_state_takes_the_size_of_an_open_batch(runtime, name):
    feeds = feeds_like(CASES[name][0].feed)
    expected = engines.litert_stream(write(*CASES[name]), feeds)
    assert_close(stream(runtime, with_open_batch(name), feeds), expected)


def test_quantized_state_is_stored_as_integers_that_start_at_their_zero_point():
    graph = read_model(write(*CASES["UNIDIRECTIONAL_SEQUENCE_LSTM int8"]), with_variables=True)
    for tensors in (graph.inputs[1:], graph.outputs[1:]):
        described = [(x.dtype, x.shape, x.quantization.zero_point) for x in tensors]
        assert described == [(np.int8, (2, 4), 3), (np.int16, (2, 4), 0)]
    assert [pair.input for pair in graph.state] == [x.name for x in graph.inputs[1:]]
    assert [pair.output for pair in graph.state] == [x.name for x in graph.outputs[1:]]
    np.testing.assert_array_equal(graph.state[0].initial, np.full((2, 4), 3, np.int8), strict=True)
    assert graph.state[1].initial is None


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("running_sum", {"sum": (3,)}),
        ("growing", {"history": (None,)}),
        ("in_a_branch", {"a": (3,), "b": (3,)}),
        ("in_a_loop", {"tests": (1,), "sum": (3,)}),
        ("assigned_in_the_first_run", {"runs": (1,), "sum": (3,)}),
    ],
)
def test_only_variables_that_change_are_state(name, shapes):
    graph = read_model(write(*PROGRAMS[name]), with_variables=True)
    assert [pair.input for pair in graph.state] == list(shapes)
    for tensors in (graph.inputs, graph.outputs):
        assert [x.info.shape for x in tensors[-len(shapes) :]] == list(shapes.values())


def test_names_that_clash_are_numbered(runtime):
    main, start = Script(x := real(3), once=1), Script()
    x.fields = {"name": "a/b"}
    names = [("a/b", ""), ("b", "a"), ("a/b#2/next", "")]
    totals = [main.add_to(main.find(*name), x) for name in names]
    for name in names:
        start.assign(start.find(*name), weight(3))
    totals[0].fields = {"name": "a/b#3/next"}
    data, feeds = write(main.gives(*totals), start.gives()), feeds_like([x.data])
    graph = read_model(data, with_variables=True)
    assert [x.name for x in graph.inputs] == ["a/b", "a/b#2", "a/b#3", "a/b#2/next"]
    assert len({x.name for x in graph.outputs}) == 6
    assert_close(stream(runtime, data, feeds), engines.litert_stream(data, feeds))


def replaced(first, then, into=None):
    main = Script(x := real(3), once=1)
    main.read("v", into or Value(first.dtype, first.shape))
    return main.assign("v", then).gives(x), starting(v=first)


def strings():
    text = np.frombuffer(np.int32([1, 12, 13]).tobytes() + b"a", np.uint8)
    words = [const(text, fields={"type": 5, "shape": [1]}) for _ in range(2)]
    return replaced(*words, Value(object, (1,)))


def started_late():
    main, once = Script(x := real(3)).assign("v", weight(3)), Script(once=1)
    main.ops += once.ops
    return main.gives(main.add_to("v", x)), starting(v=weight(3))


def started_by_a_loop():
    start, body = Script(), Script(step := Value(I32))
    start.assign("v", start.loop([const(0)], 2, 3)[0])
    main = Script(x := fed(1), once=1)
    counted = body.gives(body.op("ADD", [step, const(1)], Value(I32)))
    return main.gives(main.add_to("v", x)), start.gives(), below(2), counted


def never_started():
    main = Script(x := real(3))
    return [main.gives(main.add_to("v", x))]


def retyped_in_a_branch():
    main = Script(flag := fed([True]), once=1)
    main.branch([flag], [], 2, 3)
    return main.gives(main.read("v")), starting(v=weight(3)), starting(v=const([1])), starting()


@pytest.mark.parametrize(
    ("nets", "cause"),
    [
        (replaced(weight(3), const([1, 2, 3])), "holds both float32 and int32"),
        (replaced(weight(3), weight(4)), r"changes shape from \[3\] to \[4\]"),
        (replaced(weight(3), weight(3, 1), Value()), "changes shape"),
        (replaced(weight(3), weight(3), Value(shape=(3, 1))), "rank is both 1 and 2"),
        (retyped_in_a_branch(), "holds both int32 and float32"),
        (strings(), "does not hold numbers"),
        (started_late(), "used before the CALL_ONCE"),
        (started_by_a_loop(), "cannot be computed at load"),
        (never_started(), "read before it is assigned"),
    ],
)
def test_a_variable_that_cannot_be_carried_is_named(nets, cause):
    with pytest.raises(ml.ModelError, match=f"variable 'v' .*{cause}"):
        read_model(write(*nets), with_variables=True)


def test_a_handle_that_depends_on_the_run_is_refused():
    main, then, otherwise = Script(flag := fed([True]), once=1), Script(), Script()
    main.branch([flag], [chosen := handle()], 2, 3)
    nets = main.gives(main.read(chosen)), starting(a=weight(3), b=weight(3))
    data = write(*nets, then.gives(then.find("a")), otherwise.gives(otherwise.find("b")))
    with pytest.raises(ml.UnsupportedError, match="handle whose variable depends on the run"):
        read_model(data, with_variables=True)


@pytest.mark.filterwarnings("error")
def test_a_damaged_file_gives_a_graph_or_an_error_of_ours():
    rng = np.random.default_rng(0)
    for nets in MODELS.values():
        original = write(*nets)
        for _ in range(8):
            data = bytearray(original)
            for position in rng.integers(8, len(data), size=rng.integers(1, 4)):
                data[position] = rng.choice([0, 1, 2, 3, 127, 255, rng.integers(256)])
            with contextlib.suppress(ml.ModelError, ml.UnsupportedError):
                read_model(data, with_variables=True)
