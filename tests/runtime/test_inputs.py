"""What is accepted as inputs and as `out`, and what is said when it is not."""

import ml_dtypes
import numpy as np
import onnx.parser
import pytest
from onnx import TensorProto as T
from onnx import helper

import manylane as ml
from manylane.runtime.copies import Copies
from tests.runtime import helpers as h

A = np.arange(6, dtype=np.float32).reshape(2, 3)
IMPORT = {"input_source": ml.MemorySource.IMPORT, "output_source": ml.MemorySource.IMPORT}


def unaligned(array):
    copy = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), offset=1)
    copy[...] = array
    return copy


AWKWARD = {
    "strided": lambda: np.repeat(A, 2, axis=1)[:, ::2],
    "fortran": lambda: np.asfortranarray(A),
    "big-endian": lambda: A.astype(">f4"),
    "unaligned": lambda: unaligned(A),
}
OTHER_FORMS = {
    "list": A.tolist,
    "integers": A.astype(int).tolist,
    "rows": lambda: list(A),
    "buffer": lambda: memoryview(A),
    "read-only": lambda: np.frombuffer(A.tobytes(), np.float32).reshape(2, 3),
}


@pytest.fixture
async def net(runtime):
    return await runtime.load(h.sum_and_difference())


async def test_any_form_of_the_same_numbers_gives_the_same_answer(net):
    for name, make in (AWKWARD | OTHER_FORMS).items():
        net.run({"a": A, "b": A})  # So that the shape has passed before.
        for outputs in (net.run({"a": make(), "b": A}), await net.infer({"b": A, "a": make()})):
            assert np.array_equal(outputs["sum"], 2 * A), name


async def test_outputs_go_by_name_and_position_and_belong_to_the_caller(net):
    outputs = await net.infer({"a": A, "b": -A})
    assert list(outputs) == ["sum", "gap"] == [info.name for info in net.outputs]
    assert outputs[1] is outputs["gap"] is outputs[-1]
    assert "gap" in outputs and 0 not in outputs and outputs.get("other") is None
    assert repr(outputs) == "Outputs('sum': float32[2, 3], 'gap': float32[2, 3])"
    assert min(outputs.timing.queue_us, outputs.timing.run_us, outputs.timing.cpu_us) > 0
    outputs["gap"][0] = 7
    await net.infer({"a": A, "b": A})
    assert outputs["gap"].tolist() == [[7, 7, 7], [6, 8, 10]]
    assert net.run({"a": A[:0], "b": A[:0]})["sum"].shape == (0, 3)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"a": A}, "missing input 'b': the network takes 'a', 'b'"),
        ({"a": A, "c": A}, "unknown input 'c' and missing input 'b'"),
        (A, "expected a dict with the keys 'a', 'b', got ndarray"),
        ({"a": A, "b": A[0]}, r"'b': expected rank 2, shape \[n, 3\], got rank 1, shape \[3\]"),
        ({"a": A.T, "b": A}, r"'a': expected shape \[n, 3\], got \[3, 2\]"),
        ({"a": A.astype(float), "b": A}, "'a': expected element type float32, got float64"),
        ({"a": [[1, 2, 3], [4]], "b": A}, "'a' cannot be made into an array"),
        ({"a": [["1", "2", "3"]], "b": A}, "'a': expected numbers of type float32, got text"),
        ({"a": [[1e300, 0, 0]], "b": A}, r"numbers that fit float32, got 1e\+300"),
        ({"a": None, "b": A}, "'a': expected an array of float32, got NoneType"),
        ({"a": np.ma.masked_less(A, 2), "b": A}, "masked"),
        ({"a": A, "b": np.zeros((3, 3), "f")}, "'n' is 2 in input 'a' but 3 in 'b'"),
        ({"a": np.broadcast_to(A[0], (1 << 40, 3)), "b": A}, "expected at most"),
    ],
)
async def test_a_bad_input_is_named_and_harms_nothing(runtime, net, inputs, message):
    net.run({"a": A, "b": A})
    with pytest.raises(ml.InputError, match=message):
        await net.infer(inputs)
    with pytest.raises(ml.InputError, match=message):
        net.run(inputs)
    assert np.array_equal(net.run({"a": A, "b": A})[0], 2 * A)
    assert runtime.statistics().networks[0].failed == 2


@pytest.mark.parametrize(
    ("element_type", "good", "bad"),
    [
        (T.UINT8, [0, 255, 2.0], [[256], [-1], [1.5], [float("nan")]]),
        (T.INT64, [-(2**63), 2**63 - 1], [[2**63], [2**70], [0.5], [1j]]),
        (T.UINT64, [2**64 - 1], [[-1]]),
        (T.BOOL, [True, 0], [[2]]),
        (T.FLOAT16, [0.5, float("inf")], [[1e6]]),
        (T.STRING, ["a", "ü"], [[1], np.array([b"a"]), np.zeros(1)]),
    ],
)
async def test_python_values_are_converted_only_if_they_fit(runtime, element_type, good, bad):
    net = await runtime.load(h.identity(element_type, ["n"]))
    assert (await net.infer(good))[0].tolist() == good
    assert net.run([])[0].shape == (0,)
    for value in bad:
        with pytest.raises(ml.InputError):
            net.run(value)


async def test_scalars_text_arrays_bfloat16_and_sequences(runtime):
    scalar = await runtime.load(h.identity(T.FLOAT, []))
    assert [scalar.run(x)[0].item() for x in (2, 2.0, np.float32(2))] == [2, 2, 2]
    text = await runtime.load(h.identity(T.STRING, ["n"]))
    assert text.run(np.array(["a", "bc"]))[0].tolist() == ["a", "bc"]
    brain = await runtime.load(h.identity(T.BFLOAT16, ["n"]))
    long = np.arange(10_000).astype(ml_dtypes.bfloat16)
    assert np.array_equal((await brain.infer(long))[0], long)
    items = helper.make_tensor_sequence_value_info("items", T.FLOAT, None)
    node = helper.make_node("ConcatFromSequence", ["items"], ["y"], axis=0)
    joiner = await runtime.load(h.model([node], [items], [h.info("y", shape=None)]))
    assert (await joiner.infer([A[0], [7]]))[0].tolist() == [0, 1, 2, 7]
    with pytest.raises(ml.InputError, match=r"'items\[1\]': expected element type float32"):
        joiner.run([A[0], np.arange(2)])


@pytest.mark.parametrize("count", [1, 64])
async def test_infer_copies_its_inputs_when_it_begins(count):
    gate = h.Gate()
    async with ml.Runtime(threads=1) as runtime:
        net = await runtime.load(h.linear(), debug_callback=gate)
        blocker = await gate.hold(net.infer(h.rows()))
        buffer, tasks = h.rows(0, count), []
        for seed in (1, 1, 2):
            buffer[...] = h.rows(seed, count)
            tasks.append((seed, await h.start(net.infer(buffer))))
        buffer[...] = 0
        gate.opened.set()
        await blocker
        for seed, task in tasks:
            assert h.is_linear(await task, h.rows(seed, count))


@pytest.mark.parametrize("count", [64, 2000])
def test_waiting_requests_for_one_array_share_one_copy_until_it_changes(count):
    copies, x = Copies(), h.rows(0, count)
    first, second = (copies.usable(x, True, None) for _ in range(2))
    assert first is second and not np.shares_memory(first, x)
    x[-1, -1] += 1
    assert np.array_equal(copies.usable(x, True, None), x) and first[-1, -1] == x[-1, -1] - 1


async def test_import_reads_in_place_and_refuses_what_it_cannot():
    gate = h.Gate()
    async with ml.Runtime(threads=1) as runtime:
        blocker = await runtime.load(h.linear(), debug_callback=gate)
        net = await runtime.load(h.sum_and_difference(), **IMPORT)
        held = await gate.hold(blocker.infer(h.rows()))
        a, total = np.zeros_like(A), np.empty_like(A)
        task = await h.start(net.infer({"a": a, "b": A}, out={"sum": total}))
        a[...] = A
        gate.opened.set()
        await held
        assert (await task)["sum"] is total
        assert np.array_equal(total, 2 * A)
        for make in [*AWKWARD.values(), A.tolist]:
            with pytest.raises(ml.InputError, match=r"input 'a' is .*IMPORT"):
                net.run({"a": make(), "b": A})
        for make in AWKWARD.values():
            with pytest.raises(ml.InputError, match=r"out 'sum' is .*IMPORT"):
                net.run({"a": A, "b": A}, out={"sum": make()})


async def test_out_may_have_any_layout_and_name_some_outputs(net):
    for make in [A.copy, *AWKWARD.values()]:
        outputs = await net.infer({"a": A, "b": -A}, out={"gap": (gap := make())})
        assert outputs["gap"] is gap
        assert np.array_equal(gap, 2 * A) and not outputs["sum"].any()


async def test_a_bad_out_is_refused(net):
    a, shared = A.copy(), A.copy()
    for out, message in [
        ({"total": shared}, "out names 'total', but the outputs are 'sum', 'gap'"),
        (shared, "out must be a dict"),
        ({"sum": a[::-1]}, "overlaps input 'a'"),
        ({"sum": shared, "gap": shared}, "overlaps out 'sum'"),
        ({"sum": A.astype(float)}, "expected element type float32"),
        ({"sum": np.empty((5, 3), "f")}, r"\[2, 3\], got float32\[5, 3\]"),
        ({"sum": OTHER_FORMS["read-only"]()}, "read-only"),
        ({"sum": A.tolist()}, "expected a NumPy array"),
    ]:
        with pytest.raises(ml.InputError, match=message):
            await net.infer({"a": a, "b": A}, out=out)


async def test_an_optional_sequence_is_not_a_tensor(runtime):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
    g (optional(seq(float[2])) x) => (int64 y) { s = OptionalGetElement(x)
    y = SequenceLength(s) }""")
    net = await runtime.load(model)
    assert (await net.infer({"x": (np.ones(2, np.float32),)}))["y"] == 1
    with pytest.raises(ml.InputError, match="a list of arrays"):
        await net.infer({"x": np.ones(2, np.float32)})
