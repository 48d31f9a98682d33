"""The step loop: plan, run, sample, report."""

from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from lorakeet.engine.grammars import Grammar, GrammarCompiler, MaskMaker
from lorakeet.engine.job import Job
from lorakeet.errors import InvalidInputError, LorakeetError
from lorakeet.messages import Cancel, Command, Forget, Generate, Output, Report, Stats, Warm
from lorakeet.runtime.runner import Runner
from lorakeet.runtime.sampler import Results
from lorakeet.scheduling.pages import PagePool
from lorakeet.scheduling.residency import AdapterResidency
from lorakeet.scheduling.scheduler import Scheduler
from lorakeet.scheduling.sequence import Sequence, StepPlan


class Engine:
    def __init__(
        self, runner: Runner, grammars: GrammarCompiler, report: Callable[[Report], None], wake: Callable[[], None]
    ) -> None:
        """`wake` is called from other threads, when a step may have become possible."""
        self.runs_ahead = runner.kernels.device.type == "cuda"  # a CPU's step is over when its launch returns
        self._runner, self._grammars, self._send, self._wake = runner, grammars, report, wake
        self._adapters = AdapterResidency(runner.adapters, runner.adapters.memory, runner.adapters.slots)
        self._pages = PagePool(runner.memory.pages, runner.memory.idle_pages)
        self._scheduler = Scheduler(runner.memory.limits, self._pages, self._adapters)
        self._masks = MaskMaker(runner.threads)
        self._jobs: dict[int, Job] = {}
        self._compiling: dict[Job, Future[Grammar]] = {}
        self._in_flight: tuple[StepPlan, Callable[[], Results]] | None = None
        self._outputs: list[Output] = []
        self._reported = Stats()

    def step(self) -> bool:
        """Returns whether another step may follow without a command or a wake-up."""
        self._take_background_work()
        preemptions = self._scheduler.preemptions
        plan = self._scheduler.plan()
        if plan:
            for sequence in plan.admitted:
                self._jobs[sequence.request.id].note_admission()
            self._runner.forward(plan)
        # The device works on this step while the host reads the last, whose tokens the grammars' masks need.
        collected = self._collect()
        if plan:
            self._in_flight = plan, self._runner.sampler.launch(plan, self._fill_masks)
            if not self.runs_ahead:
                self._collect()
        elif not collected:
            self._report(batch_size=0)
        return bool(plan) or collected or self._scheduler.preemptions > preemptions

    def handle(self, command: Command) -> None:
        match command:
            case Generate():
                self._start(Job(command))
            case Cancel() if command.id in self._jobs:
                self._end(self._jobs[command.id])
            case Warm():
                self._adapters.warm(command.adapter)
            case Forget():
                self._adapters.forget(command.version)
                self._pages.forget(command.version)

    def _start(self, job: Job) -> None:
        if job.sequence.goal == 0:
            self._outputs.append(job.scores_only())
            return
        self._jobs[job.request.id] = job
        if job.request.grammar is None:
            self._scheduler.add(job.sequence)
        else:
            self._compiling[job] = self._grammars.compile(job.request.grammar)
            self._compiling[job].add_done_callback(lambda _: self._wake())

    def _end(self, job: Job, error: BaseException | None = None, context: str = "") -> None:
        del self._jobs[job.request.id]
        if job in self._compiling:
            self._compiling.pop(job).cancel()
        else:
            self._scheduler.remove(job.sequence)
        if error is not None:
            expected = isinstance(error, LorakeetError)
            message = context + (str(error) if expected else repr(error))
            self._outputs.append(Output(job.request.id, error=message, server_fault=not expected))

    def _take_background_work(self) -> None:
        if failures := self._adapters.poll():
            for sequence in [sequence for sequence in self._scheduler.waiting if sequence.adapter in failures]:
                self._end(self._jobs[sequence.request.id], failures[sequence.adapter], "Cannot load the adapter. ")
        while self._compiling:
            job, compiled = next(iter(self._compiling.items()))  # they finish in order
            if not compiled.done():
                break
            if error := compiled.exception():
                self._end(job, error)
            else:
                job.grammar = self._compiling.pop(job).result()
                self._scheduler.add(job.sequence)

    def _fill_masks(self, masks: np.ndarray, rows: list[tuple[Sequence, int]]) -> None:
        jobs = [(self._jobs.get(sequence.request.id), row) for sequence, row in rows]
        self._masks.fill(masks, [(job.grammar, row) for job, row in jobs if job and job.grammar])

    def _collect(self) -> bool:
        if self._in_flight is None:
            return False
        (plan, wait), self._in_flight = self._in_flight, None
        results, row = wait(), 0
        tokens = results.own_tokens()
        for chunk in plan.chunks:
            if job := self._jobs.get(chunk.sequence.request.id):  # else it ended while this step was on its way
                try:
                    output = job.take(chunk, results, tokens, row)
                except InvalidInputError as error:
                    self._pages.withdraw(chunk.sequence.pages)  # a NaN can spread to earlier rows of its tile
                    self._end(job, error)
                else:
                    self._deliver(job, output)
            row += len(chunk.scores) + chunk.draws
        self._report(len(plan.chunks))
        return True

    def _deliver(self, job: Job, output: Output | None) -> None:
        if output is not None:
            self._outputs.append(output)
            if output.finish_reason:
                self._end(job)

    def _report(self, batch_size: int) -> None:
        scheduler, adapters, pages = self._scheduler, self._adapters, self._pages
        stats = Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self._compiling),
            kv_usage=1 - pages.available / pages.count,
            batch_size=batch_size,
            adapters_resident=adapters.resident,
            adapter_bytes=adapters.used_bytes,
            adapter_loads=adapters.loads,
            preemptions=scheduler.preemptions,
        )
        if batch_size or self._outputs or stats != self._reported:
            self._send(Report(self._outputs, stats))
            self._outputs, self._reported = [], stats
