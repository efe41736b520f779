"""The ai.onnx.ml operators, and those on text."""

import numpy as np
import onnx
import pytest

from manylane import ModelError
from tests.operators.oracle import Fed, check, f32, i64, normal, one_node, run

X = Fed(normal(40, 4))
GAPPY = Fed(np.where(normal(40, 4, seed=1) > 1, np.nan, X.array.round(1)))
WORDS = Fed(np.array([["b", "é"], ["z", "a"]], object))


def ml(op, *inputs, **options):
    check(f"ai.onnx.ml.{op}", *inputs, **options)


def numbers(count, seed=0):
    return normal(count, seed=seed).tolist()


def trees(prefix, columns, weights=np.asarray):
    """Five trees of depth three, with weights for each of `columns` on every leaf."""
    rng = np.random.default_rng(0)
    tree, node = np.indices((5, 15)).reshape(2, -1)
    is_leaf = node >= 7
    modes = np.char.add("BRANCH_", rng.choice(["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"], 75))
    attributes = {
        "nodes_treeids": tree,
        "nodes_nodeids": node,
        "nodes_modes": np.where(is_leaf, "LEAF", modes),
        "nodes_featureids": rng.integers(0, 4, 75),
        "nodes_values": normal(75).round(1),
        "nodes_truenodeids": np.where(is_leaf, 0, 2 * node + 1),
        "nodes_falsenodeids": np.where(is_leaf, 0, 2 * node + 2),
        "nodes_missing_value_tracks_true": rng.integers(0, 2, 75),
        f"{prefix}_treeids": tree[is_leaf].repeat(len(columns)),
        f"{prefix}_nodeids": node[is_leaf].repeat(len(columns)),
        f"{prefix}_ids": np.tile(columns, 40),
        f"{prefix}_weights": weights(normal(40 * len(columns)) / 8),
    }
    return {name: values.tolist() for name, values in attributes.items()}


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_tree_regressor(aggregate):
    settings = {"n_targets": 3, "base_values": numbers(3), "aggregate_function": aggregate}
    ml("TreeEnsembleRegressor", GAPPY, **trees("target", [0, 2, 1]), **settings)


@pytest.mark.parametrize(
    ("labels", "attributes"),
    [
        (3, trees("class", [0, 1, 2]) | {"post_transform": "SOFTMAX", "base_values": numbers(3)}),
        (3, trees("class", [0, 1, 2], np.abs)),
        (2, trees("class", [0], np.abs)),
        (2, trees("class", [0])),
        (2, trees("class", [0]) | {"post_transform": "LOGISTIC"}),
        (2, trees("class", [0]) | {"post_transform": "LOGISTIC", "base_values": [0.2]}),
    ],
)
def test_tree_classifier(labels, attributes):
    settings = {"outputs": 2, **attributes}
    ml("TreeEnsembleClassifier", GAPPY, classlabels_int64s=[7, 3, 5][:labels], **settings)
    ml("TreeEnsembleClassifier", GAPPY, classlabels_strings=["a", "b", "c"][:labels], **settings)


@pytest.mark.parametrize(
    ("table", "value", "cause"),
    [
        ("nodes_truenodeids", 0, "do not form trees"),
        ("nodes_truenodeids", 99, "does not exist"),
        ("nodes_featureids", 4, "has 4 features"),
        ("nodes_featureids", -1, "out of range"),
        ("target_ids", 1, "out of range"),
    ],
)
def test_damaged_trees_are_refused(table, value, cause):
    attributes = trees("target", [0])
    attributes[table][1] = value
    with pytest.raises(ModelError, match=cause):
        run(*one_node("ai.onnx.ml.TreeEnsembleRegressor", [X], n_targets=1, **attributes))


@pytest.mark.parametrize("transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"])
def test_linear_models(transform):
    model = {"coefficients": numbers(12), "intercepts": numbers(3), "post_transform": transform}
    ml("LinearClassifier", X, outputs=2, classlabels_strings=["a", "b", "c"], **model)
    ml("LinearRegressor", X, targets=3, **model)


def test_probit():
    model = {"coefficients": [1.0], "post_transform": "PROBIT"}
    (y,) = run(*one_node("ai.onnx.ml.LinearRegressor", [Fed(f32([0.5], [0.975], [0]))], **model))
    np.testing.assert_allclose(y.ravel(), [0, 1.959964, -np.inf], atol=1e-5)


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("classes", [2, 3, 4])
def test_support_vectors(kernel, classes):
    count, pairs = 2 * classes + 1, classes * (classes - 1) // 2
    shared = {
        "kernel_type": kernel,
        "kernel_params": [0.3, 0.5, 3.0],
        "support_vectors": numbers(4 * count),
    }
    ml("SVMRegressor", X, n_supports=count, coefficients=numbers(count), rho=[0.3], **shared)
    shared |= {
        "classlabels_ints": list(range(1, classes + 1)),
        "vectors_per_class": [3] + [2] * (classes - 1),
        "coefficients": numbers(count * (classes - 1)),
        "rho": numbers(pairs),
    }
    ml("SVMClassifier", X, outputs=2, **shared)
    ml("SVMClassifier", X, outputs=2, prob_a=[-0.8] * pairs, prob_b=numbers(pairs, 1), **shared)


def test_preprocessing():
    ml("Scaler", X, offset=numbers(4), scale=numbers(4, 1))
    for norm in ("MAX", "L1", "L2"):
        ml("Normalizer", Fed(np.vstack([X.array, f32(0, 0, 0, 0)])), norm=norm)
    ml("Binarizer", X, threshold=0.3)
    ml("Imputer", GAPPY, imputed_value_floats=numbers(4), replaced_value_float=np.nan)
    ml("ArrayFeatureExtractor", X, i64(3, 0))
    ml("ArrayFeatureExtractor", i64(5, 6, 7), Fed(i64([2], [0])))
    ml("FeatureVectorizer", X, X, inputdimensions=[5, 3])


def test_encoders():
    ml("OneHotEncoder", WORDS, cats_strings=["a", "b", "é"])
    ml("OneHotEncoder", Fed(f32(1, 4, 2)), cats_int64s=[2, 1])
    ml("LabelEncoder", WORDS, keys_strings=["a", "é"], values_floats=[1.5, 2.0], default_float=9.0)
    ml("LabelEncoder", GAPPY, keys_floats=[np.nan, 0.5], values_strings=["gap", "half"])
    for x in (WORDS, Fed(i64(4, 0))):
        ml("CategoryMapper", x, cats_strings=["a", "b"], cats_int64s=[4, 2])
    ml("ZipMap", X, classlabels_strings=["a", "b", "c", "d"])
    ml("ZipMap", X, classlabels_int64s=[4, 3, 2, 1])
    ml("ZipMap", Fed(normal(3, 2)), classlabels_int64s=[1, 0])


def test_old_label_encoders():
    classes = {"classes_strings": ["é", "b", "a"], "ml_version": 1}
    ml("LabelEncoder", WORDS, default_int64=7, **classes)
    ml("LabelEncoder", Fed(i64(2, -1, 3, 0)), default_string="?", **classes)
    ml("LabelEncoder", Fed(i64(1, 2)), keys_int64s=[1, 1], values_int64s=[5, 6], ml_version=2)


@pytest.mark.parametrize("maxsplit", [0, 1, 2, 9])
def test_splitting_on_whitespace(maxsplit):
    text = Fed(np.array([" up the  hill ", "", "  ", "down "], object))
    check("StringSplit", text, outputs=2, maxsplit=maxsplit)


@pytest.mark.parametrize(
    ("action", "expected"), [("LOWER", ["grüßen", "ii", "ᾳ"]), ("UPPER", ["GRÜßEN", "İI", "ᾼ"])]
)
def test_case_changes_one_character_into_one(action, expected):
    words = Fed(np.array(["Grüßen", "ΟΔΟΣ", "İi", "ᾳ"], object))
    model = one_node("StringNormalizer", [words], case_change_action=action, stopwords=["οδοσ"])
    assert run(*model)[0].tolist() == expected


def test_counting_words():
    text = Fed(np.array([list("abcabba"), list("ccbacab")], object))
    settings = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 1}
    pool = {"pool_strings": list("ababca"), "ngram_counts": [0, 2], "ngram_indexes": [3, 0, 1, 2]}
    for mode in ("TF", "IDF", "TFIDF"):
        check("TfIdfVectorizer", text, mode=mode, weights=numbers(4), **settings, **pool)
    shared = pool | {"ngram_indexes": [1, 0, 1, 0]}
    check("TfIdfVectorizer", text, mode="TFIDF", weights=numbers(4), **settings, **shared)


@pytest.mark.parametrize(("least", "most", "skips"), [(1, 3, 0), (2, 3, 2), (3, 3, 1), (1, 1, 5)])
def test_counting_longer_grams(least, most, skips):
    pool = {"pool_int64s": [2, 0, 0, 1, 1, 1, 0, 1, 2, 2, 2, 0], "ngram_counts": [0, 2, 6]}
    lengths = {"min_gram_length": least, "max_gram_length": most, "max_skip_count": skips}
    x = Fed(np.random.default_rng(0).integers(0, 4, (3, 90)))
    check("TfIdfVectorizer", x, mode="TF", ngram_indexes=[5, 1, 0, 7, 2, 3], **pool, **lengths)


@pytest.mark.parametrize(
    "rule",
    [
        {"tokenexp": "[a-zA-Z0-9_]+", "mincharnum": 2, "mark": 0},
        {"separators": [" ", "(,|;)"], "mincharnum": 1, "mark": 1},
        {"tokenexp": r"\b\w\w+\b", "mincharnum": 1, "mark": 0},
        {"tokenexp": r"[\da-n']+", "mincharnum": 1, "mark": 1},
        {"separators": [""], "mincharnum": 1, "mark": 0},
        {"tokenexp": ".", "mincharnum": 1, "mark": 1},
        {"tokenexp": "[a-z]|[a-z]+,[a-z]+", "mincharnum": 1, "mark": 0},
        {"tokenexp": "qu|uick|na|aïve", "mincharnum": 3, "mark": 1},
        {"tokenexp": "z*", "mincharnum": 1, "mark": 1},
        {"separators": ["o|own", r"\b"], "mincharnum": 1, "mark": 0},
    ],
)
def test_tokenizer(rule):
    text = Fed(np.array(["a quick,brown  fox", "naïve;\nok", ""], object))
    check("com.microsoft.Tokenizer", text, pad_value="#", **rule)


@pytest.mark.parametrize(
    ("op", "attributes", "expected"),
    [
        ("DictVectorizer", {"int64_vocabulary": [3, 7, 1]}, [[2.5, 0, 4]]),
        ("DictVectorizer", {"int64_vocabulary": [3, 7, 3]}, [[2.5, 0, 2.5]]),
        ("CastMap", {}, [[4, 2.5]]),
        ("CastMap", {"map_form": "SPARSE", "max_map": 5, "cast_to": "TO_INT64"}, [[0, 4, 0, 2, 0]]),
    ],
)
def test_maps(op, attributes, expected):
    model = onnx.load_from_string(one_node(f"ai.onnx.ml.{op}", [X], **attributes)[0])
    values = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [])
    model.graph.input[0].type.CopyFrom(
        onnx.helper.make_map_type_proto(onnx.TensorProto.INT64, values)
    )
    (y,) = run(model.SerializeToString(), {"x0": {3: 2.5, 1: 4.0}})
    assert y.tolist() == expected
