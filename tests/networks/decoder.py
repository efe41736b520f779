"""A small decoder as exporters spell it: a key-value cache, grouped heads, rotary positions."""

import numpy as np

from tests.networks.helpers import model, noise

LAYERS, HEADS, GROUPS, DEPTH, VOCABULARY = 2, 4, 2, 16, 50
WIDTH = HEADS * DEPTH
CACHES = [f"{kind}{layer}" for layer in range(LAYERS) for kind in "kv"]

_POSITIONS = """
    h0 = Gather(embedding, ids)
    new = Shape <start = 1> (ids)
    old = Shape <start = 2, end = 3> (past_k0)
    batch = Shape <end = 1> (ids)
    total = Add(old, new)
    first = Squeeze(old, zero)
    end = Squeeze(total, zero)
    queries = Range(first, end, step)
    keys = Range(origin, end, step)
    column = Unsqueeze(queries, one)
    real = Cast <to = 1> (column)
    half_angles = Mul(real, frequencies)
    angles = Concat <axis = -1> (half_angles, half_angles)
    cos = Cos(angles)
    sin = Sin(angles)
    ahead = Greater(keys, column)
    padding = Equal(mask, origin)
    padded = Unsqueeze(padding, middle)
    hidden = Or(ahead, padded)
    bias = Where(hidden, lowest, nothing)
    repeated = Concat <axis = 0> (batch, groups, copies, total, depth)
    joined = Concat <axis = 0> (batch, heads, total, depth)
"""


def _norm(x, y):
    return f"""
        {y}_square = Pow({x}, two)
        {y}_mean = ReduceMean({y}_square, last)
        {y}_safe = Add({y}_mean, epsilon)
        {y}_root = Sqrt({y}_safe)
        {y}_unit = Div({x}, {y}_root)
        {y} = Mul({y}_unit, gain)
    """


def _heads(x, y):
    return f"""
        {y}_flat = MatMul({x}, w_{y})
        {y}_split = Reshape({y}_flat, by_head)
        {y} = Transpose <perm = [0, 2, 1, 3]> ({y}_split)
    """


def _rotated(x):
    return f"""
        {x}_low = Slice({x}, zero, half, last)
        {x}_high = Slice({x}, half, far, last)
        {x}_minus = Neg({x}_high)
        {x}_turned = Concat <axis = -1> ({x}_minus, {x}_low)
        {x}_along = Mul({x}, cos)
        {x}_across = Mul({x}_turned, sin)
        {x}_rotated = Add({x}_along, {x}_across)
    """


def _cached(name, x):
    return f"""
        present_{name} = Concat <axis = 2> (past_{name}, {x})
        {name}_room = Unsqueeze(present_{name}, third)
        {name}_copies = Expand({name}_room, repeated)
        {name}_all = Reshape({name}_copies, joined)
    """


def _layer(n):
    return f"""
        {_norm(f"h{n}", f"a{n}")}
        {"".join(_heads(f"a{n}", f"{kind}{n}") for kind in "qkv")}
        {_rotated(f"q{n}")} {_rotated(f"k{n}")}
        {_cached(f"k{n}", f"k{n}_rotated")} {_cached(f"v{n}", f"v{n}")}
        across{n} = Transpose <perm = [0, 1, 3, 2]> (k{n}_all)
        products{n} = MatMul(q{n}_rotated, across{n})
        scaled{n} = Mul(products{n}, scale)
        scores{n} = Add(scaled{n}, bias)
        weights{n} = Softmax(scores{n})
        mixed{n} = MatMul(weights{n}, v{n}_all)
        back{n} = Transpose <perm = [0, 2, 1, 3]> (mixed{n})
        merged{n} = Reshape(back{n}, by_token)
        attended{n} = MatMul(merged{n}, w_o{n})
        middle{n} = Add(h{n}, attended{n})
        {_norm(f"middle{n}", f"b{n}")}
        gate{n} = MatMul(b{n}, w_gate{n})
        open{n} = Sigmoid(gate{n})
        swish{n} = Mul(gate{n}, open{n})
        up{n} = MatMul(b{n}, w_up{n})
        gated{n} = Mul(swish{n}, up{n})
        down{n} = MatMul(gated{n}, w_down{n})
        h{n + 1} = Add(middle{n}, down{n})
    """


def decoder():
    pasts = ", ".join(f"float[B, {GROUPS}, P, {DEPTH}] past_{name}" for name in CACHES)
    presents = ", ".join(f"float[B, {GROUPS}, T, {DEPTH}] present_{name}" for name in CACHES)
    text = f"""decoder (int64[B, L] ids, int64[B, T] mask, {pasts})
        => (float[B, L, {VOCABULARY}] logits, {presents}) {{
        {_POSITIONS} {"".join(map(_layer, range(LAYERS)))} {_norm(f"h{LAYERS}", "final")}
        logits = MatMul(final, w_logits)
    }}"""
    columns = dict.fromkeys(("q", "o", "gate", "up", "down"), WIDTH)
    columns |= dict.fromkeys("kv", GROUPS * DEPTH)
    sizes = {f"w_{name}{n}": size for name, size in columns.items() for n in range(LAYERS)}
    weights = {
        name: noise(WIDTH, size, seed=seed) / 6
        for seed, (name, size) in enumerate((sizes | {"w_logits": VOCABULARY}).items())
    }
    integers = {"origin": 0, "step": 1, "zero": [0], "one": [1], "third": [2], "last": [-1]}
    integers |= {"middle": [1, 2], "half": [DEPTH // 2], "far": [2**63 - 1], "depth": [DEPTH]}
    integers |= {"groups": [GROUPS], "copies": [HEADS // GROUPS], "heads": [HEADS]}
    integers |= {"by_head": [0, 0, -1, DEPTH], "by_token": [0, 0, WIDTH]}
    reals = {"two": 2, "epsilon": 1e-5, "scale": DEPTH**-0.5, "lowest": -1e30, "nothing": 0}
    reals |= {"frequencies": 100.0 ** np.linspace(0, -1, DEPTH // 2), "gain": 1 + noise(WIDTH) / 8}
    floats = {name: np.float32(value) for name, value in reals.items()}
    return model(text, embedding=noise(VOCABULARY, WIDTH), **weights, **integers, **floats)


def request(ids, caches=None, mask=None):
    """The inputs that go on from `caches`, which are the last answer's outputs after the logits."""
    ids = np.asarray(ids)
    caches = caches or [np.zeros((len(ids), GROUPS, 0, DEPTH), np.float32)] * len(CACHES)
    if mask is None:
        mask = np.ones((len(ids), caches[0].shape[2] + ids.shape[1]), np.int64)
    pasts = {f"past_{name}": cache for name, cache in zip(CACHES, caches, strict=True)}
    return {"ids": ids, "mask": mask, **pasts}
