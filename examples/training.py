"""What the three training scripts share: their options, the data, the loop, the report and the upload."""

import argparse
import math
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from rich.progress import MofNCompleteColumn, Progress
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedTokenizerBase

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HELD_OUT_SHARE = 0.1
HELD_OUT_WINDOWS = 32


def options(description: str | None, name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file to learn from")
    parser.add_argument("--name", default=name, help="the adapter's name")
    parser.add_argument("--out", type=Path, default=Path("weights/trained"), help="the folder to save under")
    parser.add_argument("--rank", type=positive, default=6, help="the rank of each update")
    parser.add_argument("--steps", type=positive, default=150, help="optimiser steps")
    parser.add_argument("--batch", type=positive, default=4, help="windows in a step")
    parser.add_argument("--length", type=positive, default=128, help="tokens in a window")
    parser.add_argument("--learning-rate", type=float, default=2e-3, help="the peak learning rate")
    parser.add_argument("--seed", type=int, default=0, help="for the initial weights and the order of the data")
    return parser


def add_upload_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-upload", action="store_true", help="only save; otherwise push to $LORAKEET_URL")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


class Trainer:
    """Trains on random windows of a text, and measures on its last tenth, which training never sees."""

    def __init__(self, args: argparse.Namespace, tokenizer: PreTrainedTokenizerBase) -> None:
        torch.manual_seed(args.seed)
        self.args = args
        try:
            text = args.text.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            sys.exit(f"Cannot read {args.text} as UTF-8 text: {error}")
        tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, device=DEVICE)
        window, held_out = args.length + 1, int(len(tokens) * HELD_OUT_SHARE)
        if held_out < window:
            needed = math.ceil(window / HELD_OUT_SHARE)
            sys.exit(f"{args.text} has {len(tokens)} tokens, and --length {args.length} needs at least {needed}.")
        self.windows = tokens[:-held_out].unfold(0, window, 1)
        unseen = tokens[-held_out:].unfold(0, window, args.length)
        self.held_out = unseen[:: max(1, len(unseen) // HELD_OUT_WINDOWS)][:HELD_OUT_WINDOWS]

    def fit(self, model: nn.Module, label: str = "Training") -> None:
        steps = self.args.steps
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trainable, lr=self.args.learning_rate, weight_decay=0)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 5, 1 - step / steps))
        # Dropout stays off: a run this short does not overfit, and drawing its masks is slow on a CPU.
        model.eval()
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as progress:
            task = progress.add_task(label, total=steps)
            for _ in range(steps):
                loss = next_token_loss(model, self.windows[torch.randint(len(self.windows), (self.args.batch,))])
                loss.backward()
                nn.utils.clip_grad_norm_(trainable, 1.0)
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
                progress.update(task, advance=1, description=f"{label}, loss {loss.item():.2f}")

    @torch.no_grad()
    def report(self, model: nn.Module, label: str) -> None:
        model.eval()
        total = sum(next_token_loss(model, rows).item() * len(rows) for rows in self.held_out.split(self.args.batch))
        perplexity, tokens = math.exp(total / len(self.held_out)), self.held_out[:, 1:].numel()
        print(f"Perplexity of the {label} on {tokens:,} held-out tokens: {perplexity:.1f}", flush=True)


def next_token_loss(model: Callable[[Tensor], Tensor], windows: Tensor) -> Tensor:
    output = model(windows[:, :-1])
    logits = getattr(output, "logits", output)  # labml's model returns the bare tensor.
    return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def upload(adapter: Path, args: argparse.Namespace) -> None:
    print(f"Saved {adapter}", flush=True)
    push = ["lorakeet", "adapters", "push", str(adapter), "--name", args.name]
    if not args.no_upload and subprocess.run([sys.executable, "-m", *push], check=False).returncode:
        sys.exit("The adapter is saved but not uploaded. Send it later with `lorakeet adapters push`.")
