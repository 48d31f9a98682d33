"""Random arrivals, cancellations and slow adapter loads, against a device that checks all that each step reads."""

import random
from collections import Counter
from concurrent.futures import Future

import pytest

from lorakeet.messages import AdapterPart, Generate
from lorakeet.scheduling.pages import PagePool
from lorakeet.scheduling.residency import AdapterResidency
from lorakeet.scheduling.scheduler import Limits, Scheduler
from lorakeet.scheduling.sequence import Sequence, adapter_key

PAGE = 4
MEMORY = 100


def adapter(name, size=30):
    return (AdapterPart(name, path=str(size)),)


class Image(bytes):
    key = None


class SlowLoader:
    """Does its work in order, and only when told to."""

    def __init__(self):
        self.work, self.memory, self.slots, self.reads = [], [None] * MEMORY, {}, Counter()

    def read(self, adapter):
        image = Image(int(adapter[0].path))
        image.key = adapter_key(adapter)
        self.reads[adapter[0].version] += 1
        return self._later(image)

    def install(self, image, slot, offset):
        self.memory[offset : offset + len(image)] = [image.key] * len(image)
        self.slots[slot] = slice(offset, offset + len(image))
        return self._later(None)

    def forget(self, version):
        pass

    def finish_one(self):
        if self.work:
            future, result = self.work.pop(0)
            future.set_result(result)

    def _later(self, result):
        self.work.append((Future(), result))
        return self.work[-1][0]


class World:
    def __init__(self, pages=64, seats=4, step_tokens=16, step_scores=5, slots=8, idle_pages=64, runs_ahead=False):
        self.loader, self.runs_ahead = SlowLoader(), runs_ahead
        self.adapters = AdapterResidency(self.loader, range(MEMORY), range(1, 1 + slots))
        self.limits = Limits(pages * PAGE, seats, step_tokens, step_scores, PAGE)
        self.scheduler = Scheduler(self.limits, PagePool(pages, idle_pages), self.adapters)
        self.cache, self.live, self.finished, self.in_flight = {}, {}, [], []
        self.true_tokens, self.scored = {}, {}

    def add(self, prompt, max_tokens, adapter=(), scoring=False):
        sequence = Sequence(Generate(0, prompt, max_tokens, adapter=adapter, prompt_logprobs=0 if scoring else None))
        self.live[sequence], self.true_tokens[sequence], self.scored[sequence] = None, list(prompt), []
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        del self.live[sequence]
        self.scheduler.remove(sequence)

    def step(self):
        assert not self.adapters.poll()
        plan = self.scheduler.plan()
        chunks = plan.chunks if plan else []
        self._check_plan(chunks)
        self._execute(chunks)
        self._collect()
        self.in_flight = chunks
        if not self.runs_ahead:
            self._collect()
        self._check_pages()
        return chunks

    def drain(self):
        for _ in range(5000):
            if not self.live:
                return
            self.loader.finish_one()
            self.step()
        raise AssertionError("some request never ended")

    def _check_plan(self, chunks):
        assert sum(chunk.end - chunk.start for chunk in chunks) <= self.limits.step_tokens
        assert sum(len(chunk.scores) for chunk in chunks) <= self.limits.step_scores
        assert len({sequence.seat for sequence in self.scheduler.running}) == len(self.scheduler.running)
        for sequence, start, end, _, _ in chunks:
            assert end <= len(sequence.tokens) or end - start == 1, "only a lone token may be unknown to the host"
            in_slot = set(self.loader.memory[self.loader.slots[sequence.slot]]) if sequence.slot else {()}
            assert in_slot == {sequence.adapter}

    def _execute(self, chunks):
        def entries(sequence, positions):
            tokens = self.true_tokens[sequence]
            return {(sequence.pages[at // PAGE], at % PAGE): (sequence.adapter, *tokens[: at + 1]) for at in positions}

        before = dict(self.cache)
        for sequence, start, end, _, _ in chunks:
            self.cache |= entries(sequence, range(start, end))
        visible = before if all(chunk.end - chunk.start == 1 for chunk in chunks) else self.cache
        for sequence, start, end, scores, draws in chunks:
            assert entries(sequence, range(start)).items() <= visible.items()
            assert all(start <= position < end for position in scores)
            self.scored[sequence] += scores
            if draws:
                assert end == len(self.true_tokens[sequence])
                self.true_tokens[sequence].append(sum(self.true_tokens[sequence]) % 2)

    def _collect(self):
        for sequence, _, end, _, draws in self.in_flight:
            if sequence not in self.live:
                continue
            if draws:
                sequence.tokens.append(self.true_tokens[sequence][end])
            if len(sequence.tokens) == sequence.max_length and end == sequence.max_length - 1:
                assert self.scored[sequence] == list(range(sequence.to_score))
                self.finished.append(sequence)
                self.remove(sequence)
        self.in_flight = []

    def _check_pages(self):
        held = {page for sequence in self.scheduler.running for page in sequence.pages}
        assert self.scheduler.pages.available == self.scheduler.pages.count - len(held)
        assert not any(sequence.pages for sequence in self.scheduler.waiting)
        assert self.adapters.used_bytes <= MEMORY


@pytest.mark.parametrize("seed", range(60))
def test_every_step_reads_what_it_should_and_every_request_ends(seed):
    rng = random.Random(seed)
    world = World(
        pages=rng.choice([10, 14, 40]),
        seats=rng.choice([1, 3, 8]),
        step_tokens=rng.choice([1, 5, 32]),
        step_scores=rng.choice([1, 6]),
        slots=rng.choice([1, 2, 8]),
        idle_pages=rng.choice([0, 3, 40]),
        runs_ahead=seed % 2 == 1,
    )
    adapters = [(), *(adapter(f"a{index}", rng.choice([10, 35, 60, 100])) for index in range(rng.choice([1, 7])))]
    stem = [rng.randrange(2) for _ in range(20)]
    for _ in range(300):
        if rng.random() < 0.25:
            prompt = stem[: rng.randrange(1, 20)] + [rng.randrange(2) for _ in range(rng.randrange(1, 5))]
            scoring = rng.random() < 0.3
            world.add(prompt, rng.randrange(0 if scoring else 1, 17), rng.choice(adapters), scoring)
        if world.live and rng.random() < 0.06:
            world.remove(rng.choice(list(world.live)))
        if rng.random() < 0.03:
            world.adapters.warm(rng.choice(adapters[1:]))
        if rng.random() < 0.03:
            version = rng.choice(adapters[1:])[0].version
            world.adapters.forget(version)
            world.scheduler.pages.forget(version)
        if rng.random() < 0.6:
            world.loader.finish_one()
        world.step()
    world.drain()
    assert world.finished
    assert world.scheduler.pages.available == world.scheduler.pages.count


def test_a_long_prompt_does_not_pause_a_running_request():
    world = World(step_tokens=8)
    running = world.add([1], 30)
    world.step()
    world.add([0] * 100, 1)
    for _ in range(14):
        assert {(chunk.sequence is running, chunk.end - chunk.start) for chunk in world.step()} == {
            (True, 1),
            (False, 7),
        }


def test_the_youngest_is_preempted_and_still_ends():
    world = World(pages=8)
    oldest, youngest = world.add([0] * 8, 20), world.add([1] * 8, 20)
    while not world.scheduler.preemptions:
        world.step()
    assert list(world.scheduler.waiting) == [youngest]
    world.drain()
    assert world.finished == [oldest, youngest]


def test_choices_that_arrive_together_share_the_prompts_pages():
    world = World(step_tokens=64)
    choices = [world.add([0, 1] * 9, 4) for _ in range(3)]
    world.step()
    assert [choice.cached_tokens for choice in choices] == [0, 16, 16]
    assert world.scheduler.pages.count - world.scheduler.pages.available == 4 + 3


def test_the_prefix_cache_tells_adapters_apart():
    world = World()
    sequences = []
    for each in (adapter("a"), adapter("b"), (), adapter("a")):
        sequences.append(world.add([1] * 10, 1, each))
        world.drain()
    assert [sequence.cached_tokens for sequence in sequences] == [0, 0, 0, 8]


def test_a_loading_adapter_holds_up_nobody():
    world = World()
    world.add([1], 1, adapter("slow"))
    base = world.add([1], 1)
    world.step()
    assert world.finished == [base]


def test_a_cold_adapter_is_served_while_a_hot_one_is_always_wanted():
    world = World()
    for _ in range(10):
        world.add([1], 6, adapter("hot", 70))
        world.loader.finish_one()
        world.step()
    cold, ahead = world.add([1], 1, adapter("cold", 70)), len(world.live) - 1
    before = len(world.finished)
    while cold in world.live:
        world.add([1], 6, adapter("hot", 70))
        world.loader.finish_one()
        world.step()
        assert len(world.finished) - before <= ahead + world.limits.seats + 1


def test_the_least_recently_used_adapter_goes_first():
    world = World()
    for name in "abcadab":  # three fit
        world.add([1], 1, adapter(name))
        world.drain()
    assert world.loader.reads == {"a": 1, "b": 2, "c": 1, "d": 1}


def test_warming_evicts_nothing():
    world = World()
    for name in "abcde":
        world.adapters.warm(adapter(name))
    for _ in range(20):
        world.step()
        world.loader.finish_one()
    assert {key[0][0] for key in world.loader.memory if key} == set("abc")
