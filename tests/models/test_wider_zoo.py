"""Architectures that nothing was tuned on, against their formats' own engines."""

import json

import pytest

from tests import zoo
from tests.models import checks

LIST = zoo.FOLDER / "wider.json"
MODELS = json.loads(LIST.read_text()) if LIST.exists() else {}


@pytest.mark.parametrize("name", [name for name in MODELS if "timing_only" not in MODELS[name]])
def test_outputs(name):
    path, feed = zoo.path(name), zoo.feed(name)
    expected = zoo.catalogue().oracle(name)(path, 1)(feed)
    for ours, theirs in zip(*checks.run(path, feed), expected, strict=True):
        checks.assert_close(ours, theirs)


@pytest.mark.parametrize("name", [name for name in MODELS if "timing_only" in MODELS[name]])
def test_layers(name):
    """Rounding differences grow so much in these that only single layers can be compared."""
    checks.assert_layers_agree(zoo.path(name), zoo.feed(name))
