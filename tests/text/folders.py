"""Folders as exporters leave them, around a tiny decoder and a tokenizer of bytes."""

import functools
import json

import numpy as np
import onnx
import tokenizers
from onnx import helper, numpy_helper

from tests.networks import decoder as tiny
from tests.networks.helpers import noise, oracle

SPECIAL = ["<s>", "</s>", "<|turn|>"]
BOS, EOS, TURN = range(3)
MERGES = [("t", "h"), ("th", "e"), ("Ġ", "a"), ("i", "n"), ("Ã", "©")]
VOCABULARY = len(SPECIAL) + 256 + len(MERGES)
CONTEXT = 700
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
TEMPLATE = """{{ bos_token }}{% for message in messages %}
{{ message.role }}: {{ message.content }}<|turn|>
{% endfor %}
{% if add_generation_prompt %}assistant: {% endif %}"""


@functools.cache
def tokenizer():
    """What `tokenizer.json` holds."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = map(chr, [*shown, *range(256, 512 - len(shown))])
    words = [*SPECIAL, *alphabet, *map("".join, MERGES)]
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": at, "content": word, "special": True}
            | dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
            for at, word in enumerate(SPECIAL)
        ],
        "pre_tokenizer": BYTE_LEVEL,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, _sequence("A")],
            "pair": [_sequence("A"), _sequence("B")],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        },
        "decoder": BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": {w: at for at, w in enumerate(words)}, "merges": MERGES},
    }


def _sequence(name):
    return {"Sequence": {"id": name, "type_id": 0}}


@functools.cache
def compiled():
    return tokenizers.Tokenizer.from_str(json.dumps(tokenizer())).compile()


def decoder(positions=False, branch=False):
    """With optimum's names. A wrong position or `use_cache_branch` changes its answers."""
    model = onnx.load_from_string(tiny.decoder())
    graph, names = model.graph, {"ids": "input_ids", "mask": "attention_mask"}
    for cache in tiny.CACHES:
        part = f"{cache[1:]}.{'key' if cache[0] == 'k' else 'value'}"
        names |= {f"past_{cache}": f"past_key_values.{part}", f"present_{cache}": f"present.{part}"}
    for value in [*graph.input, *graph.output]:
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    shapes = {"embedding": (VOCABULARY, tiny.WIDTH), "w_logits": (tiny.WIDTH, VOCABULARY)}
    for weight in graph.initializer:
        if weight.name in shapes:
            weight.CopyFrom(numpy_helper.from_array(noise(*shapes[weight.name]) / 4, weight.name))
    graph.output[0].type.tensor_type.shape.dim[2].dim_value = VOCABULARY

    def before(output, *nodes):
        at = next(at for at, node in enumerate(graph.node) if node.output[0] == output)
        graph.node[at].input[0] = nodes[-1].output[0]
        for node in reversed(nodes):
            graph.node.insert(at, node)

    node, kinds = helper.make_node, onnx.TensorProto
    if positions:
        graph.input.append(helper.make_tensor_value_info("position_ids", kinds.INT64, [1, "L"]))
        before("real", node("Transpose", ["position_ids"], ["given"]))
    if branch:
        graph.input.append(helper.make_tensor_value_info("use_cache_branch", kinds.BOOL, [1]))
        before(
            "half_angles",
            node("Greater", ["old", "zero"], ["has_past"]),
            node("Xor", ["has_past", "use_cache_branch"], ["is_wrong"]),
            node("Where", ["is_wrong", "nothing", "real"], ["checked"]),
        )
    return model


def write(folder, model=None, file="model.onnx", **settings):
    """Each keyword is a JSON file, which None leaves out."""
    (folder / file).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model or decoder(), folder / file)
    usual = {
        "tokenizer": tokenizer(),
        "config": {"max_position_embeddings": CONTEXT, "eos_token_id": EOS},
        "tokenizer_config": {"bos_token": "<s>", "chat_template": TEMPLATE},
    }
    for name, content in (usual | settings).items():
        if content is not None:
            (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@functools.cache
def _session():
    return oracle(decoder().SerializeToString())


def greedy(prompt, count, session=None, depth=None):
    """ONNX Runtime's tokens, with the caches passed by hand."""
    session, ids, answer = session or _session(), [*prompt], []
    taken = {each.name: each.shape for each in session.get_inputs()}
    caches = {
        name: np.zeros((1, shape[1], 0, depth or shape[3]), np.float32)
        for name, shape in taken.items()
        if name.startswith("past")
    }
    wanted = ["logits", *(name.replace("past_key_values", "present") for name in caches)]
    while len(answer) < count:
        end = len(prompt) + len(answer)
        feed = {"input_ids": [ids], "attention_mask": [[1] * end]}
        feed["position_ids"] = [range(end - len(ids), end)]
        feed = {name: np.array(value) for name, value in feed.items() if name in taken}
        logits, *presents = session.run(wanted, feed | caches)
        caches, ids = dict(zip(caches, presents, strict=True)), [int(logits[0, -1].argmax())]
        answer += ids
    return answer


def some_ids(count, seed=0):
    return np.random.default_rng(seed).integers(len(SPECIAL), VOCABULARY, count).tolist()


def ids_of(generator, prompt, max_tokens=8, **keywords):
    keywords = {"temperature": 0, "ignore_eos": True, "max_tokens": max_tokens} | keywords
    return [token.id for token in generator.stream_blocking(prompt, **keywords)]


def grouped_decoder():
    """As onnxruntime-genai builds one, with a head's size left open. Also gives its config."""
    cache = "float[batch_size, 1, {}_sequence_length, kv_cache_dim]".format
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        grouped (
            int64[batch_size, sequence_length] input_ids,
            int64[batch_size, total_sequence_length] attention_mask,
            {cache("past")} "past_key_values.0.key", {cache("past")} "past_key_values.0.value"
        ) => (
            float[batch_size, sequence_length, {VOCABULARY}] logits,
            {cache("total")} "present.0.key", {cache("total")} "present.0.value"
        ) <int64[1] ones = {{1}}, int64 one = {{1}}> {{
            lengths = ReduceSum <keepdims = 0> (attention_mask, ones)
            lasts = Sub(lengths, ones)
            narrow_lasts = Cast <to = 6> (lasts)
            shape = Shape(attention_mask)
            total = Gather(shape, one)
            narrow_total = Cast <to = 6> (total)
            packed = Gather(embedding, input_ids)
            mixed, "present.0.key", "present.0.value" =
                com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1> (
                    packed, "", "", "past_key_values.0.key", "past_key_values.0.value",
                    narrow_lasts, narrow_total)
            logits = MatMul(mixed, w_logits)
        }}""")
    for name, shape in {"embedding": (VOCABULARY, 64), "w_logits": (32, VOCABULARY)}.items():
        model.graph.initializer.append(numpy_helper.from_array(2 * noise(*shape), name))
    names = {f"past_{kind}_names": f"past_key_values.%d.{kind}" for kind in ("key", "value")}
    described = {"head_size": 16, "num_hidden_layers": 1, "inputs": names}
    return model, {"model": {"decoder": described, "context_length": CONTEXT}}
