"""The engine's process: it takes commands from the socket that it was started with, and steps while there is work."""

import contextlib
import gc
import os
import select
import signal
import socket
import sys
import threading
from concurrent import futures
from pathlib import Path

import torch

from lorakeet.checkpoint.weights import Checkpoint
from lorakeet.engine.engine import Engine
from lorakeet.engine.grammars import GrammarCompiler
from lorakeet.engine.wire import Unframer, frame
from lorakeet.errors import StartupError
from lorakeet.families import read_spec
from lorakeet.messages import Command, Failed, Reply, Start
from lorakeet.runtime.runner import Runner
from lorakeet.settings import EngineSettings


class Link:
    """The socket to the HTTP process, and a way for other threads to end a wait on it."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._unframer = Unframer[Start | Command](Start | Command)
        self._bell, self._bell_pull = socket.socketpair()
        self._poll = select.poll()
        for each in (self._socket, self._bell):
            self._poll.register(each, select.POLLIN)

    def receive(self, wait: bool) -> list[Start | Command]:
        ready = dict(self._poll.poll(None if wait else 0))
        if self._bell.fileno() in ready:
            self._bell.recv(4096)
        if self._socket.fileno() not in ready:
            return []
        if not (data := self._socket.recv(1 << 18)):
            raise ConnectionResetError
        return list(self._unframer.feed(data))

    def send(self, reply: Reply) -> None:
        self._socket.sendall(frame(reply))

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):  # it has been rung enough
            self._bell_pull.send(b"!", socket.MSG_DONTWAIT)


def serve(link: Link) -> None:
    while not (messages := link.receive(wait=True)):
        pass
    start = messages.pop(0)
    assert isinstance(start, Start)
    try:
        spec = read_spec(Path(start.model_folder))
        grammars = GrammarCompiler(Path(start.tokenizer_file), spec.vocab_size, start.eos_tokens)
        checkpoint = Checkpoint(spec, [Path(file) for file in start.weight_files])
        runner = Runner(EngineSettings.model_validate_json(start.settings), checkpoint, link.wake)
    except (StartupError, torch.OutOfMemoryError) as error:
        link.send(Failed(str(error)))
        return
    futures.wait([grammars.tokenizer])
    engine = Engine(runner, grammars, link.send, link.wake)
    gc.freeze()  # or a full collection would walk all of torch in the middle of a stream
    gc.set_threshold(20_000)  # the default is less than a large step's short-lived objects
    link.send(runner.describe())
    while True:
        for message in messages:
            assert not isinstance(message, Start)
            engine.handle(message)
        messages = link.receive(wait=not engine.step())


def exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    # A service manager signals every process at once, but running streams need the engine to finish.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    with contextlib.suppress(ConnectionError):
        serve(Link(int(sys.argv[1])))
