"""Folders around a tiny encoder, and what their answers should be by ONNX Runtime."""

import functools
import json

import numpy as np
import onnx.parser
from onnx import numpy_helper

from tests.networks.helpers import noise, oracle
from tests.text import folders

WIDTH, LENGTH = 16, 48
TEXTS = ["the thing", "", "naïve 日本語 🙂", "a line\nand another " * 20, " "]
_BODY = """
    count = Shape <start = 1> (input_ids)
    first = Slice(positions, zero, count, zero)
    words = Gather(embedding, input_ids)
    kinds = Gather(embedding, token_type_ids)
    placed = Add(words, first)
    x = Add(placed, kinds)
    across = Transpose <perm = [0, 2, 1]> (x)
    scores = MatMul(x, across)
    weights = Softmax(scores)
    mixed = MatMul(weights, x)
    projected = MatMul(mixed, projection)
    joined = Add(projected, x)
    last_hidden_state = LayerNormalization(joined, gains)
"""
_HEAD = """
    pooled = Gather <axis = 1> (last_hidden_state, start)
    logits = MatMul(pooled, head)
"""


@functools.cache
def model(labels=0, length="n"):
    """With `labels`, a cross-encoder."""
    inputs = ", ".join(
        f"int64[b, {length}] {name}" for name in ("input_ids", "attention_mask", "token_type_ids")
    )
    output = f"float[b, {labels}] logits" if labels else f"float[b, n, {WIDTH}] last_hidden_state"
    made = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        encoder ({inputs}) => ({output}) <int64[1] zero = {{0}}, int64 start = {{0}}>
        {{ {_BODY + _HEAD * bool(labels)} }}""")
    shapes = {
        "embedding": (folders.VOCABULARY, WIDTH),
        "positions": (LENGTH, WIDTH),
        "projection": (WIDTH, WIDTH),
        "gains": (WIDTH,),
        "head": (WIDTH, labels or 1),
    }
    for name, shape in shapes.items():
        made.graph.initializer.append(numpy_helper.from_array(noise(*shape) / 3, name))
    return made


def write(folder, labels=0, pooling=None, file="model.onnx", **settings):
    tokenizer = folders.tokenizer() | {"padding": None}
    pair = [*tokenizer["post_processor"]["single"], {"Sequence": {"id": "B", "type_id": 1}}]
    tokenizer["post_processor"] = tokenizer["post_processor"] | {"pair": pair}
    architecture = "TinyForSequenceClassification" if labels else "Tiny"
    config = {"max_position_embeddings": LENGTH, "architectures": [architecture]}
    folders.write(
        folder, model(labels), file, **{"tokenizer": tokenizer, "config": config} | settings
    )
    if pooling is not None:
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    return folder


def ids(text):
    return folders.compiled().encode(text).ids


@functools.cache
def _session(labels):
    return oracle(model(labels).SerializeToString())


def run(first, second=(), labels=0):
    row, kinds = [*first, *second], [0] * len(first) + [1] * len(second)
    feed = {"input_ids": row, "attention_mask": [1] * len(row), "token_type_ids": kinds}
    return _session(labels).run(None, {name: np.array([x]) for name, x in feed.items()})[0][0]


def vectors(texts, pool=lambda x: x.mean(0), length=LENGTH):
    pooled = np.array([pool(run(ids(text)[:length])) for text in texts])
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def scores(query, passages, labels=1):
    """For a query so short that only passages are cut."""
    first = ids(query)
    rows = [run(first, ids(text)[1 : LENGTH - len(first) + 1], labels) for text in passages]
    return np.array(rows).squeeze(1) if labels == 1 else np.array(rows)
