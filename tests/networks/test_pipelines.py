"""Pipelines of strings, laid out as scikit-learn's exporter does it, beside ONNX Runtime."""

import numpy as np
import onnx.parser
import pytest
from onnx import helper

import manylane as ml
from tests.operators.oracle import normal, run_onnxruntime

ENCODED = """
g (string[N, 1] town, float[N, 1] age, string[N, 2] tags) => (string[N] label, scores {more})
<int64[1] first = {{0}}, int64[1] last = {{2}}, int64[2] rows = {{-1, 6}}> {{
    all = Concat<axis = 1>(town, tags)
    a = Gather<axis = 1>(all, first)
    b = Gather<axis = 1>(all, last)
    c = ai.onnx.ml.OneHotEncoder<cats_strings = ["Oslo", "Köln", "", "Rome"], zeros = {zeros}>(a)
    d = ai.onnx.ml.OneHotEncoder<cats_strings = ["new", "Oslo"]>(b)
    e = ai.onnx.ml.LabelEncoder<keys_strings = ["old", "new"], values_floats = [2.0, 3.0]>(b)
    hot = Concat<axis = -1>(c, d)
    flat = Reshape(hot, rows)
    x = Concat<axis = 1>(flat, e, age)
    label, p = ai.onnx.ml.LinearClassifier<classlabels_strings = ["no", "yes", "maybe"],
        coefficients = {weights}, intercepts = [0.0, 0.1, 0.2], post_transform = "SOFTMAX">(x)
    scores = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes", "maybe"]>(p)
}}"""
FEED = {
    "town": np.array([["Köln"], ["new"], [""], ["Oslo"]], object),
    "age": normal(4, 1),
    "tags": np.array([["a", "new"], ["b", "Oslo"], ["c", "old"], ["d", "?"]], object),
}


def parsed(text):
    opsets = '["": 18, "ai.onnx.ml": 2, "com.microsoft": 1]'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: {opsets}> {text}")


def encoded(zeros=1, more=""):
    weights = normal(24).round(2).astype(float).tolist()
    return parsed(ENCODED.format(zeros=zeros, more=more, weights=weights)).SerializeToString()


def assert_agrees(net, model, feed):
    for got, want in zip(net.run(feed).values(), run_onnxruntime(model, feed), strict=True):
        if isinstance(want, list):
            assert got == [pytest.approx(row, abs=1e-6) for row in want]
        else:
            assert (got.dtype, got.tolist()) == (want.dtype, want.tolist())


def test_strings_are_numbered_once_and_the_tables_survive_the_cache(tmp_path):
    for is_cached in (False, True):
        with ml.Runtime(threads=1, network_cache=tmp_path) as runtime:
            assert any(tmp_path.rglob("*")) or not is_cached
            net = runtime.load_blocking(encoded())
            for rows in (4, 1):
                assert_agrees(net, encoded(), {name: x[:rows] for name, x in FEED.items()})
            in_python = [layer.op for layer in net.layers if layer.backend != "cpu"]
            assert sorted(in_python) == ["Intern", "Lookup", "ai.onnx.ml.ZipMap"]
            # Only the encoder that has fewer categories than there are classes makes its columns.
            assert [layer.op for layer in net.layers].count("Equal") == 1
            assert net.inputs[0].dtype == object


@pytest.mark.parametrize("more", [", string[N, 1] b", ", string[N, 3] all"])
def test_strings_that_are_needed_stay_strings(more):
    with ml.Runtime(threads=1) as runtime:
        assert_agrees(runtime.load_blocking(encoded(more=more)), encoded(more=more), FEED)


@pytest.mark.parametrize(
    "options", [{"backends": ["reference"]}, {"debug_callback": lambda *_: None}, {"max_batch": 4}]
)
def test_other_ways_to_run(options):
    with ml.Runtime(threads=1) as runtime:
        assert_agrees(runtime.load_blocking(encoded(), **options), encoded(), FEED)


def test_names_are_written_to_the_callers_array():
    with ml.Runtime(threads=1) as runtime:
        net, label = runtime.load_blocking(encoded()), np.empty(4, object)
        assert net.run(FEED, out={"label": label})["label"] is label
        assert label.tolist() == run_onnxruntime(encoded(), FEED)[0].tolist()
        with pytest.raises(ml.InputError, match="out 'label'"):
            net.run(FEED, out={"label": label[:3]})


def test_bad_strings_are_refused():
    with ml.Runtime(threads=1) as runtime:
        net = runtime.load_blocking(encoded(zeros=0))
        with pytest.raises(ml.InputError, match="element 1 is not one of the categories"):
            net.run(FEED)
        with pytest.raises(ml.InputError, match="'town': expected elements of type str, got int"):
            net.run(FEED | {"town": np.full((4, 1), 7, object)})
        with pytest.raises(ml.InputError, match="cannot take"):
            net.run(FEED | {"age": FEED["age"][:1]})


def test_imputed_strings_are_numbered_too():
    model = parsed("""g (string[N, 1] town) => (y) <string[1] usual = {"Oslo"}> {
        gap = ai.onnx.ml.LabelEncoder<
            keys_strings = [""], values_int64s = [1], default_int64 = 0>(town)
        is_gap = Cast<to = 9>(gap)
        filled = Where(is_gap, usual, town)
        y = ai.onnx.ml.OneHotEncoder<cats_strings = ["Köln", "Oslo"]>(filled)
    }""").SerializeToString()
    with ml.Runtime(threads=1) as runtime:
        net = runtime.load_blocking(model)
        assert net.run(FEED["town"])[0][:, 0].tolist() == [[1, 0], [0, 0], [0, 1], [0, 1]]
        assert [layer.op for layer in net.layers if layer.backend != "cpu"] == ["Intern"]


def test_strings_are_reshaped_by_each_requests_own_shapes():
    model = parsed("g (string[N] x, int64[2] to) => (y) { y = Reshape(x, to) }")
    with ml.Runtime(threads=1) as runtime:
        net = runtime.load_blocking(model)
        for count, to in [(4, [2, -1]), (4, [2, -1]), (6, [2, -1]), (6, [3, -1])]:
            x = np.array([*"abcdef"[:count]], object)
            assert net.run({"x": x, "to": to})[0].tolist() == x.reshape(to).tolist()


def test_a_text_classifier(tmp_path):
    model = parsed("""g (string[N] text) => (string[N] label, scores) {
        lower = StringNormalizer<case_change_action = "LOWER", locale = "C">(text)
        words = com.microsoft.Tokenizer<
            mark = 0, mincharnum = 1, pad_value = "#", tokenexp = "[a-z]+">(lower)
        counts = TfIdfVectorizer<max_gram_length = 2, min_gram_length = 1, max_skip_count = 0,
            mode = "TF", pool_strings = ["good", "bad", "not", "good"], ngram_counts = [0, 2],
            ngram_indexes = [0, 1, 2]>(words)
        label, p = ai.onnx.ml.LinearClassifier<classlabels_strings = ["sad", "glad"],
            coefficients = [0.0, 1.0, 2.0, 1.0, 0.0, 0.0], intercepts = [0.0, 0.1]>(counts)
        scores = ai.onnx.ml.ZipMap<classlabels_strings = ["sad", "glad"]>(p)
    }""").SerializeToString()
    feed = {"text": np.array(["Not GOOD.", "good, good and bad", "", "bad"], object)}
    for _ in ("compiled", "cached"):
        with ml.Runtime(threads=1, network_cache=tmp_path) as runtime:
            assert_agrees(net := runtime.load_blocking(model), model, feed)
            net.run(feed, out={"label": (label := np.empty(4, object))})
            assert label.tolist() == ["sad", "glad", "glad", "sad"]


def test_a_vocabulary_counts_against_the_budget():
    def vocabulary(size):
        model = parsed("g (string[1] x) => (y) { y = ai.onnx.ml.LabelEncoder(x) }")
        tables = {"keys_strings": [f"{n:0500}" for n in range(size)], "values_int64s": range(size)}
        model.graph.node[0].attribute.extend(helper.make_attribute(*x) for x in tables.items())
        return model

    with ml.Runtime(threads=1) as runtime:
        runtime.set_tenant("a", memory_budget=8 << 20, strict=True)
        small = [runtime.load_blocking(vocabulary(1 + n), tenant="a") for n in range(12)]
        assert small[-1].run(np.array([f"{3:0500}"], object))[0] == 3
        with pytest.raises(ml.OverloadedError):
            for n in range(12):
                runtime.load_blocking(vocabulary(1500 + n), tenant="a")
