"""The native routes."""

import pytest
import torch

from support.models import CONTEXT, oracle_logprobs

PROMPT = "The lorikeet feeds on"
END_OF_TEXT = 2


def joined(events, field):
    return [item for event in events for item in event.get(field, [])]


def spelled(text, **body):
    """Has the model say exactly `text`."""
    return {"prompt": PROMPT, "choices": [text], "temperature": 0} | body


@pytest.mark.parametrize("name", ["base", "bard"])
def test_an_answer_has_the_training_librarys_numbers(server, models, name):
    adapter = None if name == "base" else name
    answer = server.generate(
        prompt=PROMPT, adapter=adapter, max_tokens=8, temperature=0, logprobs=3, prompt_logprobs=True
    )
    prompt = models.tokenizer.encode(PROMPT)
    tokens = prompt + answer["token_ids"]
    expected = oracle_logprobs(models.oracles[name], tokens)[:-1]
    assert answer["prompt_logprobs"][0] is None
    got = answer["prompt_logprobs"][1:] + answer["logprobs"]
    assert got == pytest.approx(expected[torch.arange(len(got)), tokens[1:]].tolist(), abs=1e-3)
    assert [[each["id"] for each in top] for top in answer["top_logprobs"]] == expected[-8:].topk(3).indices.tolist()
    assert answer["text"] == models.tokenizer.decode(answer["token_ids"]) == "".join(answer["tokens"])
    assert answer["usage"] == {"prompt_tokens": len(prompt), "completion_tokens": 8, "cached_tokens": 0}
    assert answer["finish_reason"] == "length"
    assert answer["adapter"] == (adapter and f"bard@{server.http.get('/adapters/bard').json()['version']}")


def test_a_stream_adds_up_to_the_whole_answer(server):
    body = {"prompt": PROMPT, "adapter": "bard", "max_tokens": 40, "seed": 5, "logprobs": 1, "prompt_logprobs": True}
    whole, events = server.generate(**body), server.events(**body)
    assert "".join(event["text"] for event in events) == whole["text"]
    assert joined(events, "token_ids") == whole["token_ids"]
    assert joined(events, "logprobs") == pytest.approx(whole["logprobs"], abs=1e-3)
    assert len(joined(events, "prompt_logprobs")) == whole["usage"]["prompt_tokens"]
    assert not any("finish_reason" in event for event in events[:-1])
    assert all(events[-1][field] == whole[field] for field in ("finish_reason", "usage", "adapter", "seed"))


def test_only_what_is_asked_for_is_sent(server):
    answer = server.generate(prompt=PROMPT, max_tokens=2, top_p=None, stop=None)
    assert answer.keys() == {"text", "token_ids", "finish_reason", "adapter", "seed", "usage"}


def test_the_seed_in_an_answer_repeats_it(server):
    first, other = (server.generate(prompt=PROMPT, max_tokens=12) for _ in range(2))
    assert first["token_ids"] != other["token_ids"]
    assert server.generate(prompt=PROMPT, max_tokens=12, seed=first["seed"]) == first


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}, {"temperature": 1e-40}])
def test_the_narrowest_sampling_is_greedy(server, narrowing):
    greedy = server.generate(prompt=PROMPT, max_tokens=6, temperature=0)
    assert server.generate(prompt=PROMPT, max_tokens=6, **narrowing)["token_ids"] == greedy["token_ids"]


@pytest.mark.parametrize("penalty", [{"repetition_penalty": 1000}, {"presence_penalty": 2}, {"frequency_penalty": 2}])
def test_penalties_reach_the_sampler(server, models, penalty):
    body = {"prompt": PROMPT, "max_tokens": 2, "temperature": 0, "logit_bias": {"500": 100}}
    assert server.generate(**body)["token_ids"] == [500, 500]
    # Token 600 is biased to lose to 500 by one at the second step, and by more at the first.
    scores = oracle_logprobs(models.oracles["base"], [*models.tokenizer.encode(PROMPT), 500])[-2:]
    lead = scores[:, 500:600].T - scores[:, 500]
    rival = 500 + int((lead[:, 1] - lead[:, 0]).argmax())
    body["logit_bias"] = {"500": 50, str(rival): 49 - float(lead[rival - 500, 1])}
    assert server.generate(**body)["token_ids"] == [500, 500]
    assert server.generate(**body, **penalty)["token_ids"] == [500, rival]


def test_lengths(server):
    def new_tokens(**body):
        return len(server.generate(prompt=[5, 6, 7], ignore_eos=True, **body)["token_ids"])

    assert (new_tokens(), new_tokens(max_new_tokens=4), new_tokens(max_length=5), new_tokens(max_tokens=0)) == (
        128,
        4,
        2,
        0,
    )


@pytest.mark.parametrize("length", [CONTEXT - 1, CONTEXT, CONTEXT + 1])
@pytest.mark.parametrize("max_tokens", [0, 1, 2, None])
def test_the_edge_of_the_context(server, length, max_tokens):
    response = server.http.post("/generate", json={"prompt": [9] * length, "max_tokens": max_tokens})
    if length + (max_tokens or 0) <= CONTEXT:
        assert len(response.json()["token_ids"]) == (CONTEXT - length if max_tokens is None else max_tokens)
    else:
        assert response.status_code == 400
        assert str(CONTEXT) in response.text and str(length) in response.text


def test_end_of_text_is_counted_but_not_shown(server):
    body = {"prompt": PROMPT, "logit_bias": {str(END_OF_TEXT): 100}, "max_tokens": 3}
    answer = server.generate(**body)
    assert (answer["text"], answer["token_ids"], answer["finish_reason"]) == ("", [END_OF_TEXT], "stop")
    assert answer["usage"]["completion_tokens"] == 1
    assert server.generate(**body, ignore_eos=True)["text"] == "<|im_end|>" * 3


def test_an_empty_prompt_starts_from_bos(server):
    assert server.generate(prompt="", max_tokens=5, seed=1) == server.generate(prompt=[1], max_tokens=5, seed=1)


def test_a_control_token_in_a_prompt_is_that_token(server):
    assert server.generate(prompt="<|endoftext|>", max_tokens=5, seed=1) == server.generate(
        prompt=[0], max_tokens=5, seed=1
    )


def test_characters_cut_at_every_length_stream_as_the_whole_answer(server, models):
    text = "🦜 안녕 🦜"
    tokens = server.generate(**spelled(text))["token_ids"]
    assert len(tokens) > len(text)
    for count in range(1, len(tokens) + 1):
        body = spelled(text, max_tokens=count)
        streamed = "".join(event["text"] for event in server.events(**body))
        assert streamed == server.generate(**body)["text"] == models.tokenizer.decode(tokens[:count])


def test_a_stop_string_inside_tokens(server, models):
    body = {"prompt": PROMPT, "max_tokens": 12, "temperature": 0, "logprobs": 0}
    free = server.generate(**body)
    ends = [len(models.tokenizer.decode(free["token_ids"][:count])) for count in range(13)]
    stop = free["text"][ends[4] - 1 : ends[6] - 1]
    completing = next(count for count, end in enumerate(ends) if stop in free["text"][:end])
    answer, events = server.generate(**body, stop=["never said", stop]), server.events(**body, stop=stop)
    assert answer["text"] == "".join(event["text"] for event in events) == free["text"].partition(stop)[0]
    assert answer["token_ids"] == joined(events, "token_ids") == free["token_ids"][:completing]
    assert len(answer["logprobs"]) == answer["usage"]["completion_tokens"] == completing
    assert answer["finish_reason"] == events[-1]["finish_reason"] == "stop"


def test_text_that_almost_matches_a_stop_string_is_flushed(server):
    body = {"prompt": PROMPT, "max_tokens": 6, "temperature": 0}
    text = server.generate(**body)["text"]
    events = server.events(**body, stop=text[-9:] + "\0")
    assert "".join(event["text"] for event in events) == text
    assert events[-1]["finish_reason"] == "length"


def test_sentencepiece_text_reads_on_from_its_prompt(guarded):
    _, word = guarded.http.post("/tokenize", json={"prompt": "the"}).json()["tokens"]
    body = {"logit_bias": {str(word): 100}, "max_tokens": 2}
    assert guarded.generate(prompt="hello", **body)["text"] == " the the"
    assert guarded.generate(prompt="", **body)["text"] == "the the"
    chat = body | {"model": "base", "messages": [{"role": "user", "content": "hello"}]}
    assert guarded.http.post("/v1/chat/completions", json=chat).json()["choices"][0]["message"]["content"] == "the the"


def test_an_id_beyond_the_tokenizer_adds_no_text(guarded, long_model):
    answer = guarded.generate(prompt="hello", logit_bias={str(long_model.size + 1): 100}, max_tokens=2, logprobs=1)
    assert (answer["text"], answer["token_ids"]) == ("", [long_model.size + 1] * 2)


def test_tokenize_and_detokenize(server, models):
    text, messages = "Hello 🦜  12<|im_end|>", [{"role": "user", "content": "Hello"}]
    tokens = models.tokenizer.encode(text)
    expected = {"tokens": tokens, "count": len(tokens), "max_model_len": CONTEXT}
    assert server.http.post("/tokenize", json={"prompt": text}).json() == expected
    assert server.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": text}
    chat = models.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert server.http.post("/tokenize", json={"messages": messages}).json()["tokens"] == chat


def test_curl_needs_no_content_type(server):
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    assert server.http.post("/generate", content='{"prompt": "a", "max_tokens": 1}', headers=headers).status_code == 200
