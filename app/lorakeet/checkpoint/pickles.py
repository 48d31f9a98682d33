from pathlib import Path


def convert_pickle(source: Path, target: Path) -> None:
    raise RuntimeError
