"""A script that matches an uploader's regular expressions as PEFT does. `re` can be stopped only with its process."""

import contextlib
import json
import re
import resource
import signal
import sys

CPU_SECONDS = 1
MEMORY_BYTES = 512 << 20


def first_matches(keys: list[str], names: list[str]) -> list[int]:
    patterns = [re.compile(rf"(.*\.)?({key})$") for key in keys]
    return [next((place for place, pattern in enumerate(patterns) if pattern.match(name)), -1) for name in names]


if __name__ == "__main__":
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    with contextlib.suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    tables, modules = json.load(sys.stdin)
    try:
        print(json.dumps([first_matches(table, modules) for table in tables]))
    except re.error as error:
        print(f"{error.pattern!a:.200} is not a regular expression ({error.msg!a:.100})")
        sys.exit(1)
