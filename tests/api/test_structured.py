"""A model with random weights has no wish to conform, so every valid answer here is the grammar's doing."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

WORD = {"type": "string", "maxLength": 6}
SMALL = {"type": "integer", "minimum": -20, "maximum": 900}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = [
    record(name=WORD, age=SMALL),
    record(mood={"enum": ["glad", "sad", "🦜", 'a "quote"', None, 3]}),
    {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 5},
    record(inner=record(flag={"type": "boolean"}, tags={"type": "array", "items": WORD, "maxItems": 2})),
    {"anyOf": [record(kind={"const": "a"}, value=SMALL), record(kind={"const": "b"}, value={"type": "null"})]},
    {"$defs": {"point": record(x=SMALL, y=SMALL)}}
    | record(start={"$ref": "#/$defs/point"}, end={"$ref": "#/$defs/point"}),
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    record(day={"type": "string", "format": "date"}, optional=WORD) | {"required": ["day"]},
    {"type": "array", "prefixItems": [SMALL, WORD], "items": False, "minItems": 2},
    {"type": "integer", "minimum": 0, "maximum": 1000, "multipleOf": 7},
]


def test_200_sampled_answers_all_validate(server):
    def answer(seed):
        adapter = [None, "bard", "clerk"][seed % 3]
        return server.generate(
            prompt="JSON:", json_schema=SCHEMAS[seed % 10], adapter=adapter, seed=seed, max_tokens=200
        )

    plain = {"prompt": "JSON:", "seed": 1, "max_tokens": 100}
    alone = server.generate(**plain)
    with ThreadPoolExecutor(32) as threads:
        pending = threads.map(answer, range(200))
        assert server.generate(**plain) == alone
        answers = list(pending)
    for seed, each in enumerate(answers):
        assert each["finish_reason"] == "stop"
        jsonschema.validate(json.loads(each["text"]), SCHEMAS[seed % 10])
        assert not re.search(r"\s\s|\n", re.sub(r'"(\\.|[^"\\])*"', '""', each["text"]))
    assert len({each["text"] for each in answers}) > 120


@pytest.mark.parametrize("which", ["server", "guarded"])
def test_regex_and_choices(request, which):
    server, choices = request.getfixturevalue(which), ["no", "not sure", " yes", 'a "/b\\\n', "🦜"]
    for seed in range(8):
        assert server.generate(prompt="", choices=choices, seed=seed, ignore_eos=True)["text"] in choices
        assert re.fullmatch(
            r"\d{3}/[a-f]{2,4}", server.generate(prompt="a", regex=r"\d{3}/[a-f]{2,4}", seed=seed)["text"]
        )


def test_a_choice_that_begins_another_can_be_picked(server, models):
    for bias, expected in ((100, "no"), (-100, "no more")):
        body = {"prompt": "a", "choices": ["no", "no more"], "logit_bias": {models.tokenizer.eos_token_id: bias}}
        assert server.generate(**body)["text"] == expected


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("json_schema", {"type": "bird"}, "bird"),
        ("json_schema", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("json_schema", {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ("json_schema", {"$ref": "other.json"}, "other.json"),
        ("json_schema", {"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ("regex", "(a", "unclosed"),
        ("regex", r"(a)\1", "backreferences"),
        ("choices", [], "at least 1"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_cause(server, field, value, cause):
    response = server.http.post("/generate/stream", json={"prompt": "a", field: value})
    assert response.status_code == 400
    assert response.json()["error"]["param"] == field and cause in response.json()["error"]["message"]


def test_a_grammar_that_explodes_is_refused_and_the_next_works(server):
    branches = [
        {"anyOf": [record(**{f"k{i}{j}": SMALL}) | {"additionalProperties": True} for j in range(6)]} for i in range(12)
    ]
    for body in ({"json_schema": {"allOf": branches}}, {"regex": "(" * 20_000 + "a" + ")" * 20_000}):
        assert server.http.post("/generate", json={"prompt": "a"} | body).status_code == 400
    assert server.generate(prompt="a", regex="still here")["text"] == "still here"
