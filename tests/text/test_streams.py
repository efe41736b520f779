import asyncio
import gc
import io
import json
from concurrent.futures import ThreadPoolExecutor

import anyio
import numpy as np
import pytest
import structlog

import manylane as ml
from manylane.profiling.report.reader import LogReader
from manylane.text import Generator
from manylane.text.sampling import Sampler
from tests.text.folders import BOS, CONTEXT, TURN, VOCABULARY, compiled, greedy, ids_of, some_ids

PROMPT = some_ids(5)
GREEDY = {"temperature": 0, "ignore_eos": True}
LOOPS = pytest.mark.parametrize("backend", ["asyncio", "trio"])


def state_bytes(runtime):
    return runtime.statistics().tenants["default"].state_bytes


@LOOPS
def test_streams_at_once_each_give_onnx_runtimes_tokens(runtime, folder, backend):
    prompts, answers = [some_ids(1 + 9 * seed, seed) for seed in range(6)], {}

    async def read(generator, at):
        stream = generator.stream(prompts[at], max_tokens=20, tenant=f"t{at % 2}", **GREEDY)
        answers[at] = [token.id async for token in stream]

    async def main():
        generator = await Generator.load(runtime, folder)
        async with anyio.create_task_group() as group:
            for at in range(len(prompts)):
                group.start_soon(read, generator, at)

    anyio.run(main, backend=backend)
    assert answers == {at: greedy(prompt, 20) for at, prompt in enumerate(prompts)}


def test_threads_share_a_generator_and_its_prefixes(generator):
    prompts = [some_ids(70) + some_ids(1 + seed % 3 * 40, seed % 5) for seed in range(24)]
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda prompt: ids_of(generator, prompt), prompts))
    assert answers == [greedy(prompt, 8) for prompt in prompts]


def test_text_gets_its_special_tokens_and_comes_back_as_text(generator):
    tokens = list(generator.stream_blocking("the café", max_tokens=60, **GREEDY))
    prompt = compiled().encode("the café").ids
    assert prompt[0] == BOS and [token.id for token in tokens] == greedy(prompt, 60)
    assert "".join(token.text for token in tokens) == compiled().decode(greedy(prompt, 60))


def test_messages_go_through_the_template_with_one_start(generator, logged):
    prompt = compiled().encode("user: Hi<|turn|>\nassistant: ").ids
    assert ids_of(generator, [{"role": "user", "content": "Hi"}]) == greedy(prompt, 8)
    assert logged("prompt_tokens") == [len(prompt)]


def test_the_parts_of_a_message_are_its_lines(generator, logged):
    parts = [{"type": "text", "text": text} for text in ("Hi", "there")]
    prompt = compiled().encode("user: Hi\nthere<|turn|>\nassistant: ").ids
    assert ids_of(generator, [{"role": "user", "content": parts}]) == greedy(prompt, 8)
    assert logged("prompt_tokens") == [len(prompt)]


def test_a_long_prompt_is_run_in_pieces(runtime, folder, log):
    generator = Generator.load_blocking(runtime, folder, profiling="summary")
    prompt = np.array(some_ids(600), np.int32)
    assert ids_of(generator, prompt, 3, priority=ml.Priority.LOW) == greedy(prompt.tolist(), 3)
    runtime.close()
    runs = log.named("inference.profile")
    assert [run["input_shapes"]["input_ids"][1] for run in runs] == [256, 256, 88, 1, 1]
    assert {run["priority"] for run in runs} == {"LOW"}


def test_a_seed_repeats_an_answer(generator):
    answers = [ids_of(generator, PROMPT, 20, temperature=1, seed=seed) for seed in (1, 2, 1)]
    assert answers[0] == answers[2] != answers[1]
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}):
        assert ids_of(generator, PROMPT, temperature=9, **narrow) == greedy(PROMPT, 8)


def test_a_stop_string_ends_the_stream(generator, logged):
    whole = compiled().decode(greedy(PROMPT, 60))
    stop = whole[20:23]
    stream = generator.stream_blocking(PROMPT, max_tokens=60, stop=[stop, "never"], **GREEDY)
    assert "".join(token.text for token in stream) == whole.partition(stop)[0]
    assert [stream.reason] == logged("reason") == ["stop"]


def test_a_stop_string_may_spell_a_special_token(generator, monkeypatch):
    chosen = iter([*compiled().encode("a<", add_special_tokens=False).ids, BOS, TURN, *PROMPT])
    monkeypatch.setattr(Sampler, "choose", lambda *_: next(chosen))
    stream = generator.stream_blocking(PROMPT, max_tokens=9, stop="<|turn|>")
    assert [token.text for token in stream] == ["a", "", "", "<"]
    assert stream.reason == "stop"


def test_the_end_of_the_context_ends_the_stream(generator, logged):
    assert len(ids_of(generator, some_ids(CONTEXT - 3), 50)) == 3
    assert logged("reason") == ["context"]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "is empty"),
        ([], "is empty"),
        ("x" * CONTEXT, "has 701 tokens, but the model's context is 700"),
        ("a\ud800", "cannot be tokenized"),
        ([3, VOCABULARY], f"token id {VOCABULARY}, at position 1"),
        ([-1], "out of range"),
        ([2**70], "out of range"),
        ([1.0], "item 0 of the prompt is a float"),
        ([3, True], "item 1 of the prompt is a bool"),
        (["Hello"], "is a str"),
        (np.ones((1, 3), int), "is a list"),
        (b"Hello", "not bytes"),
        (None, "not NoneType"),
        ({"role": "user", "content": "Hi"}, "not dict"),
        ([{"content": "Hi"}], "message 0 has no role"),
        ([{"role": "user", "content": "Hi"}, 3], "message 1 has no role"),
        ([{"role": "user", "text": "Hi"}], "content of message 0 must be text"),
        ([{"role": "user", "content": 3, "tool_calls": []}], "must be text, and not int"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "a part of type 'image_url'"),
        ([{"role": "user", "content": [{"type": "text"}]}], "each part of the content"),
        ([{"role": "user", "content": ["Hi"]}], "each part of the content of message 0"),
    ],
    ids=lambda value: ascii(value)[:20],
)
async def test_a_bad_prompt_names_its_fault(generator, prompt, message):
    with pytest.raises(ml.InputError, match=message):
        await anext(generator.stream(prompt))


def test_a_bad_keyword_is_named(generator):
    for keyword, values in {
        "max_tokens": [0, 1.5, True],
        "temperature": [-1, float("nan"), float("inf"), "1", None],
        "top_p": [0, 1.1, float("nan")],
        "top_k": [0, 2.5],
        "seed": [-1, 0.5, "x"],
        "stop": ["", ["a", ""], [3], b"a"],
        "ignore_eos": ["no"],
        "tenant": ["", 3],
        "priority": [2],
        "timeout": ["1"],
        "beams": [2],
    }.items():
        for value in values:
            with pytest.raises(ml.UsageError, match=keyword):
                generator.stream(PROMPT, **{keyword: value})


@LOOPS
@pytest.mark.parametrize("way", ["break", "raise", "cancel", "close", "collect"])
def test_leaving_the_loop_frees_the_state_at_once(runtime, generator, logged, backend, way):
    async def read(scope):
        async for _ in generator.stream(PROMPT, **GREEDY):
            assert state_bytes(runtime) > 0
            if way == "break":
                break
            if way == "raise":
                raise KeyError
            scope.cancel()

    async def main():
        if way in ("close", "collect"):
            cycle = [generator.stream(PROMPT, **GREEDY)]
            cycle.append(cycle)
            await anext(cycle[0])
            if way == "close":
                await cycle[0].aclose()
                assert [token async for token in cycle[0]] == []
            else:
                del cycle
                gc.collect()
        else:
            with anyio.CancelScope() as scope:
                try:
                    await read(scope)
                except KeyError:
                    assert state_bytes(runtime) == 0
        assert state_bytes(runtime) == 0

    anyio.run(main, backend=backend)
    ids_of(generator, PROMPT)
    assert sorted(logged("reason")) == ["abandoned", "max_tokens"]
    assert logged("reused_tokens") == [0, 0]


def test_leaving_a_blocking_loop_does_too(runtime, generator):
    for _ in generator.stream_blocking(PROMPT, **GREEDY):
        assert state_bytes(runtime) > 0
        break
    assert state_bytes(runtime) == 0


def test_the_collector_may_end_a_stream_inside_the_pools_lock(runtime, generator, logged):
    stream = generator.stream_blocking(PROMPT, **GREEDY)
    next(stream)
    with runtime._core.pool.lock:
        del stream
    assert logged("reason") == ["abandoned"]


def test_a_stream_may_outlive_its_runtime(runtime, generator):
    streams = [generator.stream_blocking(PROMPT, **GREEDY) for _ in range(2)]
    assert next(streams[0]) == next(streams[1])
    runtime.close()
    streams[0].close()
    with pytest.raises(ml.UsageError, match="closed"):
        list(streams[1])
    assert [stream.reason for stream in streams] == ["abandoned", "failed"]


async def test_one_task_at_a_time_waits_on_a_stream(runtime, generator):
    stream = generator.stream(PROMPT, max_tokens=3, **GREEDY)
    first, second = await asyncio.gather(anext(stream), anext(stream), return_exceptions=True)
    assert isinstance(second, ml.UsageError)
    assert [first.id, *[token.id async for token in stream]] == greedy(PROMPT, 3)


async def test_the_timeout_is_for_the_whole_stream(runtime, generator, logged, monkeypatch):
    with pytest.raises(ml.DeadlineError, match="0 s passed after 0 generated"):
        await anext(generator.stream(PROMPT, timeout=0))
    with pytest.raises(ml.DeadlineError, match="0 s passed after 0 generated"):
        ids_of(generator, PROMPT, timeout=0)
    clock, choose = [1], Sampler.choose

    def choose_slowly(sampler, logits):
        clock[0] += 400 * 10**9
        return choose(sampler, logits)

    monkeypatch.setattr(Sampler, "choose", choose_slowly)
    monkeypatch.setattr("manylane.text.generation.monotonic_ns", lambda: clock[0])
    with pytest.raises(ml.DeadlineError, match="1000 s passed after 3 generated"):
        [token async for token in generator.stream(PROMPT, timeout=1000, **GREEDY)]
    assert state_bytes(runtime) == 0
    assert logged("reason") == ["timeout"] * 3


def test_unloading_fails_a_stream_and_then_it_is_over(generator, logged):
    stream = generator.stream_blocking(PROMPT, **GREEDY)
    next(stream)
    generator.network.unload_blocking()
    with pytest.raises(ml.UsageError, match="unloaded"):
        list(stream)
    assert list(stream) == []
    assert (logged("reason"), logged("error_type")) == (["failed"], ["UsageError"])


def test_the_event_has_figures_and_no_text(runtime, generator, log):
    generator.stream("never begun")
    with structlog.contextvars.bound_contextvars(request_id="r-1"):
        ids_of(generator, "my secret", 5, tenant="guest", priority=ml.Priority.HIGH)
    runtime.close()
    [event] = log.named("generation.ended")
    expected = {"network": "tiny", "tenant": "guest", "priority": "HIGH", "reason": "max_tokens"}
    expected |= {"prompt_tokens": 10, "reused_tokens": 0, "generated_tokens": 5}
    assert event.items() >= (expected | {"request_id": "r-1"}).items()
    assert 0 < event["first_token_us"] < event["total_us"]
    assert event["tokens_per_second"] >= 4e6 / (event["total_us"] - event["first_token_us"])
    assert "secret" not in str(log.events)
    reader = LogReader()
    assert [each.tenant for each in reader.read(io.StringIO(json.dumps(event)))] == ["guest"]
    assert not reader.skipped
