"""From logits to tokens: keeps each seat's sampling options and state, and launches the sampling kernel."""

import hashlib
from collections.abc import Callable
from functools import lru_cache
from struct import Struct
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.layout import LOGIT_LIMIT, MAX_ALTERNATIVES, Choice, Knob, SamplerRows
from lorakeet.messages import Score
from lorakeet.runtime.recordings import BySize, sizes
from lorakeet.runtime.transfer import Transfer, send
from lorakeet.scheduling.sequence import Sequence, StepPlan

# Writes the tokens that each sequence's grammar allows next into its row of the masks.
FillMasks = Callable[[np.ndarray, list[tuple[Sequence, int]]], None]


COLUMNS = 1 + MAX_ALTERNATIVES
KEY_BYTES, KEYS_AT_ONCE = 8, 256
_choices = Struct(f"{Choice.KEY_LOW}i").pack  # all but the key
_knobs = Struct(f"{len(Knob)}f").pack
_count = Struct("i").pack


class Results(NamedTuple):
    """A row of COLUMNS for each score and draw of a plan, in its order. Valid until two more steps are launched."""

    rows: int
    tokens: "memoryview[int]"
    logprobs: "memoryview[float]"

    def own_tokens(self) -> list[int]:
        return self.tokens[: self.rows * COLUMNS : COLUMNS].tolist()

    def score(self, row: int, alternatives: int) -> Score:
        others = slice(row * COLUMNS + 1, row * COLUMNS + 1 + alternatives)
        return Score(self.logprobs[row * COLUMNS], self.tokens[others].tolist(), list(self.logprobs[others]))


class _Seat(NamedTuple):
    """A sequence's rows of the sampler's inputs."""

    choices: bytes
    knobs: bytes
    seed: int


class Sampler:
    def __init__(self, kernels: Kernels, logits: Tensor, vocab_size: int, seats: int, max_rows: int) -> None:
        self._device, self._vocab_size = kernels.device, vocab_size
        self._on_gpu = self._device.type == "cuda"
        self._seats: dict[int, _Seat] = {}
        # A seat's row is written before it is read, and on a CPU takes no memory until then.
        self._counts = torch.empty(seats, vocab_size, dtype=torch.int32, device=self._device)
        self._biases = torch.empty(seats, vocab_size, dtype=torch.float32, device=self._device)
        self.last_tokens = torch.zeros(seats, dtype=torch.int32, device=self._device)
        self._inputs = Transfer(
            self._device,
            count=(1,),
            choices=(max_rows, len(Choice)),
            knobs=(max_rows, len(Knob)),
            masks=(max_rows, -(-vocab_size // 32)),
        )
        self._mask_bytes = self._inputs.device["masks"][0].nbytes
        self._outputs = Transfer(self._device, tokens=(max_rows, COLUMNS), logprobs=(max_rows, COLUMNS))
        self._recordings = BySize(kernels, lambda size: kernels.sample(self._rows(size), logits), sizes(1, max_rows))
        send(np.zeros(vocab_size, np.int32), self._device)  # the first pinned buffer of a size stalls the device

    def launch(self, plan: StepPlan, fill_masks: FillMasks) -> Callable[[], Results]:
        """Returns a function that waits for the step and gives its results."""
        for sequence in plan.admitted:
            self._take_seat(sequence)
        if rows := self._stage(plan, fill_masks):
            _, replay = self._recordings.fitting(rows)
            replay()
        host = self._outputs.next_host()
        scoring = any(chunk.scores or chunk.sequence.request.logprobs is not None for chunk in plan.chunks)
        self._outputs.download("logprobs" if scoring else "tokens", 4 * rows * COLUMNS)
        done = torch.cuda.current_stream().record_event() if self._on_gpu else None

        def wait() -> Results:
            if done is not None:
                done.synchronize()
            return Results(rows, host["tokens"].cast("i"), host["logprobs"].cast("f"))

        return wait

    def _stage(self, plan: StepPlan, fill_masks: FillMasks) -> int:
        masks = self._inputs.next_host()["masks"]
        masked: list[tuple[Sequence, int]] = []
        choices: list[bytes] = []
        knobs: list[bytes] = []
        for sequence, _, end, scores, draws in plan.chunks:
            request, seat = sequence.request, self._seats[sequence.seat]
            if scores:
                for token in sequence.tokens[scores.start + 1 : scores.stop + 1]:
                    choices += _choices(sequence.seat, token, request.prompt_logprobs, 0, 0, 0, 0), bytes(KEY_BYTES)
                knobs += [seat.knobs] * len(scores)
            if draws:
                if request.grammar is not None:
                    masked.append((sequence, len(knobs)))
                key = end % KEYS_AT_ONCE * KEY_BYTES
                choices += seat.choices, _keys(seat.seed, end // KEYS_AT_ONCE)[key : key + KEY_BYTES]
                knobs.append(seat.knobs)
        self._inputs.write("count", _count(len(knobs)))
        self._inputs.write("choices", b"".join(choices))
        self._inputs.write("knobs", b"".join(knobs))
        if masked:
            fill_masks(np.frombuffer(masks, np.int32).reshape(-1, self._mask_bytes // 4), masked)
        self._inputs.upload("masks", (masked[-1][1] + 1) * self._mask_bytes if masked else 0)
        return len(knobs)

    def _take_seat(self, sequence: Sequence) -> None:
        request, options, seat = sequence.request, sequence.request.sampling, sequence.seat
        penalties = options.repetition_penalty, options.presence_penalty, options.frequency_penalty
        penalized = penalties != (1, 0, 0)
        choices = _choices(
            *(seat, -1, -1 if request.logprobs is None else request.logprobs, options.top_k),
            *(penalized, bool(options.logit_bias), request.grammar is not None),
        )
        knobs = _knobs(
            _within_limit(1 / options.temperature) if options.temperature else 0,
            *(options.top_p, options.min_p, _within_limit(options.repetition_penalty), *penalties[1:]),
        )
        digest = hashlib.sha256(f"{options.seed} {options.choice}".encode()).digest()
        self._seats[seat] = _Seat(choices, knobs, int.from_bytes(digest[:8]))
        if penalized:  # after a preemption there is output to count as well
            counts = 2 * np.bincount(np.array(sequence.tokens[len(request.prompt) :], np.intp), None, self._vocab_size)
            counts[request.prompt] |= 1
            self._counts[seat] = send(counts.astype(np.int32), self._device)
        if options.logit_bias:
            biases = np.zeros(self._vocab_size, np.float32)
            biases[list(options.logit_bias)] = list(options.logit_bias.values())
            self._biases[seat] = send(biases, self._device)

    def _rows(self, size: int) -> SamplerRows:
        inputs, outputs = self._inputs.device, self._outputs.device
        return SamplerRows(
            size=size,
            vocab_size=self._vocab_size,
            count=inputs["count"],
            choices=inputs["choices"],
            knobs=inputs["knobs"].view(torch.float32),
            masks=inputs["masks"],
            counts=self._counts,
            biases=self._biases,
            last_tokens=self.last_tokens,
            tokens=outputs["tokens"],
            logprobs=outputs["logprobs"].view(torch.float32),
        )


def _within_limit(factor: float) -> float:
    return min(max(factor, 1 / LOGIT_LIMIT), LOGIT_LIMIT)


@lru_cache(2048)
def _keys(seed: int, block: int) -> bytes:
    """The outputs of SplitMix64 at a block of positions."""
    bits = np.arange(block * KEYS_AT_ONCE, (block + 1) * KEYS_AT_ONCE, dtype=np.uint64) * 0x9E3779B97F4A7C15 + seed
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return (bits ^ bits >> 31).tobytes()
