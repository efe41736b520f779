"""SmolLM2 as optimum and onnxruntime-genai export it."""

import onnxruntime
from tokenizers import Tokenizer

import manylane as ml
from manylane.text import Generator
from tests import zoo
from tests.text.folders import greedy

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
RENDERED = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
    "<|im_end|>\n<|im_start|>user\nWhat is the capital of France?<|im_end|>\n"
    "<|im_start|>assistant\n"
)


def converse(generator):
    messages = [*QUESTION]
    for city in ("Paris", "Rome"):
        stream = generator.stream_blocking(messages, max_tokens=12, temperature=0)
        answer = "".join(token.text for token in stream)
        assert city in answer
        messages.append({"role": "assistant", "content": answer})
        messages.append({"role": "user", "content": "What is the capital of Italy?"})


def test_floats_give_onnx_runtimes_greedy_tokens_and_reuse_a_turn(log):
    folder = zoo.exported("smollm2_f32")
    prompt = Tokenizer.from_file(folder / "tokenizer.json").compile().encode(RENDERED).ids
    expected = greedy(prompt, 16, onnxruntime.InferenceSession(folder / "model.onnx"))
    with ml.Runtime(threads=2, logger=log) as runtime:
        generator = Generator.load_blocking(runtime, folder)
        stream = generator.stream_blocking(QUESTION, max_tokens=16, temperature=0, ignore_eos=True)
        assert [token.id for token in stream] == expected
        converse(generator)
    *_, first, second = log.named("generation.ended")
    assert second["reused_tokens"] >= first["prompt_tokens"] + first["generated_tokens"] - 1


def test_four_bits_hold_a_conversation():
    with ml.Runtime(threads=2) as runtime:
        converse(Generator.load_blocking(runtime, zoo.exported("smollm2_int4")))
