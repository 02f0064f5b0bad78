"""Chat templates, as rendered without transformers and by it."""

import copy
import json
from types import SimpleNamespace

import pytest
from jinja2 import TemplateError
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from rollserve.handlers.checkpoint.tokenizer.loading import load_tokenizer

QUESTION = {"role": "user", "content": " Is 1 < 2 & 'é' 你好? 👍\n"}
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"unit": "°C", "city": "<Zürich>"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "It's <b>", "parameters": {}}}]
CHAT = [
    {"role": "system", "content": "Be brief."},
    QUESTION,
    {"role": "assistant", "content": None, "reasoning": "I will ask.", "tool_calls": [CALL]},
    {"role": "tool", "content": "21"},
    {"role": "assistant", "content": "It is ", "thinking": "Warm", "reasoning_content": "Mild"},
]
TURNS = "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
TRIMMED = TURNS.replace("m.content", "m.content | trim")
PARTS = "{% for m in messages %}{% for part in m.content %}[{{ part.text }}]{% endfor %}{% endfor %}"
THOUGHTS = "{% for m in messages %}<think>{{ m.reasoning_content }}</think>{{ m.content }}{% endfor %}"
TEMPLATES = {
    "turns": TURNS + "{% if add_generation_prompt %}<assistant>{% endif %}",
    "variables": "{{ messages | tojson(sort_keys=true) }} {{ tools }} {{ documents }} {{ add_generation_prompt }}",
    "special tokens": "{{ bos_token }} {{ image_token }} {{ pad_token is defined }} {{ enable_thinking }}",
    "tojson": "{{ tools | tojson }} {{ messages[2].tool_calls | tojson(indent=2) }} {{ messages[1] | tojson(true) }}"
    "{{ documents | tojson(separators=(',', ':'), sort_keys=true) }}",
    "generation": "{% set x = 1 %}{% for m in messages %}\n  {% generation %}\n{% set x = 2 %}{{ m.content }}\n"
    "  {%- endgeneration %}\n{{ x }}{% endfor %}",
    "whitespace": "  {% for m in messages %}\n\t{% if m.content %}\r\n {{ m.content }}\n {% endif %}\n{% endfor %}.\n",
    "loop controls": "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.role }}{% break %}"
    "{% endfor %}",
    "date": "{{ strftime_now('%Y-%m-%d %%') | length }}",
}


def both(folder):
    theirs = PreTrainedTokenizerFast.from_pretrained(folder)
    return load_tokenizer(folder, SimpleNamespace(model_type="llama")), theirs


@pytest.fixture
def folder(tmp_path):
    Tokenizer(WordLevel({word: index for index, word in enumerate("abcd")}, "a")).save(str(tmp_path / "tokenizer.json"))
    configure(tmp_path)
    return tmp_path


def configure(folder, **settings):
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "image_token": "<image>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokens | settings))


def render(tokenizer, template, messages, **options):
    return tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_renders_as_in_transformers(folder, name):
    ours, theirs = both(folder)
    for options in (
        {},
        {"add_generation_prompt": True, "enable_thinking": False, "bos_token": "<other>"},
        {"tools": TOOLS, "documents": [{"title": "Größe", "text": "a\nb"}]},
        {"tools": [], "documents": []},
    ):
        assert render(ours, TEMPLATES[name], CHAT, **options) == render(theirs, TEMPLATES[name], CHAT, **options)


@pytest.mark.parametrize(
    ("template", "last", "field", "ending"),
    [
        (TURNS, {"content": "It is "}, True, "<assistant>It is "),
        (TURNS, {"content": ""}, True, "<assistant>"),
        (TURNS, {"content": "assistant"}, "content", "<assistant>assistant"),
        (TRIMMED, {"content": " It is \n"}, True, "<assistant>It is"),
        (PARTS, {"content": [{"text": "One"}, {"text": "Two "}, {"type": "image"}]}, True, "[One][Two "),
        (THOUGHTS, {"reasoning_content": "Well, "}, "reasoning_content", "<think>Well, "),
        (THOUGHTS, {"reasoning": "Well, "}, "thinking", "<think>Well, "),
    ],
)
def test_a_final_message_is_continued_where_its_text_ends(folder, template, last, field, ending):
    messages = [QUESTION, {"role": "assistant"} | last]
    before = copy.deepcopy(messages)
    ours, theirs = (render(each, template, messages, continue_final_message=field) for each in both(folder))
    assert ours == theirs
    assert ours.endswith(ending)
    assert messages == before


@pytest.mark.parametrize(
    ("template", "messages", "options", "error", "message"),
    [
        ("{{ raise_exception('Roles must alternate.') }}", CHAT, {}, TemplateError, "Roles must alternate"),
        ("{{ messages.append(1) }}", CHAT, {}, TemplateError, "unsafe"),
        ("{% for %}", CHAT, {}, TemplateError, "Expected an expression"),
        (TURNS, [], {}, ValueError, "no messages"),
        (TURNS, CHAT, {"documents": ["text"]}, TypeError, "documents must be an object"),
        (TURNS, CHAT, {"return_assistant_tokens_mask": True}, ValueError, "cannot be set"),
        (TURNS, CHAT, {"continue_final_message": True, "add_generation_prompt": True}, ValueError, "exclude"),
        (TURNS, CHAT[:3], {"continue_final_message": True}, ValueError, "has no content"),
        (TURNS, CHAT, {"continue_final_message": "thinking"}, ValueError, "does not read the thinking"),
        ("{{ messages[0].content }}", CHAT, {"continue_final_message": True}, ValueError, "leaves out the message"),
        (PARTS, [QUESTION | {"content": [{}]}], {"continue_final_message": True}, ValueError, "has no text"),
    ],
)
def test_what_transformers_refuses_is_refused(folder, template, messages, options, error, message):
    ours, theirs = both(folder)
    with pytest.raises(error):
        render(theirs, template, messages, **options)
    with pytest.raises(error, match=message):
        render(ours, template, messages, **options)


@pytest.mark.parametrize(
    ("setting", "files", "expected"),
    [
        ("A", {}, ["A", "A"]),
        ([{"name": "default", "template": "A"}, {"name": "tool_use", "template": "B"}], {}, ["A", "B"]),
        ([{"name": "default", "template": "A"}, {"name": "rag", "template": "B"}], {}, ["A", "A"]),
        ("A", {"chat_template": "É"}, ["É", "É"]),
        ("A", {"chat_template": "B", "additional_chat_templates/tool_use": "C"}, ["B", "C"]),
    ],
)
def test_files_outrank_the_setting_and_tools_choose_their_template(folder, setting, files, expected):
    configure(folder, chat_template=setting)
    (folder / "additional_chat_templates").mkdir()
    for name, template in files.items():
        (folder / f"{name}.jinja").write_text(template, "utf-8")
    for tokenizer in both(folder):
        assert [tokenizer.get_chat_template(tools=tools) for tools in (None, TOOLS)] == expected


@pytest.mark.parametrize("setting", [None, [{"name": "rag", "template": "A"}]])
def test_a_model_without_a_default_template_says_so(folder, setting):
    configure(folder, chat_template=setting)
    for tokenizer in both(folder):
        with pytest.raises(ValueError, match=r"chat.template"):
            tokenizer.get_chat_template()
