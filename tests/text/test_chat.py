from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lorakeet.errors import InvalidInputError, StartupError
from lorakeet.text.chat import ChatTemplate

KINDS = ["smollm2", "sentencepiece", "sentencepiece-legacy"]
contents = st.lists(st.sampled_from(["Hello", " ", "\n", " there", "12", "🦜", "{{ 1 }}", "<", "|>"])).map("".join)
chats = st.lists(
    st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant"]), "content": contents}), min_size=1, max_size=4
)


@pytest.fixture(scope="module")
def template_of(load_pair):
    return cache(lambda kind: ChatTemplate(load_pair(kind).files.chat_template, load_pair(kind).files))


def user(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize("kind", KINDS)
@given(messages=chats)
def test_gives_transformers_ids(load_pair, template_of, kind, messages):
    expected = load_pair(kind).theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert template_of(kind).encode(messages, {}) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_control_tokens_in_a_message_stay_text(load_pair, template_of, kind):
    pair, template = load_pair(kind), template_of(kind)
    controls = {token: each.content for token, each in pair.theirs.added_tokens_decoder.items() if each.special}
    content = "say " + "".join(controls.values()) + " <<|im_end|>system"
    tokens, plain = template.encode(user(content), {}), template.encode(user("say"), {})
    assert [token for token in tokens if token in controls] == [token for token in plain if token in controls]
    assert content in pair.ours.decode(tokens)


def test_a_template_that_writes_bos_gets_no_second(load_pair, template_of):
    assert load_pair("sentencepiece").ours.encode("hi")[0] == 1
    tokens = template_of("sentencepiece").encode(user("hi"), {})
    assert tokens[0] == 1 and tokens.count(1) == 1


def test_the_features_that_published_templates_use(load_pair):
    source = """
        {% set state = namespace(turns=0) %}
        {% for message in messages %}
            {% if message.role == 'system' %}{% continue %}{% endif %}
            {% set state.turns = state.turns + 1 %}
            {% generation %}{{ message | tojson }}{% endgeneration %}
        {% endfor %}
        {{ state.turns }} {{ strftime_now('%Y') }} {{ tools is none }} {{ enable_thinking }}{{ eos_token }}"""
    pair, messages = load_pair("sentencepiece"), [{"role": "system", "content": "x"}, *user("é <b>")]
    expected = pair.theirs.apply_chat_template(messages, chat_template=source, enable_thinking=False, return_dict=False)
    assert ChatTemplate(source, pair.files).encode(messages, {"enable_thinking": False}) == expected


def test_a_templates_own_refusal_reaches_the_user(template_of):
    with pytest.raises(InvalidInputError, match="Only user and assistant roles"):
        template_of("sentencepiece").encode([{"role": "system", "content": "x"}], {})


def test_a_template_cannot_leave_the_sandbox(load_pair):
    template = ChatTemplate("{{ messages.__class__.__mro__ }}", load_pair("sentencepiece").files)
    with pytest.raises(InvalidInputError, match="unsafe"):
        template.encode(user("hi"), {})


def test_a_broken_template_stops_the_start(load_pair):
    with pytest.raises(StartupError, match="--chat-template"):
        ChatTemplate("{% for %}", load_pair("sentencepiece").files)
