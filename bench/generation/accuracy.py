"""Answers on real text, beside ONNX Runtime's."""

from functools import partial

import numpy as np
import onnx

import manylane as ml
from bench.generation import by_hand
from bench.generation.ours import GREEDY
from bench.tenancy.common import report
from manylane.text import Generator

TEXTS = [
    "The lighthouse stood at the end of a long spit of gravel, and for most of the winter nobody "
    "came to it but the keeper and the boy who brought his oil. When the wind was in the east the "
    "sea broke over the path, so that they had to wait for the ebb, playing cards in the kitchen "
    "and listening to the shutters. It was on one of those evenings that they saw the ship.",
    "Photosynthesis is the process by which plants turn light into chemical energy. Chlorophyll in "
    "the leaves absorbs red and blue light, and uses it to split water into oxygen and hydrogen. "
    "The oxygen escapes into the air, while the hydrogen is joined to carbon dioxide to make "
    "sugar. Nearly all the food on Earth, and all of its coal and oil, began in this way.",
    'def binary_search(items, wanted):\n    """The index of wanted in a sorted list, or None."""\n'
    "    low, high = 0, len(items)\n    while low < high:\n        middle = (low + high) // 2\n"
    "        if items[middle] == wanted:\n            return middle\n"
    "        if items[middle] < wanted:\n            low = middle + 1\n        else:\n"
    "            high = middle\n    return None\n",
    "Question: A train leaves the station at 9:15 and travels 180 kilometres at 72 kilometres an "
    "hour. It then waits for 20 minutes, and returns at 90 kilometres an hour. When is it back?\n"
    "Answer: The way out takes 180 / 72 = 2.5 hours, and the way back takes 180 / 90 = 2 hours. "
    "With the wait, that makes 4 hours and 50 minutes, so the train is back at 14:05.",
]
OPENING = 16
"""The tokens of a text that are a prompt, where the others come one at a time."""


def greedy(arguments):
    """The greedy tokens of --floats are ONNX Runtime's."""
    folder, threads, tokens = arguments.floats, max(arguments.threads), arguments.tokens
    peer, differing = by_hand.Decoder(folder, threads), 0
    texts = _texts(folder)
    prompts = [ids[:length] for ids, length in zip(texts, (4, OPENING, 40, None), strict=True)]
    with ml.Runtime(threads=threads) as runtime:
        generator = Generator.load_blocking(runtime, folder)
        for prompt in prompts:
            stream = generator.stream_blocking(prompt, max_tokens=tokens, **GREEDY)
            differing += [token.id for token in stream] != peer.greedy(prompt, tokens)
    report(f"answers of {tokens} tokens that differ, of {len(prompts)}", differing, at_most=0)


def logits(arguments):
    """The distance from the exact logits: those of the same 4-bit weights in float arithmetic."""
    folder, threads = arguments.folder, max(arguments.threads)
    texts = [ids[: OPENING + arguments.tokens] for ids in _texts(folder)]
    peer = by_hand.Decoder(folder, threads)
    oracle = by_hand.Decoder(folder, threads, _in_float_arithmetic(folder / "model.onnx"))
    with ml.Runtime(threads=threads) as runtime:
        shapes = dict.fromkeys(peer.pasts, (None, None, None, peer.empty.shape[-1]))
        network = runtime.load_blocking(folder / "model.onnx", state="auto", input_shapes=shapes)
        for name, read in {"prompts": _at_once, "single tokens": _one_by_one}.items():
            exact, ours, theirs = (
                np.concatenate([read(stream(), ids) for ids in texts])
                for stream in (oracle.stream, partial(_stream, network), peer.stream)
            )
            own, other = (100 * _norm(each - exact) / _norm(exact) for each in (ours, theirs))
            print(f"  {name}, {len(exact)} positions: root mean square, over that of the logits")
            report("  Manylane", own, "%")
            report("  ONNX Runtime", other, "%")
            report("  ratio", own / other, at_most=1.2)


def _texts(folder):
    tokenizer = by_hand.tokenizer(folder)
    return [list(tokenizer.encode(text).ids) for text in TEXTS]


def _in_float_arithmetic(file):
    model = onnx.load(file)
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0
    return model.SerializeToString()


def _stream(network):
    names = [each.name for each in network.inputs]
    handle, seen = network.create_working_memory(), []

    def run(ids):
        inputs = by_hand.token_inputs(names, ids, len(seen))
        seen.extend(ids)
        return network.run(inputs, handle=handle)["logits"][0]

    return run


def _at_once(run, ids):
    return run(ids)


def _one_by_one(run, ids):
    run(ids[:OPENING])
    return np.concatenate([run([each]) for each in ids[OPENING:]])


def _norm(values):
    return np.sqrt(np.square(values).sum(dtype=np.float64))
