"""The hub's cache and its addresses, with the real client kept offline."""

import hashlib
import os
import sys

import huggingface_hub
import pytest
from huggingface_hub import constants

from manylane import ModelError, UsageError
from manylane.formats import read_model
from manylane.serving.folder import Listing, Source
from manylane.sources import fetch
from tests.formats.test_sources import assert_loads, save_external

COMMIT = "c" * 40
LAYOUTS = ["copy", "blob", "shared"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    (store := tmp_path / "cache" / "blobs").mkdir(parents=True)
    (store / ".huggingface-shared-blobs").write_text("1\n")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(store.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return store.parent


def put(repo, name, content, layout):
    """Files a download as the hub's client does. All of the shared store has one prefix."""
    digest = "00" + hashlib.sha256(repo.name.encode() + content).hexdigest()[2:]
    places = [repo / "snapshots" / COMMIT / name, repo / "blobs" / digest]
    places = [*places, repo.parent / "blobs" / "00" / digest][: LAYOUTS.index(layout) + 1]
    for place, target in zip(places, [*places[1:], None], strict=True):
        place.parent.mkdir(parents=True, exist_ok=True)
        if target:
            place.symlink_to(os.path.relpath(target, place.parent))
    places[-1].write_bytes(content)
    return places[0]


def publish(cache, repo="models--me--net", layouts=("blob", "blob"), location="w", ref="main"):
    model = save_external(cache.parent / "made", location)
    (branch := cache / repo / "refs" / ref).parent.mkdir(parents=True)
    branch.write_text(COMMIT)
    name = location.replace("\\", "/")
    put(cache / repo, f"onnx/{name}", model.with_name("weights.bin").read_bytes(), layouts[1])
    return put(cache / repo, "onnx/m@1 #%20.onnx", model.read_bytes(), layouts[0])


@pytest.mark.parametrize("location", ["w", "data\\w"])
@pytest.mark.parametrize("layouts", [(a, b) for a in LAYOUTS for b in LAYOUTS], ids="-".join)
def test_every_layout(cache, tmp_path, layouts, location):
    path = publish(cache, layouts=layouts, location=location)
    (tmp_path / "shortcut").symlink_to(path.parent)
    for source in (path, tmp_path / "shortcut" / path.name, f"hf://me/net/onnx/{path.name}"):
        assert_loads(source)
    assert Listing(path.parent).models == {path.stem: {"1": Source(path)}}


@pytest.mark.parametrize(
    ("start", "repo", "ref"),
    [
        ("models/me/net", "models--me--net", "main"),
        ("datasets/me/net", "datasets--me--net", "main"),
        ("spaces/me/net@v1.0", "spaces--me--net", "v1.0"),
        ("kernels/me/net", "kernels--me--net", "main"),
        ("me/net@refs/pr/12", "models--me--net", "refs/pr/12"),
        ("me/net@refs%2Fpr%2F12", "models--me--net", "refs/pr/12"),
        ("me/net@refs/convert/onnx", "models--me--net", "refs/convert/onnx"),
        ("me/net@dev%2Fonnx", "models--me--net", "dev/onnx"),
        (f"me/net@{COMMIT}/.", "models--me--net", "other"),
    ],
)
def test_every_form_of_address(cache, start, repo, ref):
    assert_loads(f"hf://{start}/onnx/{publish(cache, repo, ref=ref).name}")


def test_external_data_comes_from_the_same_commit(cache):
    fetched = fetch(f"hf://me/net/onnx/{publish(cache).name}")
    (cache / "models--me--net" / "refs" / "main").write_text("d" * 40)
    assert_loads(fetched)


def test_buckets(tmp_path, monkeypatch):
    def download(bucket, files, raise_on_missing_files):
        for name, path in files:
            path.write_bytes((tmp_path / bucket / name).read_bytes())

    monkeypatch.setattr(huggingface_hub, "download_bucket_files", download)
    save_external(tmp_path / "me" / "store" / "onnx")
    assert_loads("hf://buckets/me/store/onnx/model.onnx")
    with pytest.raises(ModelError, match="could not be downloaded"):
        read_model("hf://buckets/me/store/gone.onnx")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_another_repository_is_out_of_reach(cache, layout):
    theirs = publish(cache, "models--you--secret", ("shared", "shared")).with_name("w")
    ours = publish(cache, layouts=(layout, layout))
    blob = theirs.parent / theirs.readlink()
    for target in (theirs, blob, blob.resolve()):
        ours.with_name("w").unlink()
        ours.with_name("w").symlink_to(target)
        for source in (ours, f"hf://me/net/onnx/{ours.name}"):
            with pytest.raises(ModelError, match="outside the model's folder"):
                read_model(source)
        ours.with_name("w.onnx").unlink(missing_ok=True)
        ours.with_name("w.onnx").symlink_to(target)
        assert list(Listing(ours.parent).models) == [ours.stem]


def test_neighbours_in_the_shared_store_are_out_of_reach(cache):
    secret = publish(cache, "models--you--secret", ("shared", "shared")).with_name("w").resolve()
    ours = publish(cache, layouts=("shared", "shared"), location=secret.name)
    assert ours.resolve().parent == secret.parent
    with pytest.raises(ModelError, match="outside the model's folder"):
        read_model(ours.resolve())


def test_mistakes(cache, monkeypatch):
    for address in ("hf://", "hf://me/net", "hf://me/net@/m.onnx", "hf://model/me/net/m.onnx"):
        with pytest.raises(UsageError, match="must have the form"):
            read_model(address)
    with pytest.raises(ModelError, match="could not be downloaded"):
        read_model("hf://me/net/gone.onnx")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(UsageError, match=r"pip install '\.\[hub\]'"):
        read_model("hf://me/net/model.onnx")
