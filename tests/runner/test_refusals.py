"""When one model of a matrix is refused, the cells of the other models still run."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

import bench


def absent(folder):
    shutil.rmtree(folder)


def without_a_tokenizer(folder):
    for file in folder.glob("tokenizer*"):
        file.unlink()


def without_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    weights.pop(next(name for name in weights if "down_proj" in name))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def setting(**values):
    def spoil(folder):
        (folder / "config.json").write_text(json.dumps({**json.loads((folder / "config.json").read_text()), **values}))

    return spoil


def beside_an_adapter(folder):
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(folder)}))


MISCONFIGURED = [setting(hidden_act="none such"), setting(hidden_size="wide"), setting(quantization_config="4bit")]


def config(world, folder, spoil):
    spoil(shutil.copytree(world.model, folder / "spoilt"))
    settings = {**world.settings(), "models": [str(folder / "spoilt"), str(world.model)], "defenses": "none"}
    del settings["model"]
    (folder / "matrix.yaml").write_text(json.dumps({**settings, "attacks": "untrained"}))
    return folder / "matrix.yaml"


@pytest.mark.parametrize("spoil", [absent, without_a_tokenizer, without_a_weight, beside_an_adapter, *MISCONFIGURED])
def test_the_other_model_runs_and_the_status_is_2(spoil, world, command, tmp_path):
    status, out, err = command("run", "--config", config(world, tmp_path, spoil), "--json", "--wandb", "off")
    done = [record["model"] for record in json.loads(out) if record["status"] == "ok"]
    assert (status, done, "spoilt" in out + err) == (2, ["victim"], True)


def test_the_error_holds_the_records(world, tmp_path):
    with pytest.raises(bench.InputError, match="spoilt") as refused:
        bench.run(config=config(world, tmp_path, absent), out=tmp_path)
    assert [record.id for record in refused.value.records] == bench.Store(tmp_path).ids() != []


def test_a_mistake_in_the_settings_still_stops_everything(world, tmp_path):
    with pytest.raises(bench.InputError, match="Did you mean"):
        bench.run(attacks="untraind", config=config(world, tmp_path, lambda _: None), out=tmp_path)
    assert not bench.Store(tmp_path).ids()
