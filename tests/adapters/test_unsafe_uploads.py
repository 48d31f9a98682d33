"""A hostile or broken upload gets a 4xx. Nothing outside the store is touched, and no code is run."""

import gzip
import io
import json
import os
import stat
import tarfile
import zipfile

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load, save

from lorakeet.adapters.convert import convert
from lorakeet.adapters.peft_config import PeftConfig
from lorakeet.adapters.resolve import resolve
from lorakeet.checkpoint import pickles
from lorakeet.errors import InvalidInputError, TooLargeError
from lorakeet.messages import AdapterPart
from support.adapters import expected_logprobs, served_logprobs, upload

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
quick = settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture(scope="module")
def files(plain):
    return {name: (plain[0][0] / name).read_bytes() for name in (CONFIG, WEIGHTS)}


@pytest.fixture
def refused(server, plain):
    """Posts one file, and checks the refusal and that the adapter of that name is unharmed."""
    upload(server.http, "victim", plain[0][0])

    def post(name, content, status, reason):
        response = server.http.post("/adapters/victim", files={"files": (name, content)})
        assert (response.status_code, reason in response.json()["error"]["message"]) == (status, True), response.text

    yield post
    assert served_logprobs(server, "victim") == expected_logprobs(plain[0][1])


def zipped(files, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(files, *more):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, content in files.items():
            archive.addfile(member(name, size=len(content)), io.BytesIO(content))
        for info in more:
            archive.addfile(info)
    return buffer.getvalue()


def member(name, **fields):
    info = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(info, field, value)
    return info


def packed(content):
    return gzip.compress(content, 1, mtime=0)


def test_names_that_lead_outside(refused, files, tmp_path):
    for name in (f"{tmp_path}/escaped.pt", "../" * 12 + f"{tmp_path}/escaped.pt", "a/../../escaped.pt"):
        refused("a.zip", zipped(files | {name: b"x"}), 400, "outside its folder")
        refused("a.tar.gz", packed(tarred(files | {name: b"x"})), 400, "outside its folder")
        refused(name, b"x", 400, "outside its folder")
    assert not list(tmp_path.iterdir())


def test_links_and_devices(refused, files, plain):
    config, target = {CONFIG: files[CONFIG]}, str(plain[0][0] / WEIGHTS)
    for kind in (tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE, tarfile.CHRTYPE):
        refused("a.tar", tarred(config, member(WEIGHTS, type=kind, linkname=target)), 400, "a link or a special file")
    link = zipfile.ZipInfo(WEIGHTS)
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    refused("a.zip", zipped(config | {link: target}), 400, "a link or a special file")


def test_archives_that_unpack_without_end(refused, files):
    zeros = bytes(17 << 20)
    refused("a.zip", zipped(files | {"optimizer.pt": zeros}), 413, "more than 16,777,216 bytes")
    refused("a.tar.gz", packed(tarred(files | {"README": zeros})), 413, "more than 16,777,216 bytes")
    refused("a.tar.gz", packed(tarred(files) + zeros), 413, "list of files")
    refused("a.tar.gz", packed(tarred({}, member("a", pax_headers={"comment": "x" * (9 << 20)}))), 413, "list of files")
    refused("a.zip", zipped({str(index): b"" for index in range(2001)}), 413, "2,000 files")
    refused("a.zip", zipped(files, zipfile.ZIP_BZIP2), 400, "only deflate")
    refused("a.zip", zipped({"inner.zip": zipped(files)}), 400, "no adapter among")


def test_a_bit_that_flipped_in_a_tar_gz(refused, files):
    content = bytearray(gzip.compress(tarred(files), 0))
    content[len(content) // 2] ^= 1
    refused("a.tar.gz", bytes(content), 400, "CRC")


def test_an_upload_over_the_limit(refused, server):
    refused("model.pt", bytes(17 << 20), 413, "16,777,216 bytes")
    head = b'--x\r\nContent-Disposition: form-data; name="files"; filename="a.pt"\r\n\r\n'
    unannounced = iter([head, *[bytes(1 << 20)] * 17])
    headers = {"content-type": "multipart/form-data; boundary=x"}
    assert server.http.post("/adapters/victim", content=unannounced, headers=headers).status_code == 413


def saved(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def test_a_pickle_runs_no_code(refused, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    refused("model.pt", saved({"lm_head.lora_a": Payload()}), 400, "mkdir, which is not a tensor")
    assert not (tmp_path / "ran").exists()


def test_a_pickle_that_holds_more_than_tensors(refused):
    refused("model.pt", saved({"model": {}, "epoch": 3}), 400, "entry 'model' is not a plain tensor")


def test_a_small_pickle_of_a_huge_tensor(refused):
    refused("model.pt", saved({"lm_head.lora_a": torch.ones(1).expand(1 << 20, 1 << 20)}), 413, "unpack to more than")


def test_a_pickle_that_asks_for_much_memory(refused):
    class Hog:
        def __reduce__(self):
            return bytearray, (3 << 30,)

    refused("model.pt", saved({"lm_head.lora_a": Hog()}), 400, "too much memory")


def test_a_pickle_that_takes_too_long(tmp_path, monkeypatch):
    """A pipe that nobody writes to stands in for a pickle that never ends."""
    monkeypatch.setattr(pickles, "SECONDS", 1)
    os.mkfifo(tmp_path / "endless.pt")
    with pytest.raises(InvalidInputError, match="more than 1 seconds"):
        pickles.convert_pickle(tmp_path / "endless.pt", tmp_path / "target")
    assert [path.name for path in tmp_path.iterdir()] == ["endless.pt"]


def test_a_pattern_that_backtracks(refused, files):
    config = json.loads(files[CONFIG]) | {"rank_pattern": {"(.*)*(.*)*!": 8}}
    refused("a.zip", zipped(files | {CONFIG: json.dumps(config)}), 400, "too long to match")


def mutations(span):
    """Edits of a file within `span` bytes of its start or its end, where formats keep their structure."""
    edit = st.tuples(st.integers(-span, span), st.integers(0, 4), st.binary(max_size=4))
    return st.lists(edit, min_size=1, max_size=3)


def mutated(content, edits):
    content = bytearray(content)
    for place, length, replacement in edits:
        start = place % len(content)
        # Most edits keep the length, or none would get past the first check.
        content[start : start + (len(replacement) if length else 1)] = replacement
    return bytes(content)


def convert_or_refuse(source, base):
    """Whatever is accepted can be resolved. Any other exception would be a 500."""
    try:
        converted = convert(source, source.with_name("stored"), base.checkpoint)
    except (InvalidInputError, TooLargeError) as refusal:
        refusal.message.encode()
        return None
    assert resolve((AdapterPart(converted.version, str(converted.path)),), base.checkpoint).updates
    return converted.version


def folder_of(tmp_path, files):
    (tmp_path / "adapter").mkdir(exist_ok=True)
    for name, content in files.items():
        (tmp_path / "adapter" / name).write_bytes(content)
    return tmp_path / "adapter"


@quick
@given(edits=mutations(2000))
def test_damaged_safetensors(base, files, tmp_path, edits):
    convert_or_refuse(folder_of(tmp_path, files | {WEIGHTS: mutated(files[WEIGHTS], edits)}), base)


@settings(quick, max_examples=400)
@given(edits=mutations(250), kind=st.sampled_from(["a.zip", "a.tar.gz"]))
def test_a_damaged_archive_is_refused_or_intact(base, files, plain, version_of, tmp_path, edits, kind):
    stamped = {zipfile.ZipInfo(name): content for name, content in files.items()}
    (tmp_path / kind).write_bytes(mutated(zipped(stamped) if kind == "a.zip" else packed(tarred(files)), edits))
    assert convert_or_refuse(tmp_path / kind, base) in (None, version_of(plain[0][0]))


words = st.sampled_from(["c_attn", "wte", "lm_head", "all", "\ud800", ""]) | st.text(max_size=5)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | words | st.just(10**400)
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(words, inner), max_leaves=4)


@quick
@given(fields=st.dictionaries(st.sampled_from(PeftConfig.__struct_fields__) | words, values, min_size=1, max_size=2))
def test_any_config(base, files, tmp_path, fields):
    config = json.dumps(json.loads(files[CONFIG]) | fields).encode()
    convert_or_refuse(folder_of(tmp_path, files | {CONFIG: config}), base)


@quick
@given(data=st.data())
def test_any_tensors(base, files, tmp_path, data):
    modules = st.sampled_from(["wte", "lm_head", "h.0.ln_1", "h.0.mlp.c_fc", "h.1.attn.c_proj"])
    endings = [
        "lora_A.weight",
        "lora_B.weight",
        "lora_B.bias",
        "lora_embedding_A",
        "lora_embedding_B",
        "weight",
        "bias",
    ]
    endings += ["lora_magnitude_vector", "base_layer.weight", "token_adapter.trainable_tokens_delta"]
    keys = st.tuples(modules, st.sampled_from(endings)).map(".".join)
    shapes = st.lists(st.sampled_from([48, 8, 520, 192, 0]), max_size=2)
    tensors = {key: torch.ones(shape) for key, shape in data.draw(st.dictionaries(keys, shapes, max_size=3)).items()}
    convert_or_refuse(folder_of(tmp_path, files | {WEIGHTS: save(load(files[WEIGHTS]) | tensors)}), base)


@quick
@given(edits=mutations(260))
def test_any_multipart_body(server, files, edits):
    parts = [b'name="alpha"\r\n\r\n'] + [f'name="files"; filename="{n}"\r\n\r\n'.encode() + files[n] for n in files]
    body = b"".join(b"--x\r\nContent-Disposition: form-data; " + part + b"\r\n" for part in parts) + b"--x--\r\n"
    headers = {"content-type": "multipart/form-data; boundary=x"}
    response = server.http.post("/adapters/fuzzed", content=mutated(body, edits), headers=headers)
    assert response.status_code in (201, 400), response.text
