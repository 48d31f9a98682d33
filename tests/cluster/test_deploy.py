"""The files in deploy/, and `--ray-address`, which like the Serve config needs a Ray that is already running."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import kubernetes_validate
import psutil
import pytest
import yaml

from lorakeet.settings import Settings
from support.adapters import PROMPT, expected_logprobs, make_peft, served_logprobs, upload
from support.catalogs import small_base
from support.server import START_SECONDS, Server, running_server, wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
MANIFESTS = {
    document["kind"]: document
    for file in (DEPLOY / "kubernetes").glob("*.yaml")
    for document in yaml.safe_load_all(file.read_text())
}
POD = MANIFESTS["Deployment"]["spec"]["template"]
NOT_IN_KUBERNETES_ITSELF = {"InferencePool", "HTTPRoute", "Kustomization"}
RAY_PROGRAM = """
import json, os, sys
from lorakeet.cluster.local import isolate, local_ray
isolate()
with local_ray():
    import ray
    variables = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
    print(json.dumps([ray.get_runtime_context().gcs_address, variables]), flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("version", ["1.30", "1.37"])
@pytest.mark.parametrize("kind", sorted(MANIFESTS.keys() - NOT_IN_KUBERNETES_ITSELF))
def test_manifests_fit_the_kubernetes_schema(kind, version):
    kubernetes_validate.validate(MANIFESTS[kind], version, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(MANIFESTS[kind] | {"metadata": {"nmae": "x"}}, version, strict=True)


def test_manifests_agree_with_the_server_and_each_other():
    (container,) = POD["spec"]["containers"]
    variables = {each["name"]: each["value"] for each in container["env"]}
    variables |= {name: "key" for name in MANIFESTS["Secret"]["stringData"] if name.startswith("LORAKEET_")}
    settings = Settings(**{name.removeprefix("LORAKEET_").lower(): value for name, value in variables.items()})
    pool = MANIFESTS["InferencePool"]["spec"]
    assert settings.port == container["ports"][0]["containerPort"] == pool["targetPorts"][0]["number"]
    assert POD["metadata"]["labels"] == MANIFESTS["Service"]["spec"]["selector"] == pool["selector"]["matchLabels"]
    assert container["envFrom"][0]["secretRef"]["name"] == MANIFESTS["Secret"]["metadata"]["name"]
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert POD["spec"]["terminationGracePeriodSeconds"] > pause + settings.drain_timeout


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return small_base("gpt2", tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def ray_cluster():
    """Its address, and the environment for joining it."""
    environment = os.environ | {"LORAKEET_ADMIN_KEY": "admin-key"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", RAY_PROGRAM], env=environment, **pipes) as process:
        try:
            yield json.loads(process.stdout.readline())
        finally:
            process.communicate(timeout=60)


@contextmanager
def running_config(ray_cluster, model, folder):
    """deploy/serve.yaml, changed only to fit this machine and to scale sooner."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    config = yaml.safe_load((DEPLOY / "serve.yaml").read_text())
    config["http_options"] |= {"host": "127.0.0.1", "port": port}
    (application,) = config["applications"]
    application["args"] |= {"model": str(model), "store": str(folder / "store"), "device": "cpu", "threads": 1}
    replica = application["deployments"][0]
    replica["ray_actor_options"] = {"num_cpus": 0}
    replica["autoscaling_config"] |= {"max_replicas": 2, "target_ongoing_requests": 2, "upscale_delay_s": 0}
    replica["autoscaling_config"] |= {"metrics_interval_s": 0.5, "look_back_period_s": 1}
    (folder / "serve.yaml").write_text(yaml.safe_dump(config))

    address, variables = ray_cluster
    command = [Path(sys.executable).with_name("serve"), "run", "--non-blocking", "--address", address, "serve.yaml"]
    subprocess.run(command, cwd=folder, env=os.environ | variables, check=True, timeout=START_SECONDS)

    def healthy():
        with suppress(httpx.ConnectError):
            return http.get("/health").status_code == 200

    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as http:
        wait_until(healthy, START_SECONDS)
        yield Server(str(http.base_url), http, None, None)


def test_the_serve_config_serves_and_scales_up(ray_cluster, base, tmp_path):
    oracle = make_peft(base.model, tmp_path / "adapter")
    with running_config(ray_cluster, base.folder, tmp_path) as server, ExitStack() as stack:
        assert upload(server.http, "a", tmp_path / "adapter").status_code == 401
        server.http.headers["Authorization"] = "Bearer admin-key"
        assert upload(server.http, "a", tmp_path / "adapter").status_code == 201
        assert served_logprobs(server, "a") == expected_logprobs(oracle)
        assert server.events(prompt=PROMPT, adapter="a", max_tokens=20)[-1]["adapter"].startswith("a@")

        def replicas():
            return sum(name.startswith("lorakeet_requests_running") for name in server.metrics())

        assert replicas() == 1
        for _ in range(6):  # requests that stay open, and use no CPU
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.http.base_url.port)))
            connection.sendall(b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        wait_until(lambda: replicas() == 2, START_SECONDS)


def test_ray_address_joins_a_cluster_and_takes_only_its_own_replicas_away(ray_cluster, base):
    def engines():
        found = set()
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                found |= {process.pid} if "lorakeet.engine.process" in process.cmdline() else set()
        return found

    address, variables = ray_cluster
    before = engines()
    with running_server(base.folder, "--replicas", 1, "--ray-address", address, env=variables) as server:
        assert len(engines() - before) == 1
        assert len(server.generate(prompt=PROMPT, max_tokens=3, ignore_eos=True)["token_ids"]) == 3
        for path in ("/health", "/metrics"):  # with no key, on loopback
            assert server.http.get(path, headers={"Host": "example.com"}).status_code == 403
        server.process.terminate()
        assert server.process.wait(60) == 0
    wait_until(lambda: engines() == before)
