import ast
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from custom_transformer import MainModel
from lorakeet.cli import app
from support.models import GPT2, oracle_logprobs, tiny_model
from support.server import running_server
from train_labml import pretrained

ROOT = Path(__file__).parents[2]
VERSE = "ROMEO:\nBut soft, what light through yonder window breaks?\n\n"


@pytest.fixture
def train(tmp_path, monkeypatch, capsys):
    """Runs a script briefly, and returns what it printed."""

    def train(script, *args, text=VERSE * 30):
        (tmp_path / "text.txt").write_text(text)
        brief = ["--out", tmp_path, "--steps", 10, "--batch", 2, "--length", 16, "--learning-rate", 0.01]
        monkeypatch.setattr(sys, "argv", [script, *map(str, [tmp_path / "text.txt", *brief, *args])])
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
        return capsys.readouterr().out

    return train


def perplexities(output):
    return [float(figure) for figure in re.findall(r"held-out tokens: (\S+)", output)]


@pytest.mark.parametrize("script", ["train_peft.py", "train_labml.py"])
def test_a_script_trains_and_uploads_an_adapter_that_knows_the_text(train, server, tiny, script):
    base, adapted = perplexities(train(script, "--model", tiny.base, "--name", "bard"))
    assert adapted < base

    def likelihood(adapter):
        return sum(
            server.generate(prompt=VERSE, adapter=adapter, max_tokens=0, prompt_logprobs=True)["prompt_logprobs"][1:]
        )

    assert likelihood("bard") > likelihood(None) + 1


def test_a_failed_upload_keeps_the_adapter(train, server, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("LORAKEET_ADMIN_KEY", "wrong")
    with pytest.raises(SystemExit, match="saved but not uploaded"):
        train("train_peft.py", "--model", tiny.base, "--steps", 1)
    assert (tmp_path / "my-adapter" / "adapter_model.safetensors").exists()


def test_too_short_a_text_is_refused(train, tiny):
    with pytest.raises(SystemExit, match="needs at least 170"):
        train("train_peft.py", "--model", tiny.base, "--no-upload", text=VERSE)


def test_labmls_model_starts_as_the_base(tiny):
    tokens = list(range(100, 120))
    start = pretrained(tiny.base, rank=2)(torch.tensor([tokens]))[0].log_softmax(-1)
    # Not exactly, since labml's GELU is the erf form.
    assert torch.allclose(start, oracle_logprobs(tiny.model, tokens), atol=0.02)


def test_the_trained_custom_transformer_is_served_with_generates_greedy_text(train):
    output = train("train_custom_transformer.py")
    base, adapted = map(ast.literal_eval, re.findall(r"Greedy text of the \w+: (.*)", output))
    serve, generate = (shlex.split(line) for line in re.findall(r"^  lorakeet (.*)", output, re.MULTILINE))
    assert base != adapted
    with running_server(*serve[2:]) as server:
        assert server.generate(prompt="ROMEO:", temperature=0, max_tokens=24)["text"] == base
        assert CliRunner().invoke(app, [*generate, "--url", server.url]).stdout == adapted + "\n"
        verify = ["verify", f"{serve[4]}/tuned", "--name", "tuned", "--model-class", "custom_transformer:MainModel"]
        assert "matches PEFT" in CliRunner().invoke(app, [*verify, "--url", server.url]).stdout


def test_padding_changes_nothing_for_the_custom_transformers_real_tokens(tmp_path):
    model = tiny_model("custom_transformer", vocab_size=50)
    model.save_pretrained(tmp_path)
    tokens = torch.tensor([[5, 9, 31, 7]])
    padded, mask = torch.nn.functional.pad(tokens, (3, 2)), torch.tensor([[0, 0, 0, 1, 1, 1, 1, 0, 0]])
    logits = MainModel.from_pretrained(tmp_path)(padded, attention_mask=mask).logits
    assert logits.isfinite().all()
    assert torch.allclose(logits[:, 3:7], model(tokens).logits, atol=1e-5)


def test_the_shipped_adapter_is_small_and_prefers_shakespeare():
    examples = ROOT / "weights" / "examples"
    assert sum(file.stat().st_size for file in (examples / "shakespeare").iterdir()) <= 2_000_000
    # From the held-out end of the data.
    scene = "PROSPERO:\nMy brave spirit!\nWho was so firm, so constant, that this coil\nWould not infect his reason?"
    with running_server(GPT2, "--preload", examples) as server:
        base, adapted = (
            sum(server.generate(prompt=scene, adapter=name, max_tokens=0, prompt_logprobs=True)["prompt_logprobs"][1:])
            for name in (None, "shakespeare")
        )
    assert adapted > base + 5
