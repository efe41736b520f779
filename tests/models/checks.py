"""What the tests of the zoo's TFLite and ONNX models share."""

import json

import numpy as np
from PIL import Image

import manylane as ml
from tests import zoo


def names(extension):
    manifest = zoo.FOLDER / "manifest.json"
    listed = json.loads(manifest.read_text()) if manifest.exists() else []
    return [name for name in listed if name.endswith(extension)]


def run(source, *feeds):
    """The outputs for each feed, as lists."""
    with ml.Runtime(threads=1) as runtime:
        net = runtime.load_blocking(source)
        return [list(net.run(feed).values()) for feed in feeds]


def assert_close(ours, theirs, name=""):
    """Floats agree to 1e-3 of the largest, and anything else exactly."""
    if isinstance(theirs, list):  # of maps from class to probability
        assert [list(row) for row in ours] == [list(row) for row in theirs]
        ours, theirs = (np.array([list(row.values()) for row in rows]) for rows in (ours, theirs))
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
    if theirs.dtype.kind == "f":
        bound = 1e-3 * float(np.abs(theirs).max())
        assert np.abs(ours.astype(np.float64) - theirs).max() <= bound, name
    else:
        np.testing.assert_array_equal(ours, theirs, name)


def assert_within_a_step(ours, theirs, name):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
    assert np.abs(ours.astype(np.int32) - theirs).max() <= 1, name


def given(file):
    """The path of one of the zoo's labelled inputs."""
    zoo.catalogue()
    return zoo.FOLDER / "inputs" / file


def picture(file, size, mode="RGB"):
    return np.asarray(Image.open(given(file)).convert(mode).resize((size, size)))


def imagenet_label(scores):
    """Of 1,000 classes, or of 1,001 that start with the background."""
    labels = given("imagenet_labels.txt").read_text().splitlines()
    return labels[-scores.size :][scores.argmax()]


PHOTOGRAPHS = {"parrot.jpg": "macaw", "hot_dog.jpg": "hotdog", "cat.bmp": "cat"}
"""A word of each photograph's ImageNet label."""
