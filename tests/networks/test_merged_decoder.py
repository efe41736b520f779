"""A decoder as optimum merges it: an `If` chooses between a first run and one with a cache."""

import numpy as np

import manylane as ml
from tests.networks.helpers import assert_close, model, noise, oracle

CACHE = "float[B, 2, P, 8]"


def branch(name, keys, values):
    results = ", ".join(f"float[?, 2, ?, 8] {name}_{each}" for each in "ykv")
    return f"""{name} () => ({results}) {{
        {name}_k = {keys}
        {name}_v = {values}
        {name}_across = Transpose <perm = [0, 1, 3, 2]> ({name}_k)
        {name}_scores = MatMul(q, {name}_across)
        {name}_weights = Softmax({name}_scores)
        {name}_y = MatMul({name}_weights, {name}_v)
    }}"""


def merged():
    later = branch("later", "Concat <axis = 2> (past_k, k)", "Concat <axis = -2> (past_v, v)")
    return model(f"""merged (
        float[B, 2, L, 8] q, float[B, 2, L, 8] k, float[B, 2, L, 8] v, bool[1] is_later,
        {CACHE} past_k, {CACHE} past_v
    ) => (float[B, 2, L, 8] y, float[B, 2, T, 8] present_k, float[B, 2, T, 8] present_v) {{
        y, present_k, present_v = If <
            then_branch = {later}, else_branch = {branch("first", "Neg(k)", "Neg(v)")}
        > (is_later)
    }}""")


def test_its_caches_grow_in_place_and_start_again_with_a_first_run():
    session, places = oracle(merged()), []
    state = dict.fromkeys(("past_k", "past_v"), np.zeros((3, 2, 0, 8), np.float32))
    with ml.Runtime(threads=2) as runtime:
        net = runtime.load_blocking(merged(), state="auto")
        handle = net.create_working_memory()
        for step, is_later in enumerate([False, True, True, True, False, True]):
            length = 1 if is_later else 5
            feed = {x: noise(3, 2, length, 8, seed=3 * step + at) for at, x in enumerate("qkv")}
            feed["is_later"] = np.array([is_later])
            y, state["past_k"], state["past_v"] = session.run(None, feed | state)
            answer = net.run(feed, handle=handle)[0]
            assert_close([answer, *handle.get_state().values()], [y, *state.values()])
            places.append([cache.ctypes.data for cache in handle._state.values])
        assert places[1] == places[2] == places[3]
        assert [layer.op for layer in net.layers].count("Attention") == 2
