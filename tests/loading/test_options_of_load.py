"""transformers' own options, and the choice of a model's class."""

import json
import shutil

import checkpoints
import huggingface_hub
import pytest
import torch
from published import loaded, saved
from safetensors.torch import load_file

REMOTE = """
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM, PreTrainedModel

class Config(DeepseekV3Config):
    model_type = "kimi_k2"

class Model(DeepseekV3ForCausalLM):
    config_class = Config

class Older(PreTrainedModel):
    config_class = Config
"""


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("options"), "deepseek_v3", 0).folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def kimi(folder, monkeypatch):
    """Its type is its own, and it comes with code."""
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it has prompted"))
    modules = str(folder.with_name("modules"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)
    monkeypatch.syspath_prepend(modules)
    (folder / "remote.py").write_text(REMOTE)
    classes = {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"}
    change_config(folder, model_type="kimi_k2", auto_map=classes)
    return folder


def test_remote_code_runs_only_if_it_is_trusted(kimi):
    with loaded(kimi) as shards:
        assert type(shards.model).__name__ == "DeepseekV3ForCausalLM"
        right = shards.whole_state_dict()
    change_config(kimi, architectures=["Model"])
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        loaded(kimi)
    with loaded(kimi, trust_remote_code=True) as shards:
        assert type(shards.model).__name__ == "Model"
        torch.testing.assert_close(shards.whole_state_dict(), right)


def test_remote_code_that_cannot_be_sharded_gives_way_to_transformers_own(kimi):
    classes = {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Older"}
    change_config(kimi, auto_map=classes)
    with pytest.warns(match="Older, which has no experts"):
        shards = loaded(kimi, trust_remote_code=True)
    with shards:
        assert type(shards.model).__name__ == "DeepseekV3ForCausalLM"


def test_options_reach_the_config_and_the_model(folder):
    with loaded(folder, attn_implementation="eager", rms_norm_eps=0.5) as shards:
        assert shards.model.config._attn_implementation == "eager"
        assert shards.model.model.norm.variance_epsilon == 0.5
    with pytest.raises(TypeError, match="attention_kind"):
        loaded(folder, attention_kind="eager")
    with pytest.raises(ValueError, match="device_map; pass device"):
        loaded(folder, device_map="auto")


def test_a_key_mapping_renames_experts_and_all_else(original, tmp_path):
    tensors = {}
    for path in original.glob("*.safetensors"):
        tensors |= {key.replace("layers", "blocks"): t for key, t in load_file(path).items()}
    config = json.loads((original / "config.json").read_text())
    renamed = checkpoints.write(tmp_path / "renamed", config, tensors)
    with loaded(original) as right, loaded(renamed, key_mapping={"blocks": "layers"}) as got:
        torch.testing.assert_close(got.whole_state_dict(), right.whole_state_dict())


def test_the_hub_gives_one_revision_and_only_the_listed_weights(original, tmp_path, monkeypatch):
    repository = shutil.copytree(original, tmp_path / "repository/inner").parent
    (repository / "inner/model-again.safetensors").touch()
    snapshot, asked = tmp_path / "c0ffee", []

    def download(name, allow_patterns, **options):
        asked.append((name, options))
        for path in (path for pattern in allow_patterns for path in repository.glob(pattern)):
            (snapshot / "inner").mkdir(parents=True, exist_ok=True)
            shutil.copy(path, snapshot / path.relative_to(repository))
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    loaded("some/model", revision="next", subfolder="inner", local_files_only=True).buffer.close()
    options = [{"revision": each, "local_files_only": True} for each in ("next", "c0ffee")]
    assert asked == [("some/model", each) for each in options]
    assert not (snapshot / "inner/model-again.safetensors").exists()
