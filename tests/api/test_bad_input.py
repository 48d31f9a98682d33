"""Nothing that a request holds may harm another."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

ROUTES = {
    "/generate": {"prompt": "a"},
    "/generate/stream": {"prompt": "a"},
    "/v1/completions": {"model": "base", "prompt": "a"},
    "/v1/chat/completions": {"model": "base", "messages": [{"role": "user", "content": "a"}]},
}
FLOATS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
VOCAB_SIZE = 49152


def post(server, path, raw):
    """`raw` holds fields as JSON text, so that it can hold what JSON does not allow."""
    fields = {name: json.dumps(value) for name, value in (ROUTES[path] | {"max_tokens": 3}).items()} | raw
    return server.http.post(path, content="{" + ",".join(f'"{name}": {text}' for name, text in fields.items()) + "}")


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param"} and len(error["message"]) < 700
    return error


@pytest.fixture(autouse=True)
def neighbour(server):
    """A stream that begins before each test ends with its usual output, and a new request works."""
    body = {"prompt": "A neighbour", "adapter": "bard", "seed": 11, "max_tokens": 40}
    with server.stream(**body) as events:
        yield
        text = "".join(event["text"] for event in events)
    assert text == server.generate(**body)["text"]


@pytest.mark.parametrize("path", ROUTES)
def test_numbers_at_the_edge(server, path):
    served = [{"temperature": "1e-8"}, {"temperature": "1e-40"}, {"temperature": "1e-6"}, {"temperature": "1e4"}]
    served += [{"top_p": "1e-8"}, {"top_p": "1e-40"}, {"top_k": str(2**31)}, {"top_k": str(10**30)}]
    served += [{"seed": str(2**31)}, {"seed": str(2**64 - 1)}, {"seed": "-1"}, {"min_p": "1e-300"}]
    served += [{"repetition_penalty": "1e-3", "temperature": "1e-6"}, {"repetition_penalty": "1e3"}]
    for raw in served:
        response = post(server, path, raw)
        assert response.status_code == 200 and '"finish_reason":"length"' in response.text, raw
    for name in FLOATS:
        for value in ("NaN", "Infinity", "1e999", "1e300", "-3", '"1"'):
            refusal(post(server, path, {name: value}))
    for name, value in [("seed", 10**30), ("repetition_penalty", 0), ("max_tokens", -1), ("max_tokens", 10**30)]:
        assert refusal(post(server, path, {name: str(value)}))["param"] == name


@pytest.mark.parametrize("path", ["/generate", "/generate/stream", "/v1/completions"])
def test_ids_out_of_range(server, path):
    for token in (-1, VOCAB_SIZE, 2**63, 10**19):
        assert str(token) in refusal(post(server, path, {"prompt": f"[5, {token}]"}))["message"]
        assert refusal(post(server, path, {"logit_bias": f'{{"{token}": 1}}'}))["param"] == "logit_bias"
        refusal(server.http.post("/detokenize", json={"tokens": [token]}))


@pytest.mark.parametrize("path", ["/generate/stream", "/v1/completions"])
def test_empty_or_huge(server, path):
    for raw in (
        *({"prompt": text} for text in ("[]", "[[]]", "null", "7", '["a", 1]', '"\\ud800"')),
        {"prompt": json.dumps(" " * 1_000_000 + "x")},
        {"prompt": json.dumps(" " * 10_000 + "x" * 2000)},
        {"prompt": json.dumps([1] * 400_000)},
        {"prompt": json.dumps([None] * 400_000)},
        {"prompt": "[" * 20_000 + "]" * 20_000},
        {"logit_bias": json.dumps({f"x{index}": None for index in range(200_000)})},
        *({"json_schema": '{"not":' * depth + "{}" + "}" * depth} for depth in range(900, 1000, 7)),
        {"n": "1000000"},
        {"logprobs": "1000000"},
        {"stop": '""'},
        {"stop": json.dumps(["a"] * 33)},
        {"stop": json.dumps("a" * 1_000_000)},
        {"x" * 100_000: "1"},
    ):
        refusal(post(server, path, raw))
    refusal(post(server, path, {"stop": json.dumps(["a"] * 1_000_000)}), 413)
    for content in (b"", b"[]", b"null", b"{", b"\xff", b'{"prompt": "\xff"}'):
        refusal(server.http.post(path, content=content))


def test_messages_name_the_cause(server):
    for body, message in [
        ({}, "prompt: Field required."),
        ({"prompt": 7}, "prompt: Input should be a valid string or a valid list."),
        ({"prompt": [1, "a"]}, "prompt.1: Input should be a valid integer."),
        ({"prompt": "a", "top_p": 2}, "top_p: Input should be less than or equal to 1."),
        ({"prompt": "a", "top-p": 1}, "Unknown field 'top-p'."),
        ({"prompt": "a", "regex": "a", "choices": ["a"]}, "Give only one of regex and choices."),
        ({"prompt": "a", "max_tokens": 1, "max_length": 5}, "Give only one of max_tokens and max_length."),
    ]:
        assert refusal(server.http.post("/generate", json=body))["message"] == message


def test_routing_errors_have_the_same_shape(server):
    refusal(server.http.get("/nowhere"), 404)
    refusal(server.http.get("/generate"), 405)
    assert refusal(server.http.post("/adapters/bard/activate", json={}))["param"] == "version"


def test_a_seeded_request_ignores_its_neighbours(server):
    body = {"prompt": "Alone or not", "adapter": "clerk", "seed": 6, "max_tokens": 60, "top_p": 0.9, "logprobs": 0}
    alone = server.generate(**body)

    def bother(index):
        kinds = [
            {"temperature": 0},
            {"repetition_penalty": 1.5, "adapter": "bard"},
            {"frequency_penalty": 1, "seed": 6},
        ]
        with server.stream(prompt="x " * index, max_tokens=60, **kinds[index % 3]) as events:
            next(events) if index % 2 else list(events)

    with ThreadPoolExecutor(8) as threads:
        others = threads.map(bother, range(24))
        crowded = server.generate(**body)
        list(others)
    assert crowded["token_ids"] == alone["token_ids"]
    assert crowded["logprobs"] == pytest.approx(alone["logprobs"], abs=1e-3)


def test_schemathesis_finds_no_server_error_and_no_mismatch(server):
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    schema.validate()
    operations = [result.ok() for result in schema.get_all_operations()]
    assert {operation.path for operation in operations} > ROUTES.keys()
    for operation in operations:
        modes = [operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]

        @settings(max_examples=12, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
        @given(case=modes[0] | modes[1])
        def check(case):
            if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
                case.body["model"] = "bard"  # or no request would get past the 404
            case.call_and_validate(checks=[not_a_server_error, content_type_conformance, response_schema_conformance])

        check()
