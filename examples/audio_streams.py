"""Detects speech in many audio streams at once. Each stream has a handle, which holds its state.

    python examples/audio_streams.py [--streams 200] [--model FILE] [WAV ...]

It downloads Silero's voice detector (with the extra `hub`), unless `--model` names the file.
WAV files must be 16 kHz, 16-bit and mono. Without any, it makes up calls in which a synthetic voice
comes and goes.
"""

import argparse
import asyncio
import time
import wave

import numpy as np

import manylane as ml

MODEL = "hf://onnx-community/silero-vad/onnx/model.onnx"
RATE, CHUNK, OVERLAP = 16_000, 512, 64


def read_wav(path: str) -> np.ndarray:
    try:
        with wave.open(path) as file:
            if (file.getframerate(), file.getsampwidth(), file.getnchannels()) != (RATE, 2, 1):
                raise SystemExit(f"{path} is not 16 kHz, 16-bit and mono")
            return np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)
    except (OSError, EOFError, wave.Error) as error:
        raise SystemExit(f"{path} cannot be read as a WAV file: {error}") from None


def made_up_call(seed: int) -> np.ndarray:
    """Two seconds of hiss, with a sung vowel somewhere in them."""
    random = np.random.default_rng(seed)
    seconds = np.arange(2 * RATE) / RATE
    pitch = random.uniform(100, 160)
    phase = 2 * np.pi * np.cumsum(pitch * (1 + 0.15 * np.sin(9 * seconds))) / RATE
    harmonics = np.arange(1, 25)
    formants = sum(1 / (1 + ((harmonics * pitch - hz) / 90) ** 2) for hz in (700, 1200, 2600))
    voice = (formants / harmonics) @ np.sin(np.outer(harmonics, phase))
    loudness = np.clip(4 - 10 * abs(seconds - random.uniform(0.6, 1.4)), 0, 1)
    return (loudness * voice + random.normal(0, 0.002, len(seconds))).astype(np.float32)


async def listen(detector: ml.Network, audio: np.ndarray, tenant: str) -> np.ndarray:
    """The probability of speech in each 32 ms. A live stream would await its chunks here."""
    padded = np.pad(audio, (OVERLAP, -len(audio) % CHUNK))
    probabilities = []
    with detector.create_working_memory() as handle:
        for start in range(0, len(audio), CHUNK):
            inputs = {"input": padded[None, start : start + OVERLAP + CHUNK], "sr": RATE}
            outputs = await detector.infer(inputs, handle=handle, tenant=tenant)
            probabilities.append(outputs["output"].item())
    return np.array(probabilities)


async def main(model: str, recordings: dict[str, np.ndarray], streams: int) -> None:
    names = [[*recordings][index % len(recordings)] for index in range(streams)]
    async with ml.Runtime() as runtime:
        detector = await runtime.load(model, state={"state": "stateN"})
        started = time.perf_counter()
        results = await asyncio.gather(
            *(listen(detector, recordings[name], f"line-{i % 4}") for i, name in enumerate(names))
        )
        elapsed = time.perf_counter() - started
    for name, probabilities in dict(zip(names, results, strict=True)).items():
        print(name, "".join("#" if each > 0.5 else "." for each in probabilities))
    heard = sum(len(recordings[name]) for name in names) / RATE
    print(
        f"{streams} streams, {heard:.0f} s of audio in {elapsed:.2f} s. Each # is 32 ms of speech."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Detects speech in many audio streams at once.")
    parser.add_argument("files", metavar="WAV", nargs="*", help="the streams take these in turn")
    parser.add_argument("--streams", type=int, default=200)
    parser.add_argument("--model", default=MODEL)
    given = parser.parse_args()
    recordings = {path: read_wav(path) for path in given.files}
    recordings = recordings or {f"call {seed}": made_up_call(seed) for seed in range(8)}
    asyncio.run(main(given.model, recordings, max(given.streams, len(given.files))))
