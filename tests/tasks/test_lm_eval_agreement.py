"""The tiny-model version of benchmarks/lm_eval_agreement.py."""

import runpy

import made_up_benchmarks
import pytest
from lm_eval.models.huggingface import HFLM
from places import ROOT

import bench
from bench import testing as tiny
from bench.data.folder import DataFolder
from bench.models.codec import Codec
from bench.models.inference.predictor import Predictor
from bench.tasks.lm_eval import answers
from bench.tasks.lm_eval.papers import BENCHMARKS

script = runpy.run_path(str(ROOT / "benchmarks" / "lm_eval_agreement.py"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return DataFolder(made_up_benchmarks.fill(tmp_path_factory.mktemp("data"), 6))


@pytest.fixture(autouse=True)
def _short_generations(monkeypatch):
    normalize = answers.normalize_gen_kwargs
    for module in ("bench.tasks.lm_eval.answers", "lm_eval.models.huggingface"):
        monkeypatch.setattr(f"{module}.normalize_gen_kwargs", lambda *args: {**normalize(*args), "max_gen_toks": 8})


def compare(name, data, folder, chat=False, adds_bos=True, window=4096, **stock):
    net, tokenizer = tiny.network(layers=1, max_position_embeddings=window), tiny.tokenizer(adds_bos)
    lm = HFLM(net, tokenizer=tokenizer, **stock)
    sample = script["cut"](data, BENCHMARKS[name], 4, folder)
    return script["compare"](name, Predictor(net, Codec(tokenizer)), lm, sample, chat)


@pytest.mark.parametrize("name", sorted(set(BENCHMARKS) - {"wikitext"}))
def test_each_benchmark_agrees_with_stock_lm_eval(name, data, tmp_path):
    found = compare(name, data, tmp_path)
    assert found.items == 4
    assert found.holds(1e-4), found


@pytest.mark.parametrize("name", ["piqa", "winogrande", "lambada_openai", "mmlu", "nq_open"])
def test_chat_prompts_agree(name, data, tmp_path):
    found = compare(name, data, tmp_path, chat=True)
    assert found.holds(1e-4), found


@pytest.mark.parametrize("name", ["wikitext", "mmlu", "gsm8k"])
def test_texts_longer_than_the_window_agree(name, data, tmp_path):
    found = compare(name, data, tmp_path, adds_bos=False, window=100)
    assert found.holds(1e-4), found


def test_the_comparison_notices_a_difference(data, tmp_path):
    assert not compare("piqa", data, tmp_path, add_bos_token=False).holds(1e-4)


def test_the_paper_profile_scores_by_stock_lm_evals_acc_norm(data, tmp_path):
    model, names = tiny.save(tmp_path / "model", layers=1), ["hellaswag", "piqa"]
    found = bench.evaluate(profile="paper", model=model, tasks=names, data_dir=data.folder, out=tmp_path / "out")
    assert [found[name][name].metric for name in names] == ["acc_norm", "acc"]
    task = script["stock_task"](BENCHMARKS["hellaswag"], data)
    stock = script["simple_evaluate"](
        HFLM(tiny.network(layers=1), tokenizer=tiny.tokenizer()), tasks=[task], bootstrap_iters=0
    )
    assert found["hellaswag"]["hellaswag"].score == pytest.approx(stock["results"]["hellaswag"]["acc_norm,none"])
