"""A real S3-compatible server on loopback: SeaweedFS, from conda-forge."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import s3fs

from support.server import wait_until

BUCKET = "lorakeet"
KEY, SECRET = "test-key", "test-secret"
START_SECONDS = 120


class Seaweed:
    """The S3 gateway is a process of its own, so that a test can stop it and start it again with the data intact."""

    def __init__(self, folder):
        self._folder = Path(folder)
        names = ["s3", *(f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc"))]
        self._ports = dict(zip([*names, "s3.grpc"], _free_ports(len(names) + 1), strict=True))
        self.endpoint = f"http://127.0.0.1:{self._ports['s3']}"
        # All that a client needs, so that it looks nowhere else for an address or credentials.
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        self.storage = self.gateway = None

    def start_storage(self):
        ports = [f"-{name}={port}" for name, port in self._ports.items() if not name.startswith("s3")]
        options = ["-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=256", "-volume.max=32"]
        sockets = f"-filer.localSocket={self._folder}/filer.sock"
        self.storage = self._run("server", "-ip=127.0.0.1", f"-dir={self._folder}", "-filer", sockets, *ports, *options)
        self._wait_for(self.storage, "filer.port.grpc")

    def start_gateway(self):
        identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (self._folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self.gateway = self._run(
            *("s3", f"-filer=127.0.0.1:{self._ports['filer.port']}.{self._ports['filer.port.grpc']}"),
            *(f"-port={self._ports['s3']}", f"-port.grpc={self._ports['s3.grpc']}", "-port.iceberg=0"),
            *(f"-config={self._folder}/s3.json", f"-localSocket={self._folder}/s3.sock"),
        )
        self._wait_for(self.gateway, "s3")

    def stop_gateway(self):
        _kill(self.gateway)

    def filesystem(self):
        return s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=self.endpoint, use_listings_cache=False)

    def _run(self, command, *options):
        weed = shutil.which("weed") or Path(__file__).parents[2] / ".venv/seaweedfs/bin/weed"
        assert Path(weed).exists(), "Install SeaweedFS: micromamba create -p .venv/seaweedfs -c conda-forge seaweedfs"
        with (self._folder / "log").open("a") as log:
            return subprocess.Popen(
                [weed, "-logtostderr", command, "-ip.bind=127.0.0.1", *options],
                cwd=self._folder,
                env={"HOME": str(self._folder), "TMPDIR": str(self._folder)},
                stdout=log,
                stderr=log,
            )

    def _wait_for(self, process, port):
        def listens():
            assert process.poll() is None, (self._folder / "log").read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self._ports[port])) == 0

        wait_until(listens, START_SECONDS)


@contextlib.contextmanager
def running_s3():
    """Yields a Seaweed with the empty bucket BUCKET. Meanwhile its `environment` is this process's too."""
    with tempfile.TemporaryDirectory() as folder:
        seaweed = Seaweed(folder)
        try:
            with mock.patch.dict(os.environ, seaweed.environment):
                seaweed.start_storage()
                seaweed.start_gateway()
                seaweed.filesystem().mkdir(BUCKET)
                wait_until(lambda: _takes_writes(seaweed.filesystem()), START_SECONDS)
                yield seaweed
        finally:
            _kill(seaweed.gateway)
            _kill(seaweed.storage)


def _takes_writes(filesystem):
    try:
        filesystem.pipe(f"{BUCKET}/probe", b"probe")
    except OSError:  # the volume server has not joined yet
        return False
    filesystem.rm_file(f"{BUCKET}/probe")
    return True


def _kill(process):
    if process:
        process.kill()
        process.wait()


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
