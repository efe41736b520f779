"""What a file says beside its operators, and files that are damaged or unsupported."""

import contextlib
import io
import struct
import zipfile

import numpy as np
import pytest

import manylane as ml
from manylane.formats.tflite import model as parts
from manylane.formats.tflite import read_tflite
from manylane.graph import Quantization
from tests.tflite import engines
from tests.tflite.cases import CASES
from tests.tflite.writer import Net, Op, Value, assemble, const, fed, options, pack, table, write


def addition(**keywords):
    return Net([Op("ADD", [fed([1.0, 2.0], **keywords), const([10.0, 20.0])], [Value()])])


def signature(key, subgraph, inputs, outputs):
    inputs, outputs = (
        [table("TensorMap", name=name, tensorIndex=index) for name, index in side.items()]
        for side in (inputs, outputs)
    )
    fields = {"inputs": inputs, "outputs": outputs}
    return table("SignatureDef", signatureKey=key, subgraphIndex=subgraph, **fields)


def with_zip(data, **files):
    stream = io.BytesIO(data)
    with zipfile.ZipFile(stream, "a", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return stream.getvalue()


def test_signatures_name_the_inputs_and_outputs():
    model = assemble(addition(), Net([Op("SUB", [fed(0.0), fed(0.0)], [Value()])]))
    model.signatureDefs = [
        signature("subtract", 1, {"a": 1, "b": 0}, {"difference": 2}),
        signature("add", 0, {"x": 0}, {"sum": 2}),
    ]
    with ml.Runtime(threads=1) as runtime:
        first = runtime.load_blocking(pack(model))
        assert first.run({"x": [1.0, 1.0]})["sum"].tolist() == [11, 21]
        assert first.run({"t0": [1.0, 1.0]})["sum"].tolist() == [11, 21]
        second = runtime.load_blocking(pack(model), signature="subtract")
        assert second.run({"a": 1.0, "b": 5.0})["difference"] == 4
        with pytest.raises(ml.UsageError, match=r"'divide'.*'subtract', 'add'"):
            runtime.load_blocking(pack(model), signature="divide")


def test_inputs_and_outputs_show_their_quantization_and_open_dimensions():
    x = fed([[1, 2]], np.uint8, scale=0.5, zero=3, fields={"shapeSignature": [-1, 2]})
    graph = read_tflite(write(Net([Op("QUANTIZE", [x], [Value(np.int8, scale=0.25, zero=-1)])])))
    assert graph.inputs[0].info.shape == graph.outputs[0].info.shape == (None, 2)
    assert graph.inputs[0].quantization == Quantization(0.5, 3)
    assert graph.outputs[0].quantization == Quantization(0.25, -1)


def test_an_output_may_be_an_input_a_constant_or_listed_twice():
    net = addition()
    net.outputs = [*net.ops[0].inputs, *net.outputs, *net.outputs]
    results = engines.manylane(write(net), net.feed)
    assert [each.tolist() for each in results] == [[1, 2], [10, 20], [11, 22], [11, 22]]


def test_metadata_and_embedded_files(monkeypatch):
    model = assemble(addition())
    model.metadata = [table("Metadata", name="author", buffer=len(model.buffers))]
    model.buffers.append(table("Buffer", data=list(b"\xffme")))
    data = with_zip(pack(model), labels=b"cat\n" * 100)
    assert read_tflite(data).metadata == {"author": b"\xffme", "labels": b"cat\n" * 100}
    monkeypatch.setattr(parts, "MAX_EMBEDDED_BYTES", 399)
    with pytest.raises(ml.ModelError, match="limit"):
        read_tflite(data)


def test_a_buffer_may_follow_the_flatbuffer():
    model = assemble(net := addition())
    model.buffers[1] = table("Buffer", offset=1001, size=8)
    data = pack(model).ljust(1001, b"\0") + struct.pack("<2f", 100, 200)
    assert engines.manylane(data, net.feed)[0].tolist() == [101, 202]
    with pytest.raises(ml.ModelError, match="cut short"):
        read_tflite(data[:-1])


def test_string_constants():
    stored = const(list(struct.pack("<4i", 2, 16, 19, 21) + "cat\u00e9".encode()), np.uint8)
    stored.fields = {"type": 5, "shape": [2]}
    net = Net([Op("GATHER", [stored, fed([1, 0])], [Value(object)])])
    assert engines.manylane(write(net), net.feed)[0].tolist() == ["\u00e9", "cat"]


@pytest.mark.parametrize("name", ["UNIDIRECTIONAL_SEQUENCE_LSTM plain", "resource variables"])
def test_variables_start_fresh_in_each_run(name):
    with ml.Runtime(threads=1) as runtime:
        net = runtime.load_blocking(write(*CASES[name]))
        first, second = (net.run(CASES[name][0].feed[0])[0] for _ in range(2))
    np.testing.assert_array_equal(first, second)


def test_quantized_data_is_moved_as_integers():
    for name in ["RESHAPE", "PAD", "UNPACK", "GATHER", "ARG_MAX", "SPACE_TO_BATCH_ND"]:
        assert not [
            layer for layer in read_tflite(write(*CASES[name])).layers if "Linear" in layer.op
        ]


def test_everything_unsupported_is_named_at_once():
    a, b, c, d = (Value(shape=(2, 2)) for _ in range(4))
    shuffled = options("FullyConnected", weightsFormat=1)
    branches = options("If", thenSubgraphIndex=1, elseSubgraphIndex=1)
    main = Net(
        [
            Op("FlexErf", [fed(np.ones((2, 2), np.float32))], [a]),
            Op("FULLY_CONNECTED", [a, a], [b], shuffled),
            Op("IF", [fed([True]), b], [c], branches),
            Op("ADD", [c, c], [d], options("Add", fusedActivationFunction=5)),
            Op("NEG", [d], [Value(fields={"type": 14})]),
        ]
    )
    with pytest.raises(ml.UnsupportedError) as caught:
        read_tflite(write(main, Net([Op("SKIP_GRAM", [a], [b])], [a])))
    for cause in ["FlexErf", "shuffled", "SKIP_GRAM", "activation number 5", "type number 14"]:
        assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("operand", "cause"),
    [
        (const([1, 2], np.int8, scale=float("nan")), "not finite"),
        (const([1, 2], np.int8, scale=-1.0), "negative"),
        (const([1, 2], np.int8, scale=1.0, zero=128), "zero point"),
        (const([1, 2], np.int8, scale=[1.0, 2.0, 3.0]), "3 scales"),
        (const([1, 2], np.int8, scale=[1.0, 2.0], axis=1), "axis 1"),
        (const([1.0], fields={"shape": [2]}), "needs 8 bytes"),
        (const([1.0], fields={"shape": [-2]}), "negative"),
        (const([1.0], fields={"shape": [1 << 30, 1 << 30]}), "limit"),
        (const([1.0], fields={"buffer": 9}), "buffer 9"),
        (Value(), "before anything writes it"),
    ],
)
def test_a_bad_tensor_is_refused(operand, cause):
    with pytest.raises(ml.ModelError, match=cause):
        read_tflite(write(Net([Op("NEG", [operand], [Value()])])))


def test_a_subgraph_that_calls_itself_is_refused():
    call = options("StableHLOComposite", decompositionSubgraphIndex=0)
    with pytest.raises(ml.ModelError, match="nested"):
        read_tflite(write(Net([Op("STABLEHLO_COMPOSITE", [fed(1.0)], [Value()], call)])))


@pytest.mark.filterwarnings("error")
def test_a_damaged_file_gives_a_graph_or_an_error_of_ours():
    rng = np.random.default_rng(0)
    files = [write(*nets) for nets in CASES.values()] + [with_zip(write(addition()), labels=b"cat")]
    for original in files:
        with pytest.raises(ml.ModelError):
            read_tflite(original[: rng.integers(len(original) // 3)])
        for _ in range(8):
            data = bytearray(original)
            for position in rng.integers(len(data), size=rng.integers(1, 4)):
                data[position] = rng.choice([0, 1, 2, 127, 128, 255, rng.integers(256)])
            with contextlib.suppress(ml.ModelError, ml.UnsupportedError):
                read_tflite(bytes(data))
