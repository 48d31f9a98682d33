"""Answers in the shapes of OpenAI's completions and chat completions."""

import secrets
import time
from collections.abc import Sequence
from typing import Any

from msgspec import Raw

from lorakeet.api.generation import Choice, Delta, Generation
from lorakeet.api.replies import Format, event
from lorakeet.api.requests import ChatRequest, CompletionRequest, OpenAIRequest
from lorakeet.messages import Score
from lorakeet.text.incremental import Detokenizer
from lorakeet.text.tokenizer import Tokenizer


class OpenAIFormat(Format):
    def __init__(self, body: OpenAIRequest, tokenizer: Tokenizer, id_prefix: str, kind: str) -> None:
        self._tokenizer = tokenizer
        self._include_usage = body.stream_options.include_usage
        self._envelope: dict[str, Any] = {
            "id": f"{id_prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": body.model,
        }
        if self._include_usage:
            self._envelope["usage"] = None

    def whole(self, generation: Generation, parts: list[Raw]) -> dict[str, Any]:
        counts = generation.usage()
        usage = {
            "prompt_tokens": counts["prompt_tokens"],
            "completion_tokens": counts["completion_tokens"],
            "total_tokens": counts["prompt_tokens"] + counts["completion_tokens"],
            "prompt_tokens_details": {"cached_tokens": counts["cached_tokens"]},
        }
        return self._envelope | {"choices": parts, "usage": usage}

    def event(self, part: Any) -> dict[str, Any]:
        self._envelope["choices"] = (part,)  # written out before the next is asked for
        return self._envelope

    def farewell(self, generation: Generation) -> bytes:
        return (event(self.whole(generation, [])) if self._include_usage else b"") + b"data: [DONE]\n\n"


class _Offsets:
    """Where each token starts in a choice's text."""

    def __init__(self, detokenizer: Detokenizer, start: int = 0) -> None:
        self._detokenizer, self._position = detokenizer, start

    def advance(self, tokens: Sequence[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._position)
            self._position += len(self._detokenizer.add(token))
        return offsets


class CompletionFormat(OpenAIFormat):
    def __init__(self, body: CompletionRequest, prompts: Sequence[str | list[int]], tokenizer: Tokenizer) -> None:
        super().__init__(body, tokenizer, "cmpl", "text_completion")
        self._prompts, self._n = prompts, body.n
        self._echo, self._logprobs = body.echo, body.logprobs is not None
        self._offsets: dict[int, _Offsets] = {}

    def part(self, generation: Generation, choice: Choice, delta: Delta) -> dict[str, Any]:
        echoed = self._prompt_text(choice) if self._echo and delta.first else ""
        return {
            "index": choice.index,
            "text": echoed + delta.text,
            "logprobs": self._scores(choice, delta, echoed) if self._logprobs else None,
            "finish_reason": choice.finish_reason,
        }

    def _prompt_text(self, choice: Choice) -> str:
        prompt = self._prompts[choice.index // self._n]
        return prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)

    def _scores(self, choice: Choice, delta: Delta, echoed: str) -> dict[str, Any]:
        if delta.first:
            self._offsets[choice.index] = _Offsets(Detokenizer(self._tokenizer.pieces), len(echoed))
        tokens, offsets = delta.tokens, self._offsets[choice.index].advance(delta.tokens)
        scores: Sequence[Score | None] = delta.scores
        if self._echo and delta.first:
            prompt = choice.request.prompt
            tokens, scores = prompt + tokens, [None, *choice.prompt_scores, *scores]
            offsets = self._prompt_offsets(prompt, echoed) + offsets
        return {
            "tokens": [self._tokenizer.spell(token) for token in tokens],
            "token_logprobs": [score and score.logprob for score in scores],
            "top_logprobs": [score and self._top(token, score) for token, score in zip(tokens, scores, strict=True)],
            "text_offset": offsets,
        }

    def _prompt_offsets(self, prompt: list[int], text: str) -> list[int]:
        # Counted back from the end, since the tokens may begin with a BOS and a space that the text lacks.
        pieces = self._tokenizer.pieces
        surplus = len(b"".join([pieces[token] for token in prompt]).decode(errors="replace")) - len(text)
        return [max(offset, 0) for offset in _Offsets(Detokenizer(pieces), -surplus).advance(prompt)]

    def _top(self, chosen: int, score: Score) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (*zip(score.top_ids, score.top_logprobs, strict=True), (chosen, score.logprob)):
            top.setdefault(self._tokenizer.spell(token), logprob)  # two ids can have one spelling
        return top


class ChatFormat(OpenAIFormat):
    def __init__(self, body: ChatRequest, tokenizer: Tokenizer) -> None:
        super().__init__(body, tokenizer, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")
        self._key, self._logprobs = "delta" if body.stream else "message", body.logprobs

    def part(self, generation: Generation, choice: Choice, delta: Delta) -> dict[str, Any]:
        return {
            "index": choice.index,
            self._key: {"role": "assistant", "content": delta.text} if delta.first else {"content": delta.text},
            "logprobs": {"content": [*map(self._scored, delta.tokens, delta.scores)]} if self._logprobs else None,
            "finish_reason": choice.finish_reason,
        }

    def _scored(self, token: int, score: Score) -> dict[str, Any]:
        top = [*map(self._entry, score.top_ids, score.top_logprobs)]
        return self._entry(token, score.logprob) | {"top_logprobs": top}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        return {"token": self._tokenizer.spell(token), "logprob": logprob, "bytes": list(self._tokenizer.pieces[token])}
