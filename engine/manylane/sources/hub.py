"""Models on the Hugging Face Hub."""

from __future__ import annotations

import posixpath
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from manylane.errors import ModelError, UsageError
from manylane.sources.files import File, find_beside, read_file, relative_location

if TYPE_CHECKING:
    from huggingface_hub import HfUri

SCHEME = "hf://"


def download(address: str) -> tuple[File, Callable[[str], File]]:
    """A file, and a way to download the files beside it."""
    uri = _parse(address)
    if uri.is_bucket:
        return _from_bucket(uri), partial(_beside, uri, lambda other, _: _from_bucket(other))
    path = _cached(uri)

    def find(other: HfUri, location: str) -> File:
        # The cache's layout is snapshots/<commit>/<file>, and the branch may have moved since.
        commit = path.parts[-1 - len(PurePosixPath(uri.path_in_repo).parts)]
        _cached(replace(other, revision=commit))
        return find_beside(path, location)

    return path, partial(_beside, uri, find)


def _parse(address: str) -> HfUri:
    try:
        from huggingface_hub import parse_hf_uri
    except ImportError:
        advice = "in a clone of Manylane, run pip install '.[hub]'"
        raise UsageError(f"hf:// models need the extra `hub`: {advice}") from None
    form = f"{address!r} must have the form hf://[type/]owner/repo[@revision]/file"
    try:
        uri = parse_hf_uri(address)
    except ValueError as error:
        raise UsageError(f"{form}: {error}") from None
    if not uri.path_in_repo:
        raise UsageError(f"{form}: it names no file")
    return replace(uri, path_in_repo=relative_location(uri.path_in_repo))


def _beside(model: HfUri, find: Callable[[HfUri, str], File], location: str) -> File:
    name = relative_location(location)
    file = posixpath.join(posixpath.dirname(model.path_in_repo), name)
    try:
        return find(replace(model, path_in_repo=file), name)
    except ModelError:
        if "\\" not in name:
            raise
    return _beside(model, find, name.replace("\\", "/"))  # it was written on Windows


def _cached(uri: HfUri) -> Path:
    from huggingface_hub import hf_hub_download

    with _downloading(uri):
        path = hf_hub_download(uri.id, uri.path_in_repo, repo_type=uri.type, revision=uri.revision)
    return Path(path)


def _from_bucket(uri: HfUri) -> bytes:
    """Buckets have no revisions, so the hub's client keeps no copies of their files."""
    from huggingface_hub import download_bucket_files

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file")
        with _downloading(uri):
            download_bucket_files(uri.id, [(uri.path_in_repo, path)], raise_on_missing_files=True)
        return read_file(path)


@contextmanager
def _downloading(uri: HfUri) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client and its transports share no base class of errors
        raise ModelError(f"{uri.to_uri()} could not be downloaded: {error}") from error
