"""What the benchmark reports about the tiny model. Nothing here depends on speed."""

import importlib
import json
import sys
from pathlib import Path

import pytest
import transformers

from support.models import oracle_logprobs
from support.server import running_server

BENCH = Path(__file__).parents[2] / "bench"
FLOAT32 = ("--device", "cpu", "--dtype", "float32")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("bench")


@pytest.fixture
def bench(monkeypatch):
    """Imports a module of bench/, which is no package."""
    monkeypatch.syspath_prepend(BENCH)
    return importlib.import_module


@pytest.fixture
def command(bench, monkeypatch, tmp_path):
    """Runs a script here, where torch is already loaded. Returns its exit status and its JSON."""

    def run(script, *args):
        monkeypatch.setattr(sys, "argv", [script, "--json", str(tmp_path / "report.json"), *map(str, args)])
        try:
            status = bench(script).main()
        except SystemExit as exit:
            status = exit.code
        return status or 0, json.loads((tmp_path / "report.json").read_text())

    return run


@pytest.fixture
def tiny(bench, cache):
    return bench("subject").Subject("tiny", cache, None, [])


def test_a_whole_run(command, cache, capsys):
    names = [*(f"cpu-batch-{name}" for name in ("generate", "chat", "labml", "prefix")), "cpu-schema-neighbours"]
    status, report = command("run", "tiny", *names, "--runs", 1, "--cache", cache, "--", *FLOAT32)

    assert status == 0
    assert [(each["case"], each["passed"], each["allowed"]) for each in report["check"]] == [
        ("base", True, 1e-3),
        ("adapter", True, 1e-3),
    ]
    assert (report["server"]["dtype"], report["server"]["adapters"]) == ("float32", 32)
    assert report["server"]["resident_bytes"] > 50257 * 64 * 4
    rows = {row["workload"]: row for row in report["rows"]}
    assert {name: (row["prompt_tokens"], row["new_tokens"]) for name, row in rows.items()} == {
        **dict.fromkeys(("cpu-batch", *names[:3]), (16 * 16, 16 * 32)),
        "cpu-batch-prefix": (16 * 516, 16 * 32),
        "cpu-schema-none": (16 * 16, 16 * 64),
        "cpu-schema-neighbours": (8 * 16, 8 * 64),
    }
    assert rows["cpu-batch"]["cached_tokens"] == 0
    assert rows["cpu-batch-prefix"]["cached_tokens"] > 16 * 400
    assert rows["cpu-batch-generate"]["first_token_ms_p50"] is None
    neighbours, twin = rows["cpu-schema-neighbours"], rows["cpu-schema-none"]
    assert neighbours["cost"] == pytest.approx(1 - 2 * neighbours["tokens_per_s"] / twin["tokens_per_s"])
    assert neighbours["too_costly"] == (neighbours["cost"] > 0.1)
    # The head and two blocks, in float32, are read for every token; the rest adds little.
    reads = 32 * 4 * (50257 * 64 + 2 * 12 * 64 * 64) / report["machine"]["bytes_per_s"]
    products = 2 * 16 * 32 * 50257 * 64 / report["machine"]["flops"]
    assert 0.7 < rows["cpu-batch"]["limit"] * max(reads, products) / (16 * 32) < 1
    table = capsys.readouterr().out
    assert all(f"{row['tokens_per_s']:,.1f}" in table for row in rows.values())


def test_another_server_and_a_wrong_one(command, bench, tiny, monkeypatch, cache):
    tiny.adapters.make("a", 16)
    with running_server(tiny.model, *FLOAT32, "--served-name", "base", "--preload", tiny.adapters.folder) as server:
        status, report = command("run", "base", "cpu-solo", "cpu-batch-chat", "--runs", 2, "--url", server.url)
        base = bench("exactness").ask(server.url, None)
    assert status == 0
    assert report["skipped"].keys() == {"cpu-batch-chat"}
    solo = report["rows"][0]
    assert (solo["prompt_tokens"], solo["new_tokens"]) == (3 * 64, 3 * 64)
    assert solo["tokens_per_s"] == pytest.approx(sum(run["tokens_per_s"] for run in solo["runs"]) / 2)

    # A server that answers with the base model, whatever the adapter.
    engine = {"device": "cpu", "dtype": "float32", "int8": False}
    verdicts = bench("exactness").check(base, tiny.model, *tiny.adapters.make("check", 1), tiny.adapters.spec, engine)
    assert [each["passed"] for each in verdicts] == [True, False]
    monkeypatch.setattr(type(tiny), "check", lambda _: {"check": verdicts})
    status, report = command("run", "tiny", "--cache", cache)
    assert "not those of transformers" in status
    assert report["rows"] == []


def test_perplexity_scores_windows_as_transformers_does(bench, tiny):
    tokens = list(range(1000, 1050))
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.model, dtype="float32")
    windows = (tokens[:32], tokens[32:])
    expected = [oracle_logprobs(model, each)[range(len(each) - 1), each[1:]] for each in windows]

    served = bench("perplexity").score(tiny.model, " ".join(FLOAT32), tokens, window=32)

    assert served == pytest.approx([value for each in expected for value in each.tolist()], abs=1e-3)
