"""Models on the Hugging Face Hub."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from manylane.errors import ModelError, UsageError
from manylane.formats.files import relative_location

SCHEME = "hf://"
_ADDRESS = re.compile(SCHEME + r"([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)")


def download(address: str) -> tuple[Path, Callable[[str], Path]]:
    """The cached copy of a file, and a way to download the files beside it."""
    match = _ADDRESS.fullmatch(address)
    if not match:
        raise UsageError(f"{address!r} must have the form hf://owner/repo[@revision]/file")
    repo, revision, name = match.groups()
    file = relative_location(name)
    path = _download(repo, file, revision)
    # The cache's layout is snapshots/<commit>/<file>, and the branch may move between downloads.
    commit = path.parts[-1 - len(file.parts)]
    return path, lambda location: _download(repo, file.parent / relative_location(location), commit)


def _download(repo: str, file: PurePosixPath, revision: str | None) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise UsageError("hf:// models need the hub extra: pip install 'manylane[hub]'") from None
    try:
        return Path(hf_hub_download(repo, str(file), revision=revision))
    except Exception as error:  # the client and its transports share no base class of errors
        raise ModelError(f"{SCHEME}{repo}/{file} could not be downloaded: {error}") from error
