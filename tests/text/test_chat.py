"""`manylane chat`."""

import io
import json
import os
import pty
import subprocess
import sys

import pytest

from manylane.cli import main, terminal
from manylane.text import Generator
from tests.text.folders import CONTEXT


@pytest.fixture
def asked(monkeypatch):
    """The prompts and keywords that reach the generator."""
    calls, original = [], Generator.stream_blocking

    def spy(self, prompt, **keywords):
        calls.append((prompt, keywords))
        return original(self, prompt, **keywords)

    monkeypatch.setattr(Generator, "stream_blocking", spy)
    return calls


@pytest.fixture
def chat(folder, network_cache, monkeypatch, capsys):
    def call(typed, *more):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed)))
        usual = ["--max-tokens", 12, "--temperature", 0, "--network-cache", network_cache]
        with pytest.raises(SystemExit) as stop:
            main(["chat", *map(str, [folder, *usual, *more])])
        return stop.value.code, *capsys.readouterr()

    return call


def contents(call):
    return [message["content"] for message in call[0]]


def test_each_line_is_a_turn(chat, asked, generator, tmp_path, capsys):
    typed = "\ufeffCafé?\r\n\r\nMore".encode()
    code, out, err = chat(typed, "--system", "Be brief", "--log", tmp_path / "log")
    first, second = asked
    answers = ["".join(x.text for x in generator.stream_blocking(p, **k)) for p, k in asked[:2]]
    assert [message["role"] for message in second[0]] == ["system", "user", "assistant", "user"]
    assert contents(second) == [*contents(first), answers[0], "More"]
    assert contents(first) == ["Be brief", "Café?"]
    terminal.show_flowing("\n".join([*answers, ""]))
    assert (code, out) == (0, capsys.readouterr().out)
    assert "reached --max-tokens" in err
    events = map(json.loads, (tmp_path / "log").read_text().splitlines())
    reused = [each["reused_tokens"] for each in events if each["event"] == "generation.ended"]
    assert reused[0] == 0 < reused[1]


def test_sampling_options_reach_the_generator(chat, asked):
    options = ["--temperature", 2, "--top-p", 0.5, "--top-k", 9, "--seed", 3, "--stop", "x"]
    assert chat(b"Hi", *options)[0] == 0
    expected = {"temperature": 2, "top_p": 0.5, "top_k": 9, "seed": 3, "stop": ["x"]}
    assert asked[0][1] == expected | {"max_tokens": 12}


def test_an_answer_cannot_steer_the_terminal(capsys):
    terminal.show_flowing("[red]a\x1b[2J\x9b\r\u202e\n\tb\u200dc\xa0")
    assert capsys.readouterr().out == "[red]a\\x1b[2J\\x9b\\r\\u202e\n\tb\u200dc\xa0"


def test_old_turns_make_room(chat, asked):
    lines = [letter * (CONTEXT // 3) for letter in "xyz"]
    code, _, err = chat("\n".join(lines).encode(), "--system", "S")
    assert code == 0 and "forgotten" in err
    assert [contents(asked[-1])[at] for at in (0, 1, 3)] == ["S", *lines[1:]]


@pytest.mark.parametrize(
    ("typed", "message"), [(b"x" * CONTEXT, "context is 700"), (b"caf\xe9", "not UTF-8")]
)
def test_a_line_that_cannot_be_used_is_an_error(chat, typed, message):
    code, out, err = chat(typed)
    assert (code, out) == (1, "") and message in err


@pytest.mark.parametrize(("stopped", "code", "turns"), [({1, 3}, 0, 4), ({1, 2}, 130, 2)])
def test_ctrl_c_stops_an_answer(chat, asked, monkeypatch, stopped, code, turns):
    shown = []

    def show(text):
        if len(asked) in stopped and len(shown) < len(asked):
            shown.append(text)
            raise KeyboardInterrupt
        shown[:] = [*shown, text][: len(asked)]

    monkeypatch.setattr(terminal, "show_flowing", show)
    assert chat(b"a\nb\nc\nd\n")[0] == code
    assert len(asked) == turns
    assert contents(asked[1]) == ["a", shown[0], "b"]


def test_a_terminal_is_prompted_and_outlives_a_bad_line(chat, folder, network_cache):
    ours, theirs = pty.openpty()
    os.write(ours, b"x" * CONTEXT + b"\nHi\n\x04")
    options = ["--max-tokens", "12", "--temperature", "0", "--network-cache", network_cache]
    command = [sys.executable, "-m", "manylane", "chat", folder, *options]
    with open(ours), open(theirs) as keyboard:  # noqa: PTH123
        process = subprocess.run(
            command, stdin=keyboard, capture_output=True, encoding="utf-8", timeout=600
        )
    assert (process.returncode, process.stdout) == chat(b"Hi")[:2]
    assert "> Error: the prompt has" in process.stderr
