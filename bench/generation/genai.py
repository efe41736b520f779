"""onnxruntime-genai at its best: streams in one batch, and one buffer for past and present.

The buffer is just long enough, and is allocated before the clock starts.
"""

import json
import os
import time
from functools import partial

import numpy as np

from bench.generation.work import QUESTION, rehearse_and_time
from bench.tenancy.common import resident_megabytes

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # no usage reports
import onnxruntime_genai as og

og.disable_telemetry_events()


def times(folder, threads, works):
    return rehearse_and_time(partial(_seconds, _load(folder, threads)), works)


def memory(folder, threads, tokens):
    model = _load(folder, threads)
    tokenizer = og.Tokenizer(model)
    prompts, text = np.array([tokenizer.encode(QUESTION)]), tokenizer.create_stream()
    generator = _generator(model, prompts, tokens)
    generator.append_tokens(prompts)
    for _ in range(tokens):
        generator.generate_next_token()
        text.decode(generator.get_next_tokens()[0])
    return resident_megabytes()


def _load(folder, threads):
    config, options = og.Config(folder), {"intra_op_num_threads": threads}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
    return og.Model(config)


def _generator(model, prompts, tokens):
    parameters, length = og.GeneratorParams(model), prompts.shape[1] + tokens
    parameters.set_search_options(
        batch_size=len(prompts),
        min_length=length,  # so that no stream ends early
        max_length=length,
        do_sample=False,
        past_present_share_buffer=True,
    )
    return og.Generator(model, parameters)


def _seconds(model, prompts, tokens):
    generator = _generator(model, prompts, 1 + tokens)
    start = time.perf_counter()
    generator.append_tokens(prompts.astype(np.int32))
    generator.generate_next_token()
    first = time.perf_counter()
    for _ in range(tokens):
        generator.generate_next_token()
    return (time.perf_counter() - first) / (tokens * len(prompts)) if tokens else first - start
