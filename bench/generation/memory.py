"""What a process holds once it has loaded a model and its tokenizer, and answered one prompt."""

import tempfile

import numpy as np

from bench.generation import by_hand, ours
from bench.tenancy.common import in_new_process, report


def memory(arguments):
    """Weights, and resident memory after generating from a warm network cache."""
    job = arguments.folder, max(arguments.threads), arguments.tokens
    peers = {} if arguments.no_peers else _peers()
    own, theirs = [], []
    with tempfile.TemporaryDirectory() as cache:
        in_new_process(ours.memory, *job, cache)
        for _ in range(min(arguments.rounds, 3)):  # It hardly varies.
            own.append(in_new_process(ours.memory, *job, cache))
            theirs.append([in_new_process(peer, *job) for peer in peers.values()])
    (resident, weights), theirs = np.median(own, axis=0), np.median(theirs, axis=0)
    report("Manylane's weights", weights, "MB", at_most=110)
    report("Manylane's process", resident, "MB")
    for name, megabytes in zip(peers, theirs, strict=True):
        report(name, megabytes, "MB")
    if peers:
        report("Manylane's process over the smaller", resident / min(theirs), at_most=1)


def _peers():
    from bench.generation import genai

    return {"ONNX Runtime, with `tokenizers`": by_hand.memory, "onnxruntime-genai": genai.memory}
