"""Incremental decoding and stop strings, against decoding everything at once."""

import functools

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models

from manylane.text.transcript import Transcript
from tests.text.folders import VOCABULARY, compiled

WORDS = ["<s>", "▁", "▁one", "▁two", "s", *(f"<0x{byte:02X}>" for byte in range(256))]


@functools.cache
def llama_like():
    """It drops the first token's space, and spells rare characters in bytes."""
    made = tokenizers.Tokenizer(models.WordLevel({w: at for at, w in enumerate(WORDS)}, "<s>"))
    made.add_special_tokens(["<s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    made.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return made.compile()


def spelled(*parts):
    words = [[x] if x in WORDS else [f"<0x{byte:02X}>" for byte in x.encode()] for x in parts]
    return [WORDS.index(word) for part in words for word in part]


def encoded(text):
    return compiled().encode(text, add_special_tokens=False).ids


def pieces(ids, tokenizer=None, before=(), stops=()):
    transcript, added = Transcript((tokenizer or compiled()).decode, before, stops), []
    for each in ids:
        transcript.add(each)
        added.append(each)
        if transcript.has_stopped:
            break
    transcript.end()
    assert [token.id for token in transcript.ready] == added
    return [token.text for token in transcript.ready]


def test_a_character_comes_whole_with_its_last_byte():
    assert pieces(encoded("a😀é日")) == ["a", "", "", "", "😀", "é", "", "", "日"]


def test_a_token_is_ready_at_once_unless_its_text_is_undecided():
    transcript, counts = Transcript(compiled().decode, (), ["xy"]), []
    for each in encoded("axbñ"):
        transcript.add(each)
        counts.append(len(transcript.ready))
    assert counts == [1, 1, 3, 3, 5]


@settings(max_examples=300)
@given(st.lists(st.integers(0, VOCABULARY + 3), max_size=30))
def test_pieces_join_to_the_whole_for_any_ids(ids):
    assert "".join(pieces(ids)) == compiled().decode(ids)


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*WORDS[:5], "😀", "é"]), max_size=12), st.integers(0, 4))
def test_spaces_survive_and_a_prompt_is_continued(parts, cut):
    before, ids, decode = spelled(*parts[:cut]), spelled(*parts[cut:]), llama_like().decode
    if not decode(before):
        before = []
    assert decode(before) + "".join(pieces(ids, llama_like(), before)) == decode(before + ids)


def test_a_run_of_special_tokens_is_not_decoded_again_and_again():
    lengths = []

    def decode(ids):
        lengths.append(len(ids))
        return llama_like().decode(ids)

    transcript = Transcript(decode, (), ())
    for each in spelled("▁one", *["<s>"] * 100, "▁two"):
        transcript.add(each)
    assert "".join(token.text for token in transcript.ready) == "one two"
    assert max(lengths) == 2


def test_a_stray_byte_does_not_take_back_what_was_shown():
    ids = [*spelled("é"), WORDS.index("<0xFF>"), *spelled("▁one")]
    assert "".join(pieces(ids, llama_like())) == "é\ufffd one"


@pytest.mark.parametrize(
    ("text", "stops", "expected"),
    [
        ("one\n\nUser: two", ["\nUser:"], "one\n"),
        ("aaab", ["aab"], "a"),
        ("in the end", ["h"], "in t"),
        ("the", ["e", "th"], ""),
        ("one\nUse", ["\nUser:"], "one\nUse"),
        ("x日本y", ["本"], "x日"),
    ],
)
def test_text_ends_before_a_stop_string(text, stops, expected):
    assert "".join(pieces(encoded(text), stops=stops)) == expected


@settings(max_examples=300)
@given(st.text("the日", max_size=20), st.text("the日", min_size=1, max_size=4))
def test_any_stop_string_is_found(text, stop):
    assert "".join(pieces(encoded(text), stops=[stop])) == text.partition(stop)[0]
