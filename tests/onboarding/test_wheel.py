import subprocess
import sys
from pathlib import Path

from support.adapters import upload
from support.server import running_server

ROOT = Path(__file__).parents[2]


def test_the_wheel_serves_adapters_and_the_playground_outside_the_checkout(tiny, tmp_path, monkeypatch):
    def python(*args):
        return subprocess.run([sys.executable, *args], check=True, stdout=subprocess.PIPE, text=True).stdout

    monkeypatch.chdir(tmp_path)
    python("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index", ROOT)
    python(
        "-m", "pip", "install", "--no-deps", "--no-index", "--no-compile", "--target", "site", *tmp_path.glob("*.whl")
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    assert python("-c", "import lorakeet; print(lorakeet.__file__)").startswith(str(tmp_path))
    assert "serve" in python("site/bin/lorakeet", "--help")

    with running_server(tiny.base) as server:
        assert upload(server.http, "first", tiny.first).status_code == 201
        events = server.events(prompt="Hello", adapter="first", max_tokens=4, ignore_eos=True)
        assert events[-1]["usage"]["completion_tokens"] == 4
        static = ROOT / "app" / "lorakeet" / "api" / "static"
        for path, file in {
            "/": "index.html",
            **{f"/static/{file.name}": file.name for file in static.iterdir()},
        }.items():
            assert server.http.get(path).content == (static / file).read_bytes()
