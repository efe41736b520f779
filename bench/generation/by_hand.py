"""A decoder in plain ONNX Runtime, with its key-value cache passed by hand."""

import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from bench.generation.work import QUESTION
from bench.tenancy.common import resident_megabytes, session


def tokenizer(folder):
    return Tokenizer.from_str(Path(folder, "tokenizer.json").read_text()).compile()


def token_inputs(names, ids, start):
    """Those of `names` that are not the cache, for `ids` that follow `start` tokens."""
    end = start + len(ids)
    rows = {"input_ids": ids, "attention_mask": [1] * end, "position_ids": range(start, end)}
    return {name: np.array([row], np.int64) for name, row in rows.items() if name in names}


class Decoder:
    def __init__(self, folder, threads, model=None):
        """`model` stands in for the folder's own."""
        self.session = session(model or Path(folder, "model.onnx"), threads)
        self.shapes = {each.name: each.shape for each in self.session.get_inputs()}
        self.pasts = [name for name in self.shapes if name.startswith("past_key_values")]
        _, heads, _, width = self.shapes[self.pasts[0]]
        if not isinstance(width, int):
            config = json.loads(Path(folder, "genai_config.json").read_text())
            width = config["model"]["decoder"]["head_size"]
        self.empty = np.zeros((1, heads, 0, width), np.float32)

    def stream(self):
        """A function from the ids that come next to their logits."""
        cache = dict.fromkeys(self.pasts, self.empty)
        outputs = ["logits", *(name.replace("past_key_values", "present") for name in cache)]

        def run(ids):
            inputs = token_inputs(self.shapes, ids, cache[self.pasts[0]].shape[2])
            logits, *presents = self.session.run(outputs, inputs | cache)
            cache.update(zip(self.pasts, presents, strict=True))
            return logits[0]

        return run

    def greedy(self, prompt, tokens):
        run, answer = self.stream(), []
        for _ in range(tokens):
            answer.append(int(run(answer[-1:] or prompt)[-1].argmax()))
        return answer


def memory(folder, threads, tokens):
    decoder, words = Decoder(folder, threads), tokenizer(folder)
    words.decode(decoder.greedy(words.encode(QUESTION).ids, tokens))
    return resident_megabytes()
