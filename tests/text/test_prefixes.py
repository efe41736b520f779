"""Whatever is reused, the tokens are those of a fresh start."""

import pytest

import manylane as ml
from manylane.text import Generator, prefixes
from tests.text.folders import greedy, ids_of, some_ids

FIRST = some_ids(30)


def turn(generator, prompt, **keywords):
    answer = ids_of(generator, prompt, 6, **keywords)
    assert answer == greedy(prompt, 6)
    return prompt + answer


def test_the_next_turn_goes_on_from_the_last(generator, logged):
    history = turn(generator, turn(generator, FIRST) + some_ids(4, 1))
    turn(generator, history + some_ids(300, 2))
    assert logged("reused_tokens") == [0, 35, 45]


def test_a_repeated_or_edited_prompt_cuts_the_cache(generator, logged):
    for prompt in (FIRST, FIRST, FIRST[:20] + some_ids(3, 1)):
        turn(generator, prompt)
    assert logged("reused_tokens") == [0, 29, 20]


def test_tenants_share_nothing(generator, logged):
    for tenant in ("a", "b", None, "a", "default"):
        turn(generator, FIRST, tenant=tenant)
    assert logged("reused_tokens") == [0, 0, 0, 29, 29]


def test_a_few_shared_tokens_leave_a_conversation_alone(generator, logged):
    history = turn(generator, FIRST)
    other = turn(generator, FIRST[:5] + some_ids(9, 1))
    turn(generator, history)
    turn(generator, other)
    assert logged("reused_tokens") == [0, 0, 35, 19]


def test_a_long_shared_opening_is_copied(generator, logged):
    system = some_ids(100)
    histories = [turn(generator, system + some_ids(80, seed)) for seed in (1, 2)]
    for history in histories:
        turn(generator, history)
    assert logged("reused_tokens") == [0, 100, 185, 185]


def test_a_tenant_keeps_only_its_latest(generator, logged):
    kept = turn(generator, FIRST, tenant="quiet")
    histories = [
        turn(generator, some_ids(10, seed)) for seed in range(prefixes.MOST_PER_TENANT + 1)
    ]
    turn(generator, histories[1])
    turn(generator, histories[0])
    turn(generator, kept, tenant="quiet")
    assert logged("reused_tokens")[-3:] == [15, 0, 35]


def test_conversations_of_one_tenant_may_take_turns(generator, logged):
    for history in [turn(generator, some_ids(10, seed)) for seed in range(8)]:
        turn(generator, history)
    assert logged("reused_tokens") == [0] * 8 + [15] * 8


@pytest.mark.parametrize(("tokens", "kept"), [(15 * 6, 6), (15 * 6 - 1, 5), (1, 4)])
def test_fewer_long_caches_are_kept(generator, logged, monkeypatch, tokens, kept):
    monkeypatch.setattr(prefixes, "MOST_TOKENS_PER_TENANT", tokens)
    histories = [turn(generator, some_ids(10, seed)) for seed in range(8)]
    turn(generator, histories[-kept][:-1])
    turn(generator, histories[-kept - 1])
    assert logged("reused_tokens")[-2:] == [14, 0]


def test_a_full_shelf_takes_from_the_tenant_that_has_most(generator, logged, monkeypatch):
    monkeypatch.setattr(prefixes, "MOST_IN_ALL", 3)
    kept = turn(generator, FIRST, tenant="quiet")
    histories = [turn(generator, some_ids(10, seed)) for seed in range(3)]
    turn(generator, kept, tenant="quiet")
    turn(generator, histories[1])
    turn(generator, histories[0])
    assert logged("reused_tokens")[-3:] == [35, 15, 0]


def test_many_tenants_keep_a_bounded_number(runtime, generator):
    for number in range(prefixes.MOST_IN_ALL + 5):
        ids_of(generator, FIRST, 1, tenant=f"t{number}")
    holders = [each for each in runtime.statistics().tenants.values() if each.state_bytes]
    assert len(holders) == prefixes.MOST_IN_ALL


def test_a_replaced_model_starts_afresh(generator, folder, logged):
    history = turn(generator, FIRST)
    generator.network.replace_blocking(folder / "model.onnx")
    turn(generator, history)
    assert logged("reused_tokens") == [0, 0]


def test_a_removed_tenant_leaves_nothing_to_its_namesake(runtime, generator, logged):
    turn(generator, FIRST, tenant="guest")
    runtime.remove_tenant("guest")
    turn(generator, FIRST, tenant="guest")
    assert logged("reused_tokens") == [0, 0]


def test_a_budget_drops_caches_and_writes_none_to_disk(folder, network_cache, log):
    with ml.Runtime(threads=1, logger=log, network_cache=network_cache) as runtime:
        generator = Generator.load_blocking(runtime, folder)
        history = turn(generator, some_ids(600), tenant="guest")
        runtime.set_tenant("guest", memory_budget=runtime.statistics().tenants["guest"].state_bytes)
        turn(generator, some_ids(20, 1), tenant="guest")
        assert runtime.statistics().spilled_bytes == 0
        runtime.set_tenant("guest", memory_budget=None)
        turn(generator, history, tenant="guest")
    assert [each["reused_tokens"] for each in log.named("generation.ended")] == [0, 0, 0]
