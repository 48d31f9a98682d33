"""Owns the device's adapter pool, and fills it from a thread of its own."""

from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from lorakeet.adapters.resolve import resolve
from lorakeet.checkpoint.weights import Checkpoint
from lorakeet.errors import InvalidInputError
from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.layout import AdapterPool, Entry
from lorakeet.messages import Adapter
from lorakeet.runtime.adapter_image import ALIGNMENT, AdapterImage, make_image
from lorakeet.scheduling.sequence import AdapterKey, adapter_key

SLOTS = 4096


class AdapterLoader:
    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels, device_bytes: int, host_bytes: int, wake: Callable[[], None]
    ) -> None:
        self._checkpoint, self._dtype, self._wake = checkpoint, kernels.dtype, wake
        device = kernels.device
        # Offset 0 means "none", and slot 0 is the base model.
        self.memory, self.slots = range(ALIGNMENT, ALIGNMENT + device_bytes // ALIGNMENT * ALIGNMENT), range(1, SLOTS)
        self._bytes = torch.empty(self.memory.stop, dtype=torch.uint8, device=device)
        table = torch.empty(SLOTS, len(checkpoint.spec.modules), len(Entry), dtype=torch.int64, device=device)
        table[0] = 0
        flags = torch.zeros(SLOTS, dtype=torch.int32, device=device)
        self.pool = AdapterPool(self._bytes.view(kernels.dtype), self._bytes.view(torch.float32), table, flags)
        self.replaces_linear = [False] * SLOTS
        self._streams = (torch.cuda.Stream(device), torch.cuda.current_stream(device)) if table.is_cuda else None
        # On a CPU the pool is host memory already. Only the loading thread touches this cache.
        self._host_bytes = host_bytes if table.is_cuda else 0
        self._host_cache: OrderedDict[AdapterKey, AdapterImage] = OrderedDict()
        self._thread = ThreadPoolExecutor(1, "adapters")

    def read(self, adapter: Adapter) -> Future[AdapterImage]:
        return self._in_background(self._read, adapter)

    def install(self, image: AdapterImage, slot: int, offset: int) -> Future[None]:
        self.replaces_linear[slot] = image.replaces_linear
        return self._in_background(self._install, image, slot, offset)

    def forget(self, version: str) -> None:
        self._thread.submit(self._forget, version)

    def _in_background(self, work: Callable[..., Any], *arguments: object) -> Future[Any]:
        future = self._thread.submit(work, *arguments)
        future.add_done_callback(lambda _: self._wake())
        return future

    def _read(self, adapter: Adapter) -> AdapterImage:
        key, cache = adapter_key(adapter), self._host_cache
        image = cache.pop(key, None) or make_image(
            resolve(adapter, self._checkpoint), self._checkpoint.spec, self._dtype
        )
        if len(image) > len(self.memory):
            raise InvalidInputError(
                f"It needs {len(image):,} bytes on the device, and --adapter-memory is {len(self.memory):,}."
            )
        cache[key] = image
        excess = sum(map(len, cache.values())) - self._host_bytes
        while excess > 0:
            excess -= len(cache.popitem(last=False)[1])
        return image

    def _install(self, image: AdapterImage, slot: int, offset: int) -> None:
        if self._streams:
            copies, steps = self._streams
            torch.cuda.set_stream(copies)  # for this thread alone; it sets the device too
            copies.wait_stream(steps)  # a step that is already launched may still read this room's last tenant
        self._bytes[offset : offset + len(image)] = image.data
        self.pool.table[slot] = image.table(offset)
        self.pool.exact_gelu[slot : slot + 1] = torch.tensor([image.exact_gelu], dtype=torch.int32)
        if self._streams:
            copies.synchronize()

    def _forget(self, version: str) -> None:
        for key in [key for key in self._host_cache if version in dict(key)]:
            del self._host_cache[key]
