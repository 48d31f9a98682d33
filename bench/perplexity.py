"""The perplexity of a text under two sets of serve options, from the server's own prompt log-probabilities.

    python bench/perplexity.py HuggingFaceTB/SmolLM2-135M-Instruct book.txt

The text is cut into windows that do not overlap. Every token but a window's first is scored.
"""

import argparse
import json
import math
import shlex
import statistics
from pathlib import Path

from tokenizers import Tokenizer

from lorakeet.checkpoint.locate import fetch
from serving import Server, serve


def score(server: Server, ids: list[int], window: int) -> list[float]:
    windows = (ids[start : start + window] for start in range(0, len(ids), window))
    answers = (server.generate(prompt=each, max_tokens=0, prompt_logprobs=True) for each in windows)
    return [logprob for answer in answers for logprob in answer["prompt_logprobs"][1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--baseline", default="--dtype float32", metavar="OPTIONS", help="Default: '%(default)s'")
    parser.add_argument("--candidate", default="--quantize int8", metavar="OPTIONS", help="Default: '%(default)s'")
    parser.add_argument("--tokenizer", help="a hub name or a folder, for a model that has no tokenizer.json")
    parser.add_argument("--tokens", type=int, default=16384, help="from the text's start. Default: %(default)s")
    parser.add_argument("--window", type=int, default=512, help="or the context, if less. Default: %(default)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    args = parser.parse_args()
    # Not through /tokenize, which refuses a text far longer than the context.
    tokenizer = Tokenizer.from_file(str(fetch(args.tokenizer or args.model, ["tokenizer.json"]) / "tokenizer.json"))
    ids = tokenizer.encode(args.text.read_text(encoding="utf-8-sig")).ids[: args.tokens]
    if min(len(ids), args.tokens, args.window) < 2:
        parser.error("the text, --tokens and --window must each come to at least 2 tokens")

    figures = {}
    for side in ("baseline", "candidate"):
        with serve(args.model, shlex.split(getattr(args, side))) as (server, health):
            logprobs = score(server, ids, min(args.window, health["context"]))
        figures |= {side: math.exp(-statistics.fmean(logprobs)), "scored_tokens": len(logprobs)}
        print(f"{figures[side]:10.4f}  {getattr(args, side)}", flush=True)
    figures["change"] = figures["candidate"] / figures["baseline"] - 1
    print(f"{figures['change']:+10.3%}  over {figures['scored_tokens']:,} tokens")
    if args.json:
        args.json.write_text(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
