"""What /metrics shows. Figures are plain numbers, touched only on the event loop, and put in shape when scraped."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from lorakeet.messages import Stats

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
OUTCOMES = ("stop", "length", "cancelled", "refused", "overloaded", "error")
MAX_NAMES_IN_A_LABEL = 256


class Histogram:
    """prometheus-client's own takes two locks an observation, which is too slow for every token."""

    __slots__ = ("_bounds", "_counts", "_sum")

    def __init__(self, bounds: Sequence[float] = SECONDS) -> None:
        self._bounds = tuple(map(float, bounds))
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def family(self, name: str, meaning: str) -> Metric:
        buckets = list(zip([*map(str, self._bounds), "+Inf"], accumulate(self._counts), strict=True))
        return HistogramMetricFamily(name, meaning, buckets=buckets, sum_value=self._sum)


class Metrics(Collector):
    def __init__(self, name_adapters: bool) -> None:
        self.outcomes = dict.fromkeys(OUTCOMES, 0)
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self.first_token, self.between_tokens, self.queue_wait = Histogram(), Histogram(), Histogram()
        self.duration = Histogram()
        self.max_batch = 0
        # Open sequences by the name of their adapter ("" for none), before and after their first output.
        self._waiting, self._running = Counter[str](), Counter[str]()
        self._name_adapters = name_adapters
        self._batch_size = Histogram([2**power for power in range(11)])
        self._stats = Stats()
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def on_stats(self, stats: Stats) -> None:
        self._stats = stats
        if stats.batch_size:
            self._batch_size.observe(stats.batch_size)

    def count_open(self, adapter: str, started: bool, change: int) -> None:
        counts = self._running if started else self._waiting
        counts[adapter] += change
        if not counts[adapter]:
            del counts[adapter]

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats = self._stats
        # In the middle of a step the engine has not yet heard of the newest requests.
        waiting = max(stats.waiting, self._waiting.total() + self._running.total() - stats.running)
        for name, meaning, value in (
            ("lorakeet_requests_running", "Sequences in the batch.", stats.running),
            ("lorakeet_requests_waiting", "Sequences in the queue.", waiting),
            ("lorakeet_kv_cache_usage_ratio", "Share of KV pages held by live requests.", stats.kv_usage),
            ("lorakeet_adapters_resident", "Adapters on the device.", stats.adapters_resident),
            ("lorakeet_adapter_memory_bytes", "Device memory that they hold.", stats.adapter_bytes),
            # The names that the Gateway API Inference Extension reads unless it is told others.
            ("vllm:num_requests_running", "The same as lorakeet_requests_running.", stats.running),
            ("vllm:num_requests_waiting", "The same as lorakeet_requests_waiting.", waiting),
            ("vllm:kv_cache_usage_perc", "The same as lorakeet_kv_cache_usage_ratio.", stats.kv_usage),
        ):
            yield GaugeMetricFamily(name, meaning, value)
        yield self._adapters_in_use()
        for name, meaning, value in (
            ("lorakeet_prompt_tokens", "Prompt tokens of sequences that started.", self.prompt_tokens),
            ("lorakeet_prefix_cache_hit_tokens", "Prompt tokens found in the prefix cache.", self.cached_tokens),
            ("lorakeet_generated_tokens", "Tokens delivered.", self.generated_tokens),
            ("lorakeet_adapter_loads", "Copies of an adapter to the device.", stats.adapter_loads),
            ("lorakeet_preemptions", "Sequences put back in the queue for lack of pages.", stats.preemptions),
        ):
            yield CounterMetricFamily(name, meaning, value)
        requests = CounterMetricFamily("lorakeet_requests", "Generation requests by outcome.", labels=["outcome"])
        for outcome, count in self.outcomes.items():
            requests.add_metric([outcome], count)
        yield requests
        yield self.first_token.family("lorakeet_time_to_first_token_seconds", "From arrival to the first token.")
        yield self.between_tokens.family("lorakeet_time_between_tokens_seconds", "From one token to the next.")
        yield self.queue_wait.family("lorakeet_queue_wait_seconds", "Time in the engine's queue.")
        yield self.duration.family("lorakeet_request_duration_seconds", "From arrival to the end of the answer.")
        yield self._batch_size.family("lorakeet_batch_size", "Sequences in a step.")

    def _adapters_in_use(self) -> Metric:
        """One series, whatever the number of adapters. Every sequence of a batch may have its own."""

        def listed(names: Iterable[str]) -> str:
            return ",".join(islice(filter(None, names), MAX_NAMES_IN_A_LABEL)) if self._name_adapters else ""

        labels = ["max_lora", "running_lora_adapters", "waiting_lora_adapters"]
        family = GaugeMetricFamily("vllm:lora_requests_info", "Adapters in use, and the time.", labels=labels)
        family.add_metric([str(self.max_batch), listed(self._running), listed(self._waiting)], time.time())
        return family
