"""The files that people bring by mistake, and what to tell them."""

from __future__ import annotations

import re

_EXPORT = "export the model to ONNX first"
_TEXT = rb"(?:\xef\xbb\xbf)?\s*"
_SIGNATURES = {
    rb"\Z": "is empty",
    _TEXT
    + rb"version https://git-lfs": "is a Git LFS pointer: run `git lfs pull` for the real file",
    _TEXT + rb"<(?i:!doctype html|html|head|body|!--|\?xml)": (
        "is an HTML page or other markup: the download probably gave a web page or an error"
    ),
    rb"PK\x03\x04.*(?:\.pkl|/\.format_version)|\x80[\x02-\x05]": (
        f"is a PyTorch checkpoint or another pickle: {_EXPORT}"
    ),
    rb".{4}\0{4}\{\s*\"": f"is a safetensors checkpoint, which has weights but no graph: {_EXPORT}",
    rb"PK\x03\x04|\x1f\x8b|.{257}ustar": "is an archive: unpack it first",
    rb"GGUF": f"is a GGUF file: {_EXPORT}",
    rb"\x89HDF": f"is an HDF5 (Keras) file: {_EXPORT}",
    rb".{4}ORTM": "is in ONNX Runtime's own .ort format: use the .onnx file it was made from",
    _TEXT + rb"\{\s*\"": "is JSON text, and not a model",
}


def mistake(data: bytes) -> str | None:
    """What the file is, to follow its name, if it is recognisably not what was meant."""
    head = data[:512]
    found = (text for start, text in _SIGNATURES.items() if re.match(start, head, re.DOTALL))
    return next(found, None)
