from pathlib import Path

import pytest

from manylane import ManylaneError
from tests.formats import node_suite

LEFT_TO_CHANCE = {
    f"test_bernoulli{kind}{form}" for kind in ("", "_double") for form in ("", "_expanded")
}
"""These compare one unseeded draw with another, so they neither pass nor fail reliably."""


def known_failures():
    lines = Path(__file__).with_name("known_failures.txt").read_text().splitlines()
    return {line for line in lines if line and not line.startswith("#")}


@pytest.mark.parametrize("backends", [("reference",), ("cpu", "reference")], ids="+".join)
def test_only_the_known_cases_fail(backends):
    failures, known = {}, known_failures()
    for case in node_suite.cases():
        try:
            node_suite.check(case, backends=backends)
        except (AssertionError, ManylaneError) as error:
            failures[case.name] = str(error)
    assert {name: failures[name] for name in failures.keys() - known - LEFT_TO_CHANCE} == {}
    assert known - failures.keys() == set(), "these pass now: take them off the list"
