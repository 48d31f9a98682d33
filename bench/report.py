"""Turns runs into rows, and a report into text."""

import statistics
from typing import Any

from workloads import Workload

Row = dict[str, Any]
HEADINGS = ("workload", "tokens/s", "range", "peer", "ratio", "limit", "share", "bound by")
HEADINGS += ("first ms", "p99", "ms/token", "cost")


def make_row(name: str, workload: Workload, runs: list[Row], earlier: dict[str, Row]) -> Row:
    """The median of each figure. A cost compares what one client gets, here and in the twin."""
    medians = {
        key: None if value is None else statistics.median(run[key] for run in runs) for key, value in runs[0].items()
    }
    row = {"workload": name, "counted_clients": len(workload.counted_clients)} | medians
    # Where the answers are short beside the prompts, the rate of prompt tokens is the one to tell.
    row["headline"] = "prompt_tokens_per_s" if workload.prompt_tokens >= 16 * workload.new_tokens else "tokens_per_s"
    if twin := earlier.get(workload.twin):
        cost = 1 - (row["tokens_per_s"] / row["counted_clients"]) / (twin["tokens_per_s"] / twin["counted_clients"])
        too_costly = workload.allowed_cost is not None and cost > workload.allowed_cost
        row |= {"twin": workload.twin, "cost": cost, "allowed_cost": workload.allowed_cost, "too_costly": too_costly}
    return row | {"runs": runs}


def add_peer(row: Row, runs: list[Row]) -> None:
    peer = statistics.median(run[row["headline"]] for run in runs)
    row |= {"peer": peer, "ratio": row[row["headline"]] / peer, "peer_runs": runs}


def add_limit(row: Row, tokens_per_s: float, bound: str) -> None:
    share = row["tokens_per_s"] / tokens_per_s
    row |= {"limit": row[row["headline"]] / share, "share": share, "bound": bound}


def render(report: dict[str, Any]) -> str:
    facts = {"model": report["model"], "command": report["command"]}
    if machine := report.get("machine"):
        rates = f"reads {machine['bytes_per_s'] / 1e9:,.1f} GB/s, multiplies at {machine['flops'] / 1e9:,.0f} GFLOP/s"
        facts["machine"] = f"{machine['name']}: {rates}"
    if versions := report.get("versions"):
        facts["versions"] = ", ".join(f"{name} {version}" for name, version in versions.items())
    if server := report.get("server"):
        facts["server"] = (
            f"{server['device']}, {server['dtype']}, {server['adapters']} adapters: healthy after "
            f"{server['seconds_to_healthy']:.1f} s, {server['resident_bytes'] / 1e9:.2f} GB resident at rest"
        )
    facts |= {verdict["case"]: _verdict(verdict) for verdict in report.get("check", [])}
    lines = [f"{name:9} {fact}" for name, fact in facts.items()]
    if rows := report["rows"]:
        lines += ["", *_table([HEADINGS, *map(_cells, rows)]), "", *_legend(rows)]
    return "\n".join(lines + [f"Skipped {name}: {reason}." for name, reason in report["skipped"].items()])


def _verdict(verdict: Row) -> str:
    effect = "" if verdict["adapter_effect"] is None else f"; the adapter's effect is {verdict['adapter_effect']:.2g}"
    return (
        f"{'passed' if verdict['passed'] else 'FAILED'}: the {verdict['measure']} error of {verdict['values']} "
        f"log-probabilities is {verdict['error']:.2g}, and {verdict['allowed']:.2g} is allowed{effect}"
    )


def _cells(row: Row) -> tuple[str, ...]:
    def cell(key: str, form: str) -> str:
        return "" if row.get(key) is None else format(row[key], form)

    rates = [run[row["headline"]] for run in row["runs"]]
    return (
        row["workload"] + (" *" if row["headline"] == "prompt_tokens_per_s" else ""),
        cell(row["headline"], ",.1f"),
        f"{(max(rates) - min(rates)) / row[row['headline']]:.0%}" if len(rates) > 1 else "",
        cell("peer", ",.1f"),
        cell("ratio", ".2f"),
        cell("limit", ",.0f"),
        cell("share", ".0%"),
        cell("bound", ""),
        cell("first_token_ms_p50", ",.1f"),
        cell("first_token_ms_p99", ",.1f"),
        cell("ms_per_token_p50", ",.2f"),
        cell("cost", ".0%") + (f" OVER {row['allowed_cost']:.0%}" if row.get("too_costly") else ""),
    )


def _table(rows: list[tuple[str, ...]]) -> list[str]:
    """Columns that hold only their heading are left out."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    padded = [
        [(cell.rjust if index else cell.ljust)(max(map(len, column))) for cell in column]
        for index, column in enumerate(columns)
    ]
    return ["  ".join(cells).rstrip() for cells in zip(*padded, strict=True)]


def _legend(rows: list[Row]) -> list[str]:
    notes = [f"Runs: {len(rows[0]['runs'])}; figures are their medians."]
    if any(row["headline"] == "prompt_tokens_per_s" for row in rows):
        notes.append("* Prompt tokens a second.")
    if twins := dict.fromkeys(row["twin"] for row in rows if "twin" in row):
        notes.append(f"cost: throughput lost against the plain twin ({', '.join(twins)}).")
    return notes
