from pathlib import Path

import pytest

from manylane import ManylaneError
from tests.formats import node_suite

LINES = Path(__file__).with_name("known_failures.txt").read_text().splitlines()
KNOWN_FAILURES = {line for line in LINES if line and not line.startswith("#")}


@pytest.mark.parametrize("backends", [("reference",), ("cpu", "reference")], ids="+".join)
def test_only_the_known_cases_fail(backends):
    failures = {}
    for case in node_suite.cases():
        try:
            node_suite.check(case, backends=backends)
        except (AssertionError, ManylaneError) as error:
            failures[case.name] = str(error)
    assert {name: why for name, why in failures.items() if name not in KNOWN_FAILURES} == {}
    assert KNOWN_FAILURES - failures.keys() == set(), "these pass now: take them off the list"
