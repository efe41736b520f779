import json
from datetime import date

import pytest

from manylane import InputError, ModelError
from manylane.text.chat_template import ChatTemplate
from manylane.text.folder import Folder
from manylane.text.tokenizer import Tokenizer
from tests.text.folders import tokenizer

CHAT = [{"role": "user", "content": "<é> {{ 1 }}"}, {"role": "assistant", "content": "b"}]


@pytest.fixture
def render(tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer()))

    def call(template, **settings):
        settings["chat_template"] = template
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        folder = Folder(tmp_path)
        return ChatTemplate(folder, Tokenizer(folder)).render(CHAT)

    return call


TEMPLATES = {
    "  {% for m in messages %}\n{{ m.content }}\n  {% endfor %}\n.\n": "<é> {{ 1 }}\nb\n.",
    "{% for m in messages %}{{ m.role }}{% break %}{% endfor %}": "user",
    "{{ messages[0] | tojson }}": '{"role": "user", "content": "<é> {{ 1 }}"}',
    "{{ ['é'] | tojson(indent=1, ensure_ascii=true) }}": '[\n "\\u00e9"\n]',
    "{% for m in messages %}{% generation %}{{ loop.index }}{% endgeneration %}{% endfor %}": "12",
    "{{ tools is none }} {{ documents is none }} {{ add_generation_prompt }}": "True True True",
    "{% set n = namespace(a=1) %}{% set n.a = 2 %}{{ n.a }}{{ unknown }}": "2",
}


@pytest.mark.parametrize("template", TEMPLATES)
def test_what_templates_rely_on(render, template):
    assert render(template) == TEMPLATES[template]


def test_the_date(render):
    assert date.today() <= date.fromisoformat(render("{{ strftime_now('%Y-%m-%d') }}"))


def test_special_tokens_in_each_spelling(render, tmp_path):
    (tmp_path / "special_tokens_map.json").write_text('{"pad_token": {"content": "P"}}')
    template = "{{ bos_token }}{{ eos_token }}{{ pad_token }}{{ unk_token }}"
    assert render(template, bos_token="B", eos_token={"content": "E"}, unk_token=None) == "BEP"


def test_a_list_gives_its_default_and_a_file_comes_first(render, tmp_path):
    named = [{"name": "tool_use", "template": "T"}, {"name": "default", "template": "D"}]
    assert render(named) == "D"
    (tmp_path / "chat_template.jinja").write_bytes("\ufeffé\r\n{% if 1 %}\r\nF{% endif %}".encode())
    assert render(named) == "é\nF"


def test_an_empty_file_is_named(render, tmp_path):
    (tmp_path / "chat_template.jinja").touch()
    with pytest.raises(ModelError, match=r"chat_template\.jinja in .* is empty"):
        render("T")


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        (None, ModelError, "need a chat template, and there is neither chat_template.jinja nor"),
        ([{"name": "rag", "template": ""}], ModelError, "no template named 'default'.*rag"),
        (7, ModelError, "is not text"),
        ("{% if %}", ModelError, "tokenizer_config.json.* not a valid template"),
        ("{{ messages.append(1) }}", ModelError, "may not"),
        ("{{ messages.__class__.__name__ }}", ModelError, "may not"),
        ("{{ raise_exception('Roles must alternate') }}", InputError, "Roles must alternate"),
        ("{{ messages[5].role }}", InputError, "fails on these messages"),
        (
            "{% for _ in range(20_000) %}{{ 'x' * 1000 }}{% endfor %}{{ raise_exception('Late') }}",
            InputError,
            "tokenizer_config.json.* makes more than 16,777,216 characters",
        ),
    ],
)
def test_errors_name_the_cause(render, template, error, message):
    with pytest.raises(error, match=message):
        render(template)
