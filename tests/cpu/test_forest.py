import numpy as np
import pytest

from tests.cpu.harness import check

EDGES = [-np.inf, -1.5, 0.0, 0.1, float(np.float32(0.1)), 2.0, np.inf, np.nan]
BEYOND_FLOAT32 = [-1e300, -1e-300, 1e-300, 1e300]


def random_tables(rng, trees, branches, targets):
    """Children come after their parents, so there is no cycle."""
    leaves = branches + 3
    children = np.arange(branches)[:, None] + rng.integers(1, 9, (branches, 2))
    ends = (children >= branches) | (rng.random(children.shape) < 0.2)
    children[ends] = ~rng.integers(0, leaves, ends.sum())
    starts = np.append(0, rng.integers(0, 3, leaves).cumsum())
    return {
        "roots": rng.integers(-2, branches, trees, np.int32),
        "children": children.astype(np.int32),
        "features": rng.integers(0, 6, branches, np.int32),
        "thresholds": rng.choice(EDGES + BEYOND_FLOAT32, branches),
        "modes": rng.integers(0, 6, branches, np.uint8),
        "missing": rng.random(branches) < 0.5,
        "member_branches": np.zeros(0, np.int32),
        "member_values": np.zeros(0),
        "leaf_starts": starts.astype(np.int32),
        "leaf_targets": rng.integers(0, targets, starts[-1], np.int32),
        "leaf_weights": rng.standard_normal(starts[-1]),
        "targets": targets,
    }


@pytest.mark.parametrize("aggregate", ["SUM", "MIN", "MAX"])
@pytest.mark.parametrize(
    ("rows", "trees", "branches"), [(300, 13, 200), (3, 2100, 500), (2, 3, 0), (2, 0, 4), (0, 3, 4)]
)
def test_forest(aggregate, rows, trees, branches):
    rng = np.random.default_rng([rows, trees])
    tables = random_tables(rng, trees, branches, 4)
    x = rng.choice(EDGES, (rows, 6)).astype(np.float32)
    check(lambda g, x: g.Forest(x, aggregate=aggregate, **tables), x, tolerance=0)
