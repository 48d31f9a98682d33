"""Drives a real Engine in this process, a step at a time."""

import itertools
import random
import threading
from collections import defaultdict
from dataclasses import dataclass, field

import pytest

from lorakeet.adapters.convert import convert
from lorakeet.checkpoint.locate import open_checkpoint
from lorakeet.engine.engine import Engine
from lorakeet.engine.grammars import GrammarCompiler
from lorakeet.messages import AdapterPart, Generate, Sampling
from lorakeet.runtime.runner import Runner
from lorakeet.settings import EngineSettings
from support.models import oracle_logprobs

_ids = itertools.count()


def request(prompt, max_tokens=8, *, adapter=(), logprobs=0, prompt_logprobs=None, stop_tokens=(), **sampling):
    """Greedy unless told otherwise."""
    options = Sampling(**{"temperature": 0} | sampling)
    return Generate(next(_ids), list(prompt), max_tokens, options, adapter, stop_tokens, logprobs, prompt_logprobs)


@dataclass
class Answer:
    outputs: list = field(default_factory=list)

    @property
    def ended(self):
        return bool(self.outputs and (self.outputs[-1].finish_reason or self.outputs[-1].error))

    @property
    def tokens(self):
        return [output.token for output in self.outputs if output.token is not None]

    @property
    def logprobs(self):
        return [output.score.logprob for output in self.outputs if output.score]

    @property
    def prompt_logprobs(self):
        return [score.logprob for score in self.outputs[0].prompt_scores or ()]


class LocalEngine:
    def __init__(self, model, runs_ahead=None, **settings):
        folder, self.checkpoint = open_checkpoint(str(model))
        self._woken = threading.Event()
        defaults = {"dtype": "float32", "adapter_memory": "512MiB"}  # or a few engines would fill a GPU
        self.runner = Runner(EngineSettings(**defaults | settings), self.checkpoint, self._woken.set)
        grammars = GrammarCompiler(folder / "no tokenizer", self.checkpoint.spec.vocab_size, ())
        self.engine = Engine(self.runner, grammars, self._receive, self._woken.set)
        if runs_ahead is not None:
            self.engine.runs_ahead = runs_ahead
        self.answers = defaultdict(Answer)
        self.stats = []

    def run(self, *requests):
        for each in requests:
            self.engine.handle(each)
        return self.wait_for(*requests)

    def wait_for(self, *requests):
        answers = [self.answers[each.id] for each in requests]
        while not all(answer.ended for answer in answers):
            self._woken.clear()
            if not self.engine.step() and not all(answer.ended for answer in answers):
                assert self._woken.wait(60), "the engine went idle with requests open"
        return answers

    def _receive(self, report):
        self.stats.append(report.stats)
        for output in report.outputs:
            assert not self.answers[output.id].ended
            self.answers[output.id].outputs.append(output)


def converted(engine, source):
    """The adapter in `source` as a request names it."""
    target = source.with_name(f"{source.name}.canonical")
    return (AdapterPart(convert(source, target, engine.checkpoint).version, str(target)),)


def oracle_scores(model, prompt, answer):
    """The oracle's log-probabilities for those of `answer`: the prompt's if it has them, then the output's."""
    tokens = [*prompt, *answer.tokens]
    scores = oracle_logprobs(model, tokens[:-1])[range(len(tokens) - 1), tokens[1:]].tolist()
    return scores[len(scores) - len(answer.prompt_logprobs + answer.logprobs) :]


def assert_matches_oracle(model, prompt, answer):
    assert answer.outputs[-1].error is None
    assert answer.prompt_logprobs + answer.logprobs == pytest.approx(oracle_scores(model, prompt, answer), abs=1e-3)


def random_prompt(length, seed=0, vocab_size=1000):
    return random.Random(seed).choices(range(vocab_size), k=length)
