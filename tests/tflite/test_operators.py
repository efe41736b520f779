"""Every translation against LiteRT's reference kernels."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType

from manylane.formats.tflite.emitter import TRANSLATIONS
from tests.tflite import engines
from tests.tflite.cases import CASES
from tests.tflite.writer import write

OTHER_KERNELS = {
    # The reference kernel leaves out the last channel of each window, and the usual one does not.
    "LOCAL_RESPONSE_NORMALIZATION": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    # Only the XNNPACK delegate has this one.
    "Convolution2DTransposeBias": OpResolverType.AUTO,
}


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_litert(name):
    main = CASES[name][0]
    data = write(*CASES[name])
    kernels = OTHER_KERNELS.get(main.ops[0].kind, OpResolverType.BUILTIN_REF)
    expected, actual = engines.litert(data, main.feed, kernels), engines.manylane(data, main.feed)
    for value, ours, theirs in zip(main.outputs, actual, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
        else:
            steps = 0 if value.scale is None else 1
            np.testing.assert_allclose(ours.astype(int), theirs.astype(int), rtol=0, atol=steps)


def test_every_builtin_has_a_case():
    tested = {op.kind for nets in CASES.values() for net in nets for op in net.ops}
    assert {kind for kind in TRANSLATIONS if not kind.startswith("CUSTOM:")} <= tested
