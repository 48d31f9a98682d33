"""From logits to tokens: keeps each seat's sampling options and state, and launches the sampling kernel."""

import hashlib
from collections.abc import Callable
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

# Writes the tokens that a sequence's grammar allows next into one row of masks.
FillMask = Callable[[Sequence, np.ndarray], None]


class Results(NamedTuple):
    """A row for each score and draw of a plan, in its order. Valid until two more steps have been launched."""

    tokens: np.ndarray
    logprobs: np.ndarray

    def score(self, row: int, alternatives: int) -> Score:
        own, *others = self.logprobs[row, : 1 + alternatives].tolist()
        return Score(own, self.tokens[row, 1 : 1 + alternatives].tolist(), others)


class Sampler:
    def __init__(self, kernels: Kernels, logits: Tensor, vocab_size: int, seats: int, max_rows: int) -> None:
        self._device, self._vocab_size = kernels.device, vocab_size
        self._choices = np.zeros((seats, len(Choice)), np.int32)
        self._knobs = np.zeros((seats, len(Knob)), np.float32)
        self._seeds = np.zeros(seats, np.uint64)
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
        columns = 1 + MAX_ALTERNATIVES
        self._outputs = Transfer(self._device, tokens=(max_rows, columns), logprobs=(max_rows, columns))
        self._recordings = BySize(kernels, lambda size: kernels.sample(self._rows(size), logits), sizes(1, max_rows))
        send(np.zeros(vocab_size, np.int32), self._device)  # the first pinned buffer of a size stalls the device

    def launch(self, plan: StepPlan, fill_mask: FillMask) -> Callable[[], Results]:
        """Returns a function that waits for the step and gives its results."""
        for sequence in plan.admitted:
            self._take_seat(sequence)
        if rows := self._stage(plan, fill_mask):
            _, replay = self._recordings.fitting(rows)
            replay()
        host = self._outputs.next_host()
        self._outputs.download()
        done = torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None

        def wait() -> Results:
            if done is not None:
                done.synchronize()
            return Results(host["tokens"], host["logprobs"].view(np.float32))

        return wait

    def _stage(self, plan: StepPlan, fill_mask: FillMask) -> int:
        host = self._inputs.next_host()
        seats: list[int] = []
        positions: list[int] = []
        scored: list[tuple[int, Sequence, range]] = []
        masked_rows = 0
        for sequence, _, end, scores, draws in plan.chunks:
            if scores:
                scored.append((len(seats), sequence, scores))
                seats += [sequence.seat] * len(scores)
                positions += scores
            if draws:
                if sequence.request.grammar is not None:
                    fill_mask(sequence, host["masks"][len(seats)])
                    masked_rows = len(seats) + 1
                seats.append(sequence.seat)
                positions.append(end)
        rows, index = len(seats), np.array(seats, np.intp)
        choices = host["choices"]
        host["count"][0], choices[:rows] = rows, self._choices[index]
        host["knobs"][:rows] = self._knobs[index].view(np.int32)
        choices[:rows, Choice.KEY_LOW : Choice.KEY_HIGH + 1] = _keys(self._seeds[index], positions)
        for row, sequence, scores in scored:
            choices[row : row + len(scores), Choice.FORCED] = sequence.tokens[scores.start + 1 : scores.stop + 1]
            choices[row : row + len(scores), Choice.ALTERNATIVES] = sequence.request.prompt_logprobs
        self._inputs.upload("masks", host["masks"][:masked_rows].size)
        return rows

    def _take_seat(self, sequence: Sequence) -> None:
        request, options, seat = sequence.request, sequence.request.sampling, sequence.seat
        penalties = options.repetition_penalty, options.presence_penalty, options.frequency_penalty
        penalized = penalties != (1, 0, 0)
        self._choices[seat, : Choice.KEY_LOW] = (
            *(seat, -1, -1 if request.logprobs is None else request.logprobs, options.top_k),
            *(penalized, bool(options.logit_bias), request.grammar is not None),
        )
        self._knobs[seat] = (
            _within_limit(1 / options.temperature) if options.temperature else 0,
            *(options.top_p, options.min_p, _within_limit(options.repetition_penalty), *penalties[1:]),
        )
        digest = hashlib.sha256(f"{options.seed} {options.choice}".encode()).digest()
        self._seeds[seat] = int.from_bytes(digest[:8])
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


def _keys(seeds: np.ndarray, positions: list[int]) -> np.ndarray:
    """SplitMix64: for each seed its output at that position, as two int32."""
    bits = seeds + np.array(positions, np.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    keys: np.ndarray = (bits ^ bits >> 31).view(np.int32)
    return keys.reshape(-1, 2)
