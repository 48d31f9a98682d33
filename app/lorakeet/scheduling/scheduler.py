"""Decides what each step computes: first come, first served, with prompts cut to fit beside running requests.

Steps run in the order in which they are planned. So a seat or page that is given up may go into the very next plan,
even while an earlier step that names it is still on the device.
"""

from collections import OrderedDict
from dataclasses import dataclass

from lorakeet.scheduling.pages import PagePool
from lorakeet.scheduling.residency import AdapterResidency, State
from lorakeet.scheduling.sequence import Chunk, Sequence, StepPlan

NO_SCORES = range(0)


@dataclass(frozen=True)
class Limits:
    context: int
    seats: int  # sequences that run at once
    step_tokens: int
    step_scores: int  # prompt positions scored in one step: each needs a row of logits
    page_size: int


class Scheduler:
    def __init__(self, limits: Limits, pages: PagePool, adapters: AdapterResidency) -> None:
        self.limits, self.pages, self.adapters = limits, pages, adapters
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}  # in order of admission
        self.preemptions = 0
        self._free_seats = list(reversed(range(limits.seats)))
        self._tokens_left = self._scores_left = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None
        if sequence.adapter:
            self.adapters.want(sequence.request.adapter)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._vacate(sequence)
        else:
            del self.waiting[sequence]
        if sequence.adapter:
            self.adapters.unwant(sequence.adapter)

    def plan(self) -> StepPlan | None:
        plan = StepPlan([], [])
        self._tokens_left, self._scores_left = self.limits.step_tokens, self.limits.step_scores
        preemptions = self.preemptions
        for sequence in list(self.running):
            if sequence in self.running and sequence.computed < sequence.goal and self._has_pages(sequence):
                self._schedule(sequence, plan)
        # Besides being futile, admitting now could restart a victim whose last token is not yet known.
        if self.preemptions == preemptions:
            self._admit(plan)
        plan.chunks.sort(key=lambda chunk: chunk.sequence.slot)
        return plan if plan.chunks else None

    def _has_pages(self, sequence: Sequence) -> bool:
        """Finds a page for its next token if it needs one, preempting the youngest, which may be itself."""
        if sequence.computed < len(sequence.pages) * self.limits.page_size:
            return True
        while not self.pages.available:
            victim = next(reversed(self.running))
            self._vacate(victim)
            self.waiting[victim] = None
            self.waiting.move_to_end(victim, last=False)
            self.preemptions += 1
            if victim is sequence:
                return False
        sequence.pages.append(self.pages.take())
        return True

    def _admit(self, plan: StepPlan) -> None:
        draining = False
        for sequence in self.waiting:
            if not (self._free_seats and self._tokens_left):
                break
            if sequence.scored < sequence.to_score and not self._scores_left:
                continue
            if sequence.adapter:
                # While an adapter waits for room, no later request may pin another, or it could wait for ever.
                state = State.NEEDS_ROOM if draining else self.adapters.advance(sequence.adapter)
                draining = state is State.NEEDS_ROOM
                if state is not State.READY:
                    continue
            if not self._seat(sequence):
                break
            plan.admitted.append(sequence)
            self._schedule(sequence, plan)
        for sequence in plan.admitted:
            del self.waiting[sequence]

    def _seat(self, sequence: Sequence) -> bool:
        size = self.limits.page_size
        # A position whose logits are needed must be computed, whatever the cache holds.
        reusable = sequence.scored if sequence.scored < sequence.to_score else sequence.goal - 1
        shared = self.pages.find(sequence.digest(page, size) for page in range(reusable // size))
        missing = -(-sequence.goal // size) - len(shared)
        # Leaving each running sequence a page to grow into keeps admission and preemption from taking turns.
        if missing + self.pages.count_idle(shared) + len(self.running) > self.pages.available:
            return False
        self.pages.hold(shared)
        sequence.pages.extend(shared + [self.pages.take() for _ in range(missing)])
        sequence.computed, sequence.published = len(shared) * size, len(shared)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        sequence.seat = self._free_seats.pop()
        sequence.slot = self.adapters.use(sequence.adapter) if sequence.adapter else 0
        self.running[sequence] = None
        return True

    def _schedule(self, sequence: Sequence, plan: StepPlan) -> None:
        start = sequence.computed
        end, scores = min(sequence.goal, start + self._tokens_left), NO_SCORES
        if sequence.scored < sequence.to_score:
            if sequence.scored + self._scores_left < sequence.to_score:
                end = min(end, sequence.scored + self._scores_left)
            scores = range(sequence.scored, min(end, sequence.to_score))
            sequence.scored += len(scores)
            self._scores_left -= len(scores)
        if end == start:
            return
        draws = end == sequence.length
        sequence.computed = end
        sequence.length += draws
        self._tokens_left -= end - start
        plan.chunks.append(Chunk(sequence, start, end, scores, draws))
        # A step with a prompt in it writes all its keys before it reads any, so that the choices of one request
        # can share pages from their first step. A step of single tokens makes no such promise.
        self._publish(sequence, end if end - start > 1 else start)

    def _publish(self, sequence: Sequence, written: int) -> None:
        size = self.limits.page_size
        while (page := sequence.published) < written // size:
            self.pages.publish(sequence.pages[page], sequence.digest(page, size), sequence.adapter)
            sequence.published += 1

    def _vacate(self, sequence: Sequence) -> None:
        del self.running[sequence]
        self.pages.release(sequence.pages)
        del sequence.pages[:]
        self._free_seats.append(sequence.seat)
        if sequence.adapter:
            self.adapters.release(sequence.adapter)
