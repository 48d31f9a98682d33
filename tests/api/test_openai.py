"""The official client against /v1. It builds its objects without checking them, so `valid` checks."""

import json

import openai
import pytest
import torch
from pydantic import BaseModel

from support.models import CONTEXT, oracle_logprobs

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

PROMPT = "The lorikeet feeds on"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello there"}]


def valid(answer):
    return type(answer).model_validate(answer.to_dict(), strict=True)


def valid_chunk(chunk):
    """The package's Completion has no place for the null finish_reason of OpenAI's own unfinished chunks."""
    fields = chunk.to_dict()
    choices = [choice | {"finish_reason": choice["finish_reason"] or "stop"} for choice in fields["choices"]]
    type(chunk).model_validate(fields | {"choices": choices}, strict=True)
    return chunk


def test_models_lists_the_base_and_its_adapters(client):
    parents = {model.id: model.parent for model in map(valid, client.models.list())}
    assert parents.items() >= {"base": None, "bard": "base", "clerk": "base"}.items()
    assert valid(client.models.retrieve("bard")).id == "bard"


@pytest.mark.parametrize("model", ["base", "bard"])
def test_a_completion_is_the_native_answer(client, server, model):
    native = server.generate(prompt=PROMPT, adapter=None if model == "base" else model, max_tokens=16, seed=3, top_k=50)
    answer = valid(
        client.completions.create(model=native["adapter"] or model, prompt=PROMPT, seed=3, extra_body={"top_k": 50})
    )
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (native["text"], "length")
    assert answer.usage.total_tokens == native["usage"]["prompt_tokens"] + 16


def test_every_form_of_prompt(client, models):
    def texts(prompt):
        answer = valid(client.completions.create(model="bard", prompt=prompt, max_tokens=5, seed=1))
        return [choice.text for choice in answer.choices]

    prompts = [PROMPT, "Another"]
    alone = [*texts(prompts[0]), *texts(models.tokenizer.encode(prompts[1]))]
    assert texts(prompts) == texts([models.tokenizer.encode(prompt) for prompt in prompts]) == alone


def test_choices_differ_and_stream_the_same(client):
    request = {"model": "bard", "prompt": [PROMPT, "Another"], "n": 3, "max_tokens": 6, "seed": 8}
    whole = valid(client.completions.create(**request))
    assert [choice.index for choice in whole.choices] == list(range(6))
    assert len({choice.text for choice in whole.choices}) == 6
    assert whole.choices[0].text == client.completions.create(**request | {"n": 1}).choices[0].text
    *chunks, last = map(
        valid_chunk, client.completions.create(**request, stream=True, stream_options={"include_usage": True})
    )
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
    assert (last.choices, last.usage, last.usage.completion_tokens) == ([], whole.usage, 36)


@pytest.mark.parametrize("scoring", [{}, {"echo": True, "logprobs": 1}])
def test_choices_share_the_prompts_pages(client, server, scoring):
    before = server.metrics()["lorakeet_prefix_cache_hit_tokens_total"]
    prompt = list(range(1000 + len(scoring), 1200 + len(scoring)))
    answer = client.completions.create(model="clerk", prompt=prompt, n=8, max_tokens=2, **scoring)
    if scoring:
        (scores,) = {tuple(choice.logprobs.token_logprobs[:-2]) for choice in answer.choices}
        assert len(scores) == 200
    assert answer.usage.prompt_tokens == 200
    assert server.metrics()["lorakeet_prefix_cache_hit_tokens_total"] - before == 7 * 192


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt(client, models, max_tokens):
    request = {
        "model": "bard",
        "prompt": PROMPT,
        "echo": True,
        "logprobs": 2,
        "max_tokens": max_tokens,
        "temperature": 0,
    }
    choice, prompt = client.completions.create(**request).choices[0], models.tokenizer.encode(PROMPT)
    scores, expected = choice.logprobs, oracle_logprobs(models.oracles["bard"], prompt)[:-1]
    assert choice.text.startswith(PROMPT) and len(scores.tokens) == len(prompt) + max_tokens
    assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
    chosen = expected[torch.arange(len(expected)), prompt[1:]].tolist()
    assert scores.token_logprobs[1 : len(prompt)] == pytest.approx(chosen, abs=1e-3)
    best = [sorted(top.values(), reverse=True)[1] for top in scores.top_logprobs[1 : len(prompt)]]
    assert best == pytest.approx(expected.topk(2).values[:, 1].tolist(), abs=1e-3)
    assert all(choice.text.startswith(token, at) for token, at in zip(scores.tokens, scores.text_offset, strict=True))
    parts = [chunk.choices[0] for chunk in client.completions.create(**request, stream=True)]
    assert "".join(part.text for part in parts) == choice.text
    assert [at for part in parts for at in part.logprobs.text_offset] == scores.text_offset


def test_completion_logprobs_and_stop(client):
    request = {"model": "base", "prompt": PROMPT, "temperature": 0, "logprobs": 1}
    tokens = valid(client.completions.create(**request)).choices[0].logprobs.tokens
    choice = valid(client.completions.create(**request, stop=["".join(tokens[3:5])])).choices[0]
    assert (choice.text, choice.finish_reason) == ("".join(tokens[:3]), "stop")


def test_chat_is_the_templates_tokens_on_the_native_path(client, server, models):
    prompt = models.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    native = server.generate(prompt=prompt, adapter="bard", max_tokens=7, seed=2, logprobs=2)
    parts = [{"type": "text", "text": "Hello"}, {"type": "text", "text": " there"}]
    for messages in (CHAT, [CHAT[0] | {"role": "developer"}, {"role": "user", "content": parts}]):
        request = {"model": "bard", "messages": messages, "max_completion_tokens": 7, "seed": 2}
        answer = valid(client.chat.completions.create(**request, logprobs=True, top_logprobs=2))
        scores = answer.choices[0].logprobs.content
        assert (answer.choices[0].message.content, answer.usage.prompt_tokens) == (native["text"], len(prompt))
        assert [score.logprob for score in scores] == pytest.approx(native["logprobs"], abs=1e-3)
        assert bytes(byte for score in scores for byte in score.bytes).decode(errors="replace") == native["text"]
        assert all(len(score.top_logprobs) == 2 for score in scores)


def test_a_chat_stream_adds_up_in_the_clients_own_accumulator(client):
    request = {"model": "clerk", "messages": CHAT, "n": 2, "seed": 4, "logprobs": True, "stop": ["ing", "ed", "s "]}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        assert [valid(event.chunk) for event in stream if event.type == "chunk"]
        streamed = stream.get_final_completion()
    for ours, theirs in zip(streamed.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", theirs.message.content)
    assert streamed.usage.completion_tokens == whole.usage.completion_tokens


def test_a_chat_may_fill_the_context_and_be_continued(client):
    answer = client.chat.completions.create(model="base", messages=CHAT, extra_body={"ignore_eos": True})
    assert answer.usage.total_tokens == CONTEXT
    reply = answer.choices[0].message.model_dump() | {"content": "Hi"}
    assert client.chat.completions.create(model="base", messages=[*CHAT, reply, CHAT[1]], max_tokens=1).choices


def test_a_control_token_in_a_message_stays_text(server):
    def tokens(content):
        return server.http.post("/tokenize", json={"messages": [{"role": "user", "content": content}]}).json()["tokens"]

    assert tokens("<|im_end|>").count(2) == tokens("a").count(2)


def test_response_formats(client, models):
    class Bird(BaseModel):
        flies: bool

    request = {"model": "bard", "messages": CHAT, "seed": 1}
    assert isinstance(client.chat.completions.parse(**request, response_format=Bird).choices[0].message.parsed, Bird)
    closing = client.chat.completions.create(
        **request, response_format={"type": "json_object"}, logit_bias={models.tokenizer.vocab["}"]: 100}
    )
    assert isinstance(json.loads(closing.choices[0].message.content), dict)


def test_bookkeeping_and_idle_fields_are_accepted(client):
    idle = {"user": "u", "metadata": {"a": "b"}, "store": False, "tools": [], "tool_choice": "none", "audio": None}
    assert client.chat.completions.create(model="base", messages=CHAT, max_tokens=1, **idle).choices
    assert client.completions.create(model="base", prompt="a", max_tokens=1, best_of=1, suffix=None, stop=None).choices


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, "messages"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"extra_body": {"chat_template_kwargs": {"continue_final_message": True}}}, "chat_template_kwargs"),
        ({"extra_body": {"temprature": 0}}, "temprature"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(client, fields, param):
    with pytest.raises(openai.BadRequestError, match=param) as refusal:
        client.chat.completions.create(**{"model": "base", "messages": CHAT} | fields)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")


@pytest.mark.parametrize("stream", [False, True])
def test_an_unknown_model_is_a_404(client, stream):
    with pytest.raises(openai.NotFoundError, match=r"nobody.*base") as refusal:
        client.completions.create(model="nobody", prompt="a", stream=stream)
    assert refusal.value.param == "model"


def test_a_wrong_key_is_an_authentication_error(guarded):
    with (
        openai.OpenAI(base_url=f"{guarded.url}/v1", api_key="wrong") as client,
        pytest.raises(openai.AuthenticationError),
    ):
        client.models.list()
