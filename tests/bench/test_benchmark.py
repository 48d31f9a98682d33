"""What the benchmark reports about the tiny model. Nothing here depends on speed."""

import json
import sys
from contextlib import ExitStack, nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers

from support.models import oracle_logprobs

sys.path.append(str(Path(__file__).parents[2] / "bench"))
import exactness
import host
import perplexity
import run
import serving
from load import Target, client_processes
from report import render
from subject import Subject
from workloads import select

NAMES = [*(f"cpu-batch-{name}" for name in ("generate", "chat", "labml", "prefix")), "cpu-schema-neighbours"]


def command(folder, *args):
    """Runs it in this process, where torch is already loaded. Returns its exit status and its report."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ending:
        patch.setattr(sys, "argv", [*map(str, ("run.py", "--cache", folder, "--json", folder / "report.json", *args))])
        run.main()
    return ending.value.code, json.loads((folder / "report.json").read_text())


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    """A whole run. Starting a server is most of the time, so its servers stay up for the other tests."""
    folder, servers, serve = tmp_path_factory.mktemp("bench"), [], serving.serve
    with ExitStack() as stack:

        def serve_and_keep(*args):
            servers.append(stack.enter_context(serve(*args)))
            return nullcontext(servers[-1])

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(serving, "serve", serve_and_keep)
            status, report = command(folder, "tiny", *NAMES, "--runs", 1, "--", "--device", "cpu", "--dtype", "float32")
        assert status == 0
        yield SimpleNamespace(
            report=report, folder=folder, server=servers[-1][0], tiny=Subject("tiny", folder, None, [])
        )


def test_a_whole_run(done):
    report = done.report
    assert [(each["case"], each["passed"], each["allowed"]) for each in report["check"]] == [
        ("base", True, 1e-3),
        ("adapter", True, 1e-3),
    ]
    assert (report["server"]["dtype"], report["server"]["adapters"]) == ("float32", 32)
    assert report["server"]["resident_bytes"] > 50257 * 64 * 4
    rows = {row["workload"]: row for row in report["rows"]}
    assert {name: (row["prompt_tokens"], row["new_tokens"]) for name, row in rows.items()} == {
        **dict.fromkeys(("cpu-batch", *NAMES[:3]), (16 * 16, 16 * 32)),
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
    assert all(f"{row['tokens_per_s']:,.1f}" in render(report) for row in rows.values())


def test_a_server_given_by_its_address(done):
    args = done.tiny.model, "cpu-solo", "cpu-batch-chat", "--runs", 2, "--url", done.server.url
    status, report = command(done.folder, *args)
    assert (status, list(report["skipped"])) == (0, ["cpu-batch-chat"])
    solo = report["rows"][0]
    assert (solo["prompt_tokens"], solo["new_tokens"]) == (3 * 64, 3 * 64)
    assert solo["tokens_per_s"] == pytest.approx(sum(each["tokens_per_s"] for each in solo["runs"]) / 2)

    status, report = command(done.folder, "nobody", "cpu-solo-base", "--url", done.server.url)
    assert "answered 404" in status
    assert report["rows"] == []


def test_a_peer_is_timed_on_the_rows_that_it_can_run(done):
    server = done.server.url, done.tiny.model
    args = SimpleNamespace(greedy=False, runs=2, against=server, llamacpp=False)
    with client_processes() as pool:
        plain, chat = run.run_workloads(args, pool, Target(*server), select(["cpu-batch-chat"], "cpu"))
    peer_rates = [each["tokens_per_s"] for each in plain["peer_runs"]]
    assert plain["ratio"] == pytest.approx(2 * plain["tokens_per_s"] / sum(peer_rates))
    assert "peer" not in chat


def test_the_host_is_timed_on_a_device_that_only_waits(done, capsys, monkeypatch):
    monkeypatch.setattr(
        sys, "argv", ["host.py", "cpu-mixed", "--step-ms", "5", "--runs", "1", "--cache", str(done.folder)]
    )
    host.main()
    name, rate, *_ = capsys.readouterr().out.splitlines()[-1].split()
    assert name == "cpu-mixed"
    assert 0 < float(rate.replace(",", "")) <= 16 / 0.005


def test_a_server_that_ignores_the_adapter_fails_the_run(done, monkeypatch):
    adapters, engine = done.tiny.adapters, {"device": "cpu", "dtype": "float32", "int8": False}
    served = exactness.ask(done.server.url, adapter=None)
    verdicts = exactness.check(served, done.tiny.model, *adapters.make("check", 1), adapters.spec, engine)
    assert [each["passed"] for each in verdicts] == [True, False]

    monkeypatch.setattr(Subject, "check", lambda _: {"check": verdicts})
    status, report = command(done.folder, "tiny")
    assert "not those of transformers" in status
    assert report["rows"] == []


def test_perplexity_scores_windows_as_transformers_does(done):
    tokens = list(range(1000, 1050))
    model = transformers.AutoModelForCausalLM.from_pretrained(done.tiny.model, dtype="float32")
    expected = [oracle_logprobs(model, each)[range(len(each) - 1), each[1:]] for each in (tokens[:32], tokens[32:])]
    served = perplexity.score(done.server, tokens, window=32)
    assert served == pytest.approx([value for each in expected for value in each.tolist()], abs=1e-3)
