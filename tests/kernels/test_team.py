"""The CPU's thread pool, with more threads than cores, so that some are always late."""

import gc
import random
import threading
import time
from typing import NamedTuple

import torch

from lorakeet.kernels.cpu.atomics import add, load, yield_processor
from lorakeet.kernels.cpu.native import Floats, Longs
from lorakeet.kernels.cpu.team import Per, Phase, Team
from support.server import wait_until


class Relay(NamedTuple):
    source: Longs
    target: Longs
    live: Longs


def add_a_neighbours(op: Relay, task: int, scratch: Floats) -> None:
    op.target[task] += op.source[(task + 1) % op.live[0]] % 1000 + 1


def test_each_task_runs_once_and_after_the_phase_before():
    cells, live, counts = torch.zeros(2, 64, dtype=torch.int64), torch.tensor([0]), torch.zeros(2, dtype=torch.int32)
    there, back = Relay(cells[0], cells[1], live), Relay(cells[1], cells[0], live)
    team, expected, choose = Team(7), cells.clone().numpy(), random.Random(0)
    replays = {
        rounds: team.record([Phase(add_a_neighbours, op, Per.ROW) for op in (there, back) * rounds], counts)
        for rounds in (1, 5)
    }
    for _ in range(2000):
        rounds, rows = choose.choice((1, 5)), choose.choice((1, 2, 9, 64))
        live[0] = counts[0] = rows
        replays[rounds]()
        for source in (0, 1) * rounds:
            expected[1 - source, :rows] += expected[source, [*range(1, rows), 0]] % 1000 + 1
    assert cells.tolist() == expected.tolist()


class Meeting(NamedTuple):
    arrived: Longs
    met: Longs


def wait_for_the_others(op: Meeting, task: int, scratch: Floats) -> None:
    add(op.arrived, 1)
    for _ in range(10_000_000):
        if load(op.arrived) % 3 == 0:
            add(op.met, 1)
            return
        yield_processor()


def test_its_threads_wake_for_each_replay_and_end_with_it():
    others = set(threading.enumerate())
    team = Team(3)
    own = set(threading.enumerate()) - others
    meeting = Meeting(*torch.zeros(2, 1, dtype=torch.int64))
    replay = team.record([Phase(wait_for_the_others, meeting, Per.STEP, 3)], torch.zeros(2, dtype=torch.int32))
    for _ in range(3):
        replay()
        time.sleep(0.1)  # for them to fall asleep
    assert (len(own), int(meeting.met)) == (2, 9)
    del team, replay
    gc.collect()
    wait_until(lambda: not any(thread.is_alive() for thread in own))
