"""On the path of a server, this gives its engine a device that computes nothing and takes STEP_SECONDS a step.

The engine drives it as it does a GPU: one step ahead, with padded shapes. See host.py.
"""

import os
import sys
import time
from array import array

TOKEN = 262  # a short word in the benchmark's vocabularies


def idle_the_device() -> None:
    import torch

    from lorakeet.engine.engine import Engine
    from lorakeet.kernels.reference import ReferenceKernels
    from lorakeet.runtime import runner, sampler

    class IdleKernels(ReferenceKernels):
        tile_rows, fixed_shapes = 16, True

        def record(self, operations):
            return lambda: None

    start_engine, launch = Engine.__init__, sampler.Sampler.launch
    step_seconds, free_at = float(os.environ["STEP_SECONDS"]), 0.0

    def start_ahead(self, *arguments):
        start_engine(self, *arguments)
        self.runs_ahead = True

    def launch_slowly(self, *arguments):
        nonlocal free_at
        done_at = free_at = max(free_at, launched_at) + step_seconds
        results = launch(self, *arguments)

        def wait():
            if (seconds := done_at - time.monotonic()) > 0:
                time.sleep(seconds)
            drawn = results()
            drawn.tokens[: drawn.rows * sampler.COLUMNS] = array("i", [TOKEN]) * (drawn.rows * sampler.COLUMNS)
            return drawn

        return wait

    def note_launch(self, *arguments):
        nonlocal launched_at
        forward(self, *arguments)
        launched_at = time.monotonic()

    forward, launched_at = runner.Runner.forward, 0.0
    runner.choose_kernels = lambda *_: IdleKernels(torch.device("cpu"), torch.float32)
    Engine.__init__, runner.Runner.forward, sampler.Sampler.launch = start_ahead, note_launch, launch_slowly


if "lorakeet.engine.process" in sys.orig_argv:
    idle_the_device()
