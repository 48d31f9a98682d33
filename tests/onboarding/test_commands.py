import json
import os
import pty
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
from typer.testing import CliRunner

from lorakeet.cli import app
from lorakeet.cli.sources import adapter_files, default_name
from support.adapters import upload
from support.models import save_tiny_model
from support.server import running_server


def lorakeet(*args, status=0, stdin=None):
    result = CliRunner().invoke(app, [str(arg) for arg in args], input=stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def push(*args):
    return lorakeet("adapters", "push", *args).stdout.strip()


def largest_difference(result):
    return float(re.search(r"Largest difference: (\S+)", result.stdout)[1])


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "lorakeet", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "fastapi", "httpx", "huggingface_hub", "transformers"}
    assert all(name in result.stdout for name in ("serve", "generate", "adapters", "verify"))


def test_generate_prints_the_servers_text_and_keeps_figures_out_of_the_pipe(server):
    expected = server.generate(prompt="Hello", max_tokens=12, seed=3, temperature=0.7, top_k=30)
    result = lorakeet("generate", "-", "-n", 12, "--seed", 3, "-t", 0.7, "--top-k", 30, stdin="Hello")
    assert result.stdout == expected["text"] + "\n"
    assert result.stderr.startswith("base model: 12 tokens")


def test_generate_blends_adapters(server, tiny):
    push(tiny.first), push(tiny.second)
    expected = server.generate(prompt="Hello", max_tokens=8, seed=1, adapter={"first": 0.7, "second": -0.3})
    result = lorakeet("generate", "Hello", "-n", 8, "--seed", 1, "-a", "first=0.7", "-a", "second=-0.3", "--json")
    assert json.loads(result.stdout)["token_ids"] == expected["token_ids"]


def test_generated_text_is_whole_in_a_pipe_and_cannot_control_a_terminal(server):
    arguments = ["generate", "Hello", "--regex", r"\[red\]\x1b\[2J\u2028!"]
    assert lorakeet(*arguments).stdout == "[red]\x1b[2J\u2028!\n"
    reader, terminal = pty.openpty()
    subprocess.run([sys.executable, "-m", "lorakeet", *arguments], stdout=terminal, check=True)
    shown = os.read(reader, 4096)
    os.close(reader), os.close(terminal)
    assert b"Hello" in shown
    assert rb"[red]\x1b[2J" in shown


def test_an_adapters_life(server, tiny):
    assert "No adapters yet" in lorakeet("adapters", "list").stdout
    old, new = push(tiny.first, "--name", "bard"), push(tiny.second, "--name", "bard")
    listing = lorakeet("adapters", "list").stdout
    assert re.search(rf"bard +{new.removeprefix('bard@')} +{old.removeprefix('bard@')} +peft +8", listing)

    lorakeet("adapters", "activate", old)
    assert lorakeet("generate", "Hello", "-a", "bard", "-n", 1).stderr.startswith(old)
    lorakeet("adapters", "rm", new)
    (described,) = json.loads(lorakeet("adapters", "list", "--json").stdout)["adapters"]
    assert described["versions"] == [old.removeprefix("bard@")]
    lorakeet("adapters", "rm", "bard")
    assert server.http.get("/adapters/bard").status_code == 404


def test_push_takes_only_what_is_needed_from_a_checkpoint_folder(tiny, tmp_path):
    folder = shutil.copytree(tiny.first, tmp_path / "checkpoint-500")
    for name in ("optimizer.pt", "training_args.bin", "adapter_model.bin"):
        (folder / name).write_bytes(b"not needed")
    assert [file.name for file in adapter_files(str(folder))] == ["adapter_config.json", "adapter_model.safetensors"]


def test_push_gives_one_version_for_a_folder_its_weights_file_and_its_archive(server, tiny, tmp_path):
    archive = shutil.make_archive(tmp_path / "first", "gztar", tiny.first)
    assert push(tiny.first) == push(tiny.first / "adapter_model.safetensors") == push(archive)


def test_push_sends_a_labml_files_alpha(server, tiny):
    expected = upload(server.http, "other", tiny.labml, alpha="3").json()["version"]
    assert push(tiny.labml) != push(tiny.labml, "--alpha", 3) == f"my-poet@{expected}"


def test_push_takes_a_hub_name(server, tiny, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--owner--poet", "a" * 40
    shutil.copytree(tiny.first, repository / "snapshots" / commit)
    shutil.copytree(tiny.second, repository / "snapshots" / commit / "late")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert push("owner/poet") == push(tiny.first, "--name", "poet")
    assert push("owner/poet/late") == push(tiny.second, "--name", "late")
    assert "owner/absent" in lorakeet("adapters", "push", "owner/absent", status=1).stderr


@pytest.mark.parametrize(("source", "name"), [(".", "My-run-2"), ("../My run (2)/", "My-run-2"), ("v1.2.zip", "v1.2")])
def test_the_default_name_is_a_valid_one(tmp_path, monkeypatch, source, name):
    (tmp_path / "My run (2)").mkdir()
    monkeypatch.chdir(tmp_path / "My run (2)")
    Path("v1.2.zip").touch()
    assert default_name(source) == name


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["generate", "Hello", "-a", "nobody"], "nobody"),
        (["generate", "Hello", "-a", "a", "-a", "b"], "a needs a number"),
        (["generate", "Hello", "--top-p", "7"], "top_p"),
        (["generate", "Hello", "--key", "wrong"], "--key"),
        (["adapters", "push", "./absent"], "is not a file"),
        (["adapters", "push", "."], "These do: first, second"),
        (["adapters", "push", "first", "--key", "user-key"], "admin key"),
        (["adapters", "push", "first", "--name", "no good"], "no good"),
        (["adapters", "activate", "bard"], "Name a version"),
        (["adapters", "rm", "nobody"], "nobody"),
        (["verify", "bard"], "--name"),
    ],
)
def test_a_mistake_gets_a_message(server, tiny, monkeypatch, args, message):
    monkeypatch.chdir(tiny.first.parent)
    assert message in lorakeet(*args, status=1).stderr


def test_a_missing_server_gets_a_message():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        result = lorakeet("adapters", "list", "--url", f"127.0.0.1:{silent.getsockname()[1]}", status=1)
    assert "lorakeet serve" in result.stderr


def test_verify_passes_and_leaves_nothing_behind(server, tiny):
    assert largest_difference(lorakeet("verify", tiny.first)) < 1e-3
    assert server.http.get("/adapters").json()["adapters"] == []


def test_verify_fails_when_the_server_has_another_adapter(server, tiny):
    push(tiny.second)
    assert largest_difference(lorakeet("verify", tiny.first, "--name", "second", status=1)) > 0.1


def test_verify_holds_a_16_bit_server_to_pefts_own_error(tiny):
    with running_server(tiny.base, "--dtype", "bfloat16") as server:
        assert largest_difference(lorakeet("verify", tiny.first, "--url", server.url)) > 1e-3
        lorakeet("verify", tiny.first, "--url", server.url, "--tolerance", 1e-3, status=1)


def test_verify_explains_a_base_that_transformers_lacks(server, tiny, tmp_path):
    save_tiny_model("custom_transformer", tmp_path)
    assert "--model-class" in lorakeet("verify", tiny.first, "--model", tmp_path, status=1).stderr
