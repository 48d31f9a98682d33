"""Builds a model and its adapters, serves them, checks the answers, and times workloads against the machine's limits.

    python bench/run.py smol                                   # the standard rows for this machine's device
    python bench/run.py openai-community/gpt2 wide -- --dtype float32
    python bench/run.py base cpu --url http://127.0.0.1:8080   # another server, with adapters a0, a1, ...

Options after -- go to `lorakeet serve`. The exit status is 1 if the check fails or a request does.
"""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.pool import Pool
from pathlib import Path
from typing import Any

from load import LoadError, Target, client_processes, measure
from lorakeet.errors import LorakeetError
from report import add_peer, make_row, render
from workloads import GROUPS, OPTIONS, SAMPLING, SCALED_GROUPS, WORKLOADS, Workload, select

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lorakeet-bench")
USUAL_ADAPTERS = 64  # a workload with more gets a server of its own, and so leaves the start-up figures alone


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {group}: {' '.join(members)}" for group, members in GROUPS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"groups ({', '.join(SCALED_GROUPS)} pick those of the server's device) and their workloads:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "model",
        help="tiny, gpt2, custom_transformer, smol, 1b or 8b for random weights; a hub name or a folder; "
        "with --url, the name that the base model is served under",
    )
    parser.add_argument("names", nargs="*", metavar="workload", help="workloads or groups. Default: standard")
    parser.add_argument("--runs", type=int, default=3, help="report the median of so many. Default: 3")
    parser.add_argument("--greedy", action="store_true", help="temperature 0 in place of the usual sampling")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the report here, with every run")
    parser.add_argument("--cache", type=Path, default=CACHE, help=f"where to build. Default: {CACHE}")
    parser.add_argument("--tokenizer", help="a folder with the tokenizer of a random model, to need no network")
    parser.add_argument("--build-only", action="store_true", help="print the folders of model and adapters, and stop")
    parser.add_argument("--url", help="time this OpenAI-style server, which is already running")
    parser.add_argument("--against", nargs=2, metavar=("URL", "BASE_NAME"), help="time that server too, by turns")
    parser.add_argument(
        "--llamacpp", action="store_true", help="for the other server: choose adapters as llama.cpp does"
    )
    ours = sys.argv[1 : [*sys.argv, "--"].index("--")]
    args = parser.parse_intermixed_args(ours)
    args.serve_options = sys.argv[len(ours) + 2 :]
    args.names = args.names or ["standard"]
    if unknown := [name for name in args.names if name not in (*WORKLOADS, *GROUPS, *SCALED_GROUPS)]:
        parser.error(f"there is no workload or group {unknown[0]!r}; --help lists them")
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    if (args.url or args.build_only) and (args.serve_options or set(args.names) & set(SCALED_GROUPS)):
        parser.error("with --url or --build-only, name workloads or a group such as cpu or gpu, and no serve options")
    if args.llamacpp and not (args.url or args.against):
        parser.error("--llamacpp needs --url or --against")
    if args.url and args.against:
        parser.error("give only one of --url and --against")
    return args


def run_workloads(
    args: argparse.Namespace, pool: Pool, target: Target, workloads: dict[str, Workload]
) -> Iterator[dict[str, Any]]:
    rows = {}
    for name, workload in workloads.items():
        if args.greedy and workload.sampling == SAMPLING:
            workload = replace(workload, sampling=OPTIONS["greedy"])
        peers = [other_server(*args.against, args.llamacpp)] if args.against and workload.is_plain else []
        runs, *peer_runs = measure(pool, [target, *peers], workload, args.runs)
        rows[name] = row = make_row(name, workload, runs, rows)
        if peers:
            add_peer(row, *peer_runs)
        print(f"{name}: {row[row['headline']]:,.1f} {row['headline']}", file=sys.stderr)
        yield row


def other_server(url: str, base_name: str, llamacpp: bool) -> Target:
    return Target(url.rstrip("/").removesuffix("/v1"), base_name, llamacpp)


def time_other_server(args: argparse.Namespace, report: dict[str, Any]) -> None:
    chosen = select(args.names, "cpu")
    report["skipped"] = {name: "it is for Lorakeet alone" for name, each in chosen.items() if not each.is_plain}
    plain = {name: each for name, each in chosen.items() if each.is_plain}
    target = other_server(args.url, args.model, args.llamacpp)
    with client_processes() as pool:
        report["rows"] += run_workloads(args, pool, target, plain)


def time_lorakeet(args: argparse.Namespace, report: dict[str, Any]) -> None:
    from subject import Subject  # not at the top: every client process loads this file, and does without torch

    subject = Subject(args.model, args.cache, args.tokenizer, args.serve_options)
    report |= subject.check()
    if not all(verdict["passed"] for verdict in report["check"]):
        return
    report |= subject.measure_machine()
    chosen = select(args.names, "cpu" if subject.engine["device"] == "cpu" else "gpu")
    report["skipped"] = {name: reason for name, each in chosen.items() if (reason := subject.obstacle(each))}
    fitting = {name: each for name, each in chosen.items() if name not in report["skipped"]}
    usual = {name: each for name, each in fitting.items() if each.adapters <= USUAL_ADAPTERS}
    crowded = {name: each for name, each in fitting.items() if name not in usual}
    with client_processes() as pool:
        for workloads in filter(None, (usual, crowded)):
            with subject.serve(workloads.values()) as (target, figures):
                report.setdefault("server", figures)
                rows = run_workloads(args, pool, target, workloads)
                report["rows"] += (subject.with_limit(row, workloads[row["workload"]]) for row in rows)


def build_only(args: argparse.Namespace) -> None:
    from subject import Subject

    subject = Subject(args.model, args.cache, args.tokenizer, [])
    subject.make_adapters(each for each in select(args.names, "cpu").values() if each.is_plain)
    print(subject.model, subject.adapters.folder, sep="\n")


def main() -> None:
    args = parse_arguments()
    report = {"model": args.model, "command": shlex.join(sys.argv), "rows": [], "skipped": {}}
    try:
        if args.build_only:
            return build_only(args)
        time_other_server(args, report) if args.url else time_lorakeet(args, report)
    except (LoadError, LorakeetError, AssertionError) as error:  # the last has the log of a server that did not start
        report["error"] = str(error)  # the rows before it are still told
    if not all(verdict["passed"] for verdict in report.get("check", [])):
        report["error"] = "The log-probabilities are not those of transformers with PEFT, so nothing was timed."
    print(render(report))
    if args.json:
        args.json.write_text(json.dumps(report, indent=2))
    sys.exit(f"error: {report['error']}" if "error" in report else 0)


if __name__ == "__main__":
    main()
