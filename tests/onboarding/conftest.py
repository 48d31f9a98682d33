from types import SimpleNamespace

import pytest
from safetensors.torch import save_file

from support.adapters import make_labml, make_peft
from support.models import save_tiny_model
from support.server import running_server


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    """A GPT-2 in `base`, two PEFT adapters for it in `first` and `second`, and a labml file."""
    folder = tmp_path_factory.mktemp("onboarding")
    model = save_tiny_model("gpt2", folder / "base")
    for seed, name in enumerate(["first", "second"]):
        make_peft(model, folder / name, seed)
    # As safetensors, since the server starts torch for every pickle, which would make the tests slow.
    labml, weights = folder / "my poet.safetensors", make_labml(model, folder / "labml.pt").model.state_dict()
    save_file({key: value for key, value in weights.items() if "lora_" in key}, labml)
    return SimpleNamespace(model=model, labml=labml, **{name: folder / name for name in ("base", "first", "second")})


@pytest.fixture(scope="package")
def shared_server(tiny):
    with running_server(tiny.base, "--api-key", "user-key", "--admin-key", "admin-key") as server:
        server.http.headers["Authorization"] = "Bearer admin-key"
        yield server


@pytest.fixture
def server(shared_server, monkeypatch):
    """With no adapters, and named in the environment as the commands expect."""
    monkeypatch.setenv("LORAKEET_URL", shared_server.url)
    monkeypatch.setenv("LORAKEET_ADMIN_KEY", "admin-key")
    yield shared_server
    for adapter in shared_server.http.get("/adapters").json()["adapters"]:
        shared_server.http.delete(f"/adapters/{adapter['name']}")
