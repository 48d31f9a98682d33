"""What the Python around the kernels costs at a GPU's pace. It needs no GPU, and says nothing about one.

    python bench/host.py solo mixed crowd --step-ms 1

A real server runs on a device that computes nothing and takes a fixed time a step. The processor time of its two
processes shows what each could keep up with on a core of its own.
"""

import argparse
import statistics
from pathlib import Path

import psutil

from load import Target, client_processes, measure
from run import CACHE
from workloads import WORKLOADS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", choices=WORKLOADS, metavar="workload", help="as in run.py")
    parser.add_argument("--step-ms", type=float, default=1, help="the device's time for any step. Default: 1")
    parser.add_argument("--runs", type=int, default=3, help="report the median of so many. Default: 3")
    parser.add_argument("--cache", type=Path, default=CACHE, help=f"where to build. Default: {CACHE}")
    parser.add_argument("--tokenizer", help="a hub name or a folder. Default: GPT-2's")
    return parser.parse_args()


def main() -> None:
    import serving  # not at the top: every client process loads this file, and does without torch
    from lorakeet.runtime.memory import GPU
    from subject import Subject

    args = parse_arguments()
    subject, workloads = Subject("tiny", args.cache, args.tokenizer, []), {name: WORKLOADS[name] for name in args.names}
    adapters = subject.make_adapters(workloads.values())
    options = ["--max-batch", str(GPU.seats), "--max-step-tokens", str(GPU.step_tokens)]
    device = {"PYTHONPATH": str(Path(__file__).with_name("idle_device")), "STEP_SECONDS": str(args.step_ms / 1e3)}
    print("workload           tokens/s  requests/s  HTTP us/token  engine us/token")
    with (
        serving.serve(subject.model, options, adapters, chat=True, env=device) as (server, health),
        client_processes() as pool,
    ):
        serving.resident_bytes_at_rest(server)
        processes = psutil.Process(server.process.pid), server.engine
        for name, workload in workloads.items():
            runs = []
            for _ in range(args.runs):
                before = [sum(process.cpu_times()[:2]) for process in processes]
                [[run]] = measure(pool, [Target(server.url, health["model"])], workload, 1)
                tokens = workload.clients * (workload.rounds + 1) * workload.new_tokens  # with the warming round
                spent = (sum(process.cpu_times()[:2]) - start for process, start in zip(processes, before, strict=True))
                runs.append((run["tokens_per_s"], *(1e6 * seconds / tokens for seconds in spent)))
            rate, http, engine = map(statistics.median, zip(*runs, strict=True))
            print(
                f"{name:<17}{rate:>10,.0f}{rate / workload.new_tokens:>12,.0f}{http:>15.1f}{engine:>17.1f}", flush=True
            )


if __name__ == "__main__":
    main()
