"""Files as people really have them give the same version as clean ones."""

import json
import shutil
import tarfile
import zipfile

import pytest
import torch
from safetensors.torch import load_file, save_file

from lorakeet.adapters.convert import convert
from lorakeet.errors import InvalidInputError
from support.adapters import edited, make_labml, make_peft, upload

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture
def trainer_output(plain, tmp_path):
    """The final adapter among a Trainer's state, with an earlier checkpoint below it."""
    folder = shutil.copytree(plain[0][0], tmp_path / "run 1")
    shutil.copytree(plain[1][0], folder / "checkpoint-10")
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin", "adapter_model.bin"):
        (folder / name).write_bytes(b"\x80\x02 never read")
    for name in ("trainer_state.json", "tokenizer.json", ".DS_Store", f"._{CONFIG}"):
        (folder / name).write_text("{}")
    return folder


def test_a_trainer_folder(plain, version_of, trainer_output, server):
    assert version_of(trainer_output) == version_of(plain[0][0])
    assert upload(server.http, "trainer", trainer_output).json()["version"] == version_of(plain[0][0])


def test_a_folder_as_a_browser_sends_it(plain, version_of, trainer_output, server):
    paths = [path for path in trainer_output.rglob("*") if path.is_file()]
    files = [("files", (str(path.relative_to(trainer_output.parent)), path.read_bytes())) for path in paths]
    response = server.http.post("/adapters/browser", files=files, data={"alpha": ""})
    assert response.json()["version"] == version_of(plain[0][0])


@pytest.mark.parametrize("kind", ["zip", "gztar", "tar"])
@pytest.mark.parametrize("top_folder", [True, False])
def test_archives(plain, version_of, trainer_output, tmp_path, kind, top_folder):
    (trainer_output / "__MACOSX").mkdir()
    (trainer_output / "__MACOSX" / CONFIG).write_bytes(b"\x00\x05\x16\x07")
    root, inside = (tmp_path, trainer_output.name) if top_folder else (trainer_output, ".")
    archive = tmp_path / shutil.make_archive(tmp_path / "packed", kind, root, inside)
    assert version_of(archive) == version_of(plain[0][0])


def test_a_zip_with_backslashes(plain, version_of, tmp_path):
    with zipfile.ZipFile(tmp_path / "WINDOWS.ZIP", "w") as archive:
        for name in (CONFIG, WEIGHTS):
            archive.write(plain[0][0] / name, f"bard\\{name}")
    assert version_of(tmp_path / "WINDOWS.ZIP") == version_of(plain[0][0])


def test_an_archive_larger_than_the_allowance_for_its_index(base, version_of, tmp_path):
    make_peft(base.model, tmp_path / "adapter")
    mask = {"transformer.h.0.attn.bias": torch.rand(3 << 20)}
    folder = edited(tmp_path / "adapter", tmp_path / "large", lambda tensors: tensors | mask)
    with tarfile.open(tmp_path / "large.tgz", "w:gz", compresslevel=1) as archive:
        archive.add(folder / WEIGHTS, "first.bin")
        archive.add(folder / WEIGHTS, "optimizer.pt")
        archive.add(folder, "adapter")
    assert version_of(tmp_path / "large.tgz") == version_of(tmp_path / "adapter")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(plain, version_of, tmp_path, encoding):
    folder = edited(plain[0][0], tmp_path / "adapter", base_model_name_or_path="C:\\Users\\Zoë\\gpt2")
    text = json.dumps(json.loads((folder / CONFIG).read_text()), indent=2, ensure_ascii=False)
    (folder / CONFIG).write_text(text, encoding, newline="\r\n")
    assert version_of(folder) == version_of(plain[0][0])


def test_fields_that_change_nothing(plain, version_of, tmp_path):
    fields = {"new_switch": False, "new_options": {}, "new_list": [], "fan_in_fan_out": False, "lora_dropout": 0.3}
    assert version_of(edited(plain[0][0], tmp_path / "adapter", r=8.0, **fields)) == version_of(plain[0][0])


def test_a_file_of_peft_0_3(base, version_of, tmp_path):
    """A pickle with no `base_layer` level and with the attention masks, and a config with few fields."""
    make_peft(base.model, tmp_path / "new", lora_alpha=8, bias="all")
    tensors = {key.replace(".base_layer", ""): value for key, value in load_file(tmp_path / "new" / WEIGHTS).items()}
    tensors["base_model.model.transformer.h.0.attn.bias"] = torch.ones(1, 1, 4, 4, dtype=torch.bool)
    tensors["base_model.model.transformer.h.0.attn.masked_bias"] = torch.tensor(-1e4)
    (tmp_path / "old").mkdir()
    torch.save(tensors, tmp_path / "old" / "adapter_model.bin", _use_new_zipfile_serialization=False)
    config = {"peft_type": "LORA", "bias": "all", "enable_lora": None, "merge_weights": False}
    (tmp_path / "old" / CONFIG).write_text(json.dumps(config))
    assert version_of(tmp_path / "old") == version_of(tmp_path / "new")


def test_a_bfloat16_pickle(base, version_of, tmp_path):
    for safetensors in (True, False):
        make_peft(base.model, tmp_path / str(safetensors), dtype=torch.bfloat16, safetensors=safetensors)
    assert (tmp_path / "False" / "adapter_model.bin").exists()
    assert version_of(tmp_path / "False") == version_of(tmp_path / "True")


def test_keys_without_their_prefix(plain, version_of, tmp_path):
    def bare(tensors):
        return {key.removeprefix("base_model.model."): value for key, value in tensors.items()}

    assert version_of(edited(plain[0][0], tmp_path / "adapter", bare)) == version_of(plain[0][0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_copies_of_the_base_are_not_stored(base, tmp_path, dtype):
    make_peft(base.model, tmp_path / "adapter", target_modules=["lm_head"], r=1, dtype=dtype)
    assert any("base_layer" in key for key in load_file(tmp_path / "adapter" / WEIGHTS))
    converted = convert(tmp_path / "adapter", tmp_path / "stored", base.checkpoint)
    assert set(load_file(converted.path)) == {"lm_head.down", "lm_head.up"}


def test_a_labml_file_from_a_wrapped_model(base, version_of, tmp_path):
    state = make_labml(base.model, tmp_path / "model.pt", full=True).model.state_dict()
    save_file(state, tmp_path / "bare.safetensors")
    save_file({f"module._orig_mod.{key}": value for key, value in state.items()}, tmp_path / "wrapped.safetensors")
    assert version_of(tmp_path / "wrapped.safetensors") == version_of(tmp_path / "bare.safetensors")
    assert version_of(tmp_path / "bare.safetensors", alpha=8) == version_of(tmp_path / "bare.safetensors")
    assert version_of(tmp_path / "bare.safetensors", alpha=9) != version_of(tmp_path / "bare.safetensors")


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda folder: (folder / CONFIG).unlink(), "There is no adapter_config.json"),
        (lambda folder: (folder / WEIGHTS).unlink(), "comes without adapter_model.safetensors"),
        (lambda folder: [(folder / name).unlink() for name in (CONFIG, WEIGHTS)], "no adapter among the files"),
        (lambda folder: (folder / CONFIG).write_text("{'r': 8}"), "adapter_config.json is not valid.*line 1"),
        (lambda folder: (folder / CONFIG).write_text("[" * 100_000), "adapter_config.json is not valid"),
        (lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-9]), "header promises"),
        (lambda folder: (folder / WEIGHTS).write_bytes(b""), "not a whole safetensors file"),
        (lambda folder: (folder / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
    ],
)
def test_incomplete_files(plain, version_of, tmp_path, spoil, reason):
    spoil(shutil.copytree(plain[0][0], tmp_path / "adapter"))
    with pytest.raises(InvalidInputError, match=reason):
        version_of(tmp_path / "adapter")


def test_no_guess_between_two_checkpoints(plain, version_of, tmp_path):
    for step, (folder, _) in enumerate(plain[:2]):
        shutil.copytree(folder, tmp_path / "run" / f"checkpoint-{step}")
    with pytest.raises(InvalidInputError, match=r"more than one adapter: 'checkpoint-0.*checkpoint-1"):
        version_of(tmp_path / "run")
