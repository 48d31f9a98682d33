"""Schemas, regular expressions and choices as llguidance grammars, each tried out before the engine sees it.

A small schema can take minutes to compile, or overflow the stack, and a thread cannot be stopped. So the trial runs in
a process of its own, started on first use, which a timer kills when it takes too long.
"""

import asyncio
import contextlib
import json
import signal
import sys
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from lorakeet.errors import InvalidInputError, TooLargeError, UnavailableError

REMEMBERED_GRAMMARS = 256
# One optional space wherever JSON allows whitespace: models keep their habits, and cannot fill an answer with blanks.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


@dataclass(frozen=True)
class Constraint:
    kind: Literal["json_schema", "regex", "choices"]
    value: Any
    param: str  # the request's field, for errors


class GrammarCompiler:
    def __init__(self, tokenizer_file: Path, eos_tokens: tuple[int, ...], max_bytes: int, seconds: float) -> None:
        self._arguments = (str(tokenizer_file), json.dumps(eos_tokens), str(seconds))
        self._max_bytes, self._seconds = max_bytes, seconds
        self._process: asyncio.subprocess.Process | None = None
        self._turn = asyncio.Lock()
        self._verdicts: OrderedDict[str, dict[str, str]] = OrderedDict()

    async def compile(self, constraint: Constraint) -> str:
        try:
            source = msgspec.json.encode(constraint.value)
        except RecursionError:
            raise InvalidInputError(f"{constraint.param} is nested too deeply.", constraint.param) from None
        if (size := len(source)) > self._max_bytes:
            message = f"{constraint.param} takes {size:,} bytes; the limit is {self._max_bytes:,} (--max-schema)."
            raise TooLargeError(message, constraint.param)
        line = f"{constraint.kind} {source.decode()}\n"
        verdict = self._verdicts.get(line) or await self._judge(line)
        if "error" in verdict:
            raise InvalidInputError(f"{constraint.param} cannot be used: {verdict['error']}", constraint.param)
        return verdict["grammar"]

    async def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def _judge(self, line: str) -> dict[str, str]:
        await self._turn.acquire()
        trial = asyncio.create_task(self._remember(line))
        trial.add_done_callback(lambda _: self._turn.release())
        # Shielded, because an exchange that is cut short would leave its answer for the next caller.
        return await asyncio.shield(trial)

    async def _remember(self, line: str) -> dict[str, str]:
        if line not in self._verdicts:
            self._verdicts[line] = await self._ask(line)
            if len(self._verdicts) > REMEMBERED_GRAMMARS:
                self._verdicts.popitem(last=False)
        return self._verdicts[line]

    async def _ask(self, line: str) -> dict[str, str]:
        if self._process is None or self._process.returncode is not None:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", __name__, *self._arguments),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                start_new_session=True,
                limit=32 * self._max_bytes + 65536,  # a grammar is its source, escaped more than once
            )
        process = self._process
        assert process.stdin and process.stdout
        process.stdin.write(line.encode())
        if answer := await process.stdout.readline():
            return dict(json.loads(answer))
        if await process.wait() == -signal.SIGKILL:  # not the grammar's doing, so no verdict on it
            raise UnavailableError("The process that checks grammars was killed. Try again.")
        return {"error": f"it is too complex to compile in {self._seconds:g} s (--schema-timeout)."}


def to_grammar(kind: str, value: Any) -> str:
    if kind == "regex":
        return LLMatcher.grammar_from_regex(value)
    if kind == "choices":
        # In capitals the rule is one lexeme, so that a choice may begin another.
        options = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in value)
        return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {options}")
    # The schema's own x-guidance could turn off checks that conformance rests on.
    return LLMatcher.grammar_from_json_schema(value | {"x-guidance": JSON_STYLE})


def _try_out(tokenizer: LLTokenizer, kind: str, source: str) -> dict[str, str]:
    try:
        grammar = to_grammar(kind, json.loads(source))
    except (ValueError, RecursionError) as error:
        return {"error": str(error)}
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()
    # A warning means that some keyword would not be enforced.
    problem = matcher.get_error() or " ".join(matcher.get_grammar_warnings())
    return {"error": problem[:500].strip()} if problem else {"grammar": grammar}


def _serve_trials(tokenizer_file: str, eos_tokens: str, seconds: str) -> None:
    """Answers each line of input, and so ends when the server does."""
    try:
        tokenizer = LLTokenizer(Path(tokenizer_file).read_text(encoding="utf-8"), eos_token=json.loads(eos_tokens))
    except ValueError as error:
        for _ in sys.stdin.buffer:
            print(json.dumps({"error": f"llguidance cannot read this model's tokenizer: {error}"}), flush=True)
        return
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, float(seconds))
        print(json.dumps(_try_out(tokenizer, *line.decode().split(" ", 1))), flush=True)


if __name__ == "__main__":
    _serve_trials(*sys.argv[1:])
