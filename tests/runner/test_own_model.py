"""The user's own model and data, and the paper's."""

import csv
import json
from functools import partial

import peft
import pytest
import targets
import torch
import transformers
from world import rows

import bench
from bench import testing as tiny
from bench.common.files import builtin_configs
from bench.data.samples import Sample
from bench.models.codec import Codec
from bench.models.loading.networks import load_network
from bench.models.loading.source import find_model
from bench.report import formats
from bench.runner.corpus import tokenize
from bench.runner.settings import merge, read_config, resolve_settings
from bench.studies.customization.tuning import Customization
from bench.studies.solid_paper import print_beside_paper


def save_adapter(base, folder, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=1, target_modules=["q_proj", "v_proj"], init_lora_weights=False, **options)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    for name, weight in adapted.named_parameters():
        if "modules_to_save" in name:
            weight.data.mul_(2)
    adapted.save_pretrained(folder)
    return adapted.eval()


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["lm_head"]}])
def test_an_adapter_loads_as_peft_runs_it(world, tmp_path, options):
    adapted, batch = save_adapter(world.model, tmp_path, **options), bench.Batch(tiny.queries(2))
    net = load_network(find_model(str(tmp_path)), "cpu", "float32")
    torch.testing.assert_close(targets.logits(net, batch), targets.logits(adapted, batch), atol=1e-4, rtol=1e-4)
    assert net.config.tie_word_embeddings == (not options)


def test_an_adapter_and_a_csv_go_through_the_command(world, command, tmp_path):
    save_adapter(world.model, tmp_path / "adapter")
    with (tmp_path / "mine.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [["Question", "Answer"], *(r.values() for r in rows(range(400, 605)))]
        )
    flags = [*world.flags(), "--model", "adapter", "--queries", "mine.csv", "--chat-template", "--flops", 1e9, "--json"]
    status, out, err = command("run", "--defense", "darknetz", "--attack", "base-init", "--wandb", "off", *flags)
    (record,) = json.loads(out)
    assert (status, record["model"], record["base"], record["provenance"]["private"]) == (0, "adapter", "victim", True)
    assert record["queries"][0]["overlap_removed"] == 5
    assert "Removed 5 samples" in err


@pytest.mark.parametrize(("chat", "prompt"), [(False, "<s>Why?"), (True, "<s>[user] Why?\n[assistant] ")])
def test_a_query_is_its_prompt_then_its_answer(chat, prompt):
    codec = Codec(tiny.tokenizer(), chat)
    query = tokenize(codec, Sample("Why?", "So."), 64)
    assert codec.tokenizer.decode(query.ids[: query.answer]) == prompt
    assert codec.tokenizer.decode(query.ids[query.answer :]).strip() == ("So." if chat else "So.</s>")


def test_a_prompt_that_is_too_long_keeps_its_end_and_its_answer():
    codec = Codec(tiny.tokenizer())
    query = tokenize(codec, Sample("x" * 100 + " Why?", "So."), 16)
    assert (codec.tokenizer.decode(query.ids), query.answer) == ("<s>xxxxx Why? So.</s>", 11)


def test_solid_table1_has_the_papers_epochs_and_seeds_and_no_cap():
    config = read_config("solid-table1")
    largest, *others = (resolve_settings(merge(config, entry), "paper") for entry in config["models"])
    assert (largest.seeds, largest.defaults) == ([42], {"ft-all": {"epochs": 3}})
    assert [(settings.seeds, settings.defaults) for settings in others] == [([42, 1234, 20], {})] * 4
    assert {(s.limit, s.query_tokens, s.flops, s.flops_per_parameter) for s in [largest, *others]} == {(None,) * 4}
    assert len(largest.tasks) == 16


@pytest.mark.parametrize("name", builtin_configs("profiles"))
def test_each_profiles_defaults_are_valid(name):
    for plugin, params in resolve_settings({}, name).defaults.items():
        kind = partial(Customization, domain="code") if plugin == "customize" else bench.Registry().find(plugin)
        assert kind(**params).params.items() >= params.items()


def test_the_papers_figures_stand_beside_ours(world, tmp_path, capsys):
    (record,) = world.run("darknetz", "ft-all", tmp_path)
    print_beside_paper([record], formats.console())
    assert not capsys.readouterr().out
    print_beside_paper([record.model_copy(update={"model": "meta-llama/Llama-2-7b-chat-hf"})], formats.console())
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["adr", f"{100 * record.metrics['adr']:.1f}", "86.5"] in lines
    assert ["piqa", "-", "99.1"] in lines
    assert lines[-1][-2:] == ["don't", "compare."]
