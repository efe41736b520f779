"""Peers that need an older `tokenizers`, and so another environment. Its Python runs this file.

Each line of standard input is a call as JSON, and each line of standard output is its answer.
"""

import functools
import json
import sys
import time


@functools.cache
def _embedder(folder, threads):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model("ours", PoolingType.MEAN, True, ModelSource(hf="ours"), 384)
    return TextEmbedding("ours", threads=threads, specific_model_path=folder)


@functools.cache
def _reranker(folder, threads):
    from fastembed.common.model_description import ModelSource
    from fastembed.rerank.cross_encoder import TextCrossEncoder

    TextCrossEncoder.add_custom_model("ours", ModelSource(hf="ours"), "model.onnx")
    return TextCrossEncoder("ours", threads=threads, specific_model_path=folder)


def fastembed(folder, threads, query, texts, **options):
    """Seconds."""
    model = (_reranker if query else _embedder)(folder, threads)
    start = time.perf_counter()
    list(model.rerank(query, texts, **options) if query else model.embed(texts, **options))
    return time.perf_counter() - start


def sentence_transformers(name, mode, texts, folder):
    """Its vectors. It saves its settings in `folder`."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name, device="cpu")
    model[1].pooling_mode = mode
    model.save(folder)
    return model.encode(texts).tolist()


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        name, arguments, options = json.loads(line)
        print(json.dumps(globals()[name](*arguments, **options)), file=answers, flush=True)
