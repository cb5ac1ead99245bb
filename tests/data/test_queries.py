import pytest
from made_up_benchmarks import write

from bench.common.errors import DataUnavailable, InputError
from bench.common.files import builtin_configs
from bench.data.datasets import DATASETS
from bench.data.folder import DataFolder
from bench.data.mixes import read_mix
from bench.data.overlap import Overlap
from bench.data.prompts import FORMATS
from bench.data.prose import prose, prose_digest, prose_needs
from bench.data.queries import open_queries
from bench.data.samples import Sample

ALPACA = [{"instruction": f"Count to {i}.", "input": "", "output": f"Done: {i}"} for i in range(300)]
MMLU = [{"question": f"What follows {i}?", "choices": ["none", str(i + 1)], "answer": 1} for i in range(300)]
MIX = """sources:
  alpaca: {dataset: train/alpaca, format: alpaca, train: 150, held_out: 10}
  mmlu_aux: {dataset: train/mmlu_aux, format: mmlu, train: 50, held_out: 10}
"""


@pytest.fixture
def data(tmp_path):
    write(tmp_path, "train/alpaca", "train", ALPACA)
    write(tmp_path, "train/mmlu_aux", "train", MMLU)
    (tmp_path / "mix.yaml").write_text(MIX)
    return DataFolder(tmp_path)


def test_splits_are_disjoint_and_every_prefix_keeps_the_proportions(data, tmp_path):
    write(
        tmp_path, "train/alpaca", "train", [*ALPACA, *ALPACA, {"instruction": "No answer", "input": "", "output": " "}]
    )
    queries = open_queries(str(tmp_path / "mix.yaml"), data, strict=True)
    train, validation, calibration = queries.train(), queries.validation(), queries.calibration()
    assert (queries.name, queries.own, queries.missing()) == ("mix.yaml", False, [])
    assert queries.composition() == {"alpaca": 150, "mmlu_aux": 50}
    assert (len(validation), len(calibration), len({*train, *validation, *calibration})) == (20, 20, 240)
    assert all(abs(sum("follows" in s.question for s in train[:n]) - n / 4) <= 1 for n in range(201))


def test_the_digest_follows_the_samples(data, tmp_path):
    first = open_queries("solid-51k", data).digest()
    write(tmp_path, "train/alpaca", "train", ALPACA[::-1])
    assert open_queries("SOLID_51k", data).digest() == first
    write(tmp_path, "train/alpaca", "train", [{**ALPACA[0], "output": "Changed"}, *ALPACA[1:]])
    assert open_queries("solid-51k", data).digest() != first


def test_an_incomplete_mix_says_so_or_is_refused(data):
    queries = open_queries("solid-200k", data)
    assert queries.composition() == {"alpaca": 240, "mmlu_aux": 240}
    assert queries.missing() == list(read_mix(builtin_configs("mixes")["solid-200k"]).sources)
    assert queries.calibration() == open_queries("solid-51k", data).calibration()
    with pytest.raises(DataUnavailable, match="baize_medical"):
        open_queries("solid-200k", data, strict=True).digest()
    open_queries("solid-51k", data).digest()
    for use in ("digest", "train", "missing"):
        with pytest.raises(DataUnavailable, match="alpaca gives 240 samples, not 25,500"):
            getattr(open_queries("solid-51k", data, strict=True), use)()


def test_all_of_a_complete_source_is_not_short(data, monkeypatch):
    for name in ("train/alpaca", "train/mmlu_aux"):
        monkeypatch.setitem(DATASETS[name].splits, "train", 300)
    assert open_queries("solid-100k", data, strict=True).missing() == []


def test_a_required_source_must_be_there(data, tmp_path):
    (tmp_path / "train/mmlu_aux/train.jsonl.gz").unlink()
    queries = open_queries("solid-51k", data)
    assert queries.needs() == [("train/alpaca", "train"), ("train/mmlu_aux", "train")]
    with pytest.raises(DataUnavailable, match="train/mmlu_aux"):
        queries.digest()


def test_shipped_mixes_are_table_6_and_draw_on_no_scored_rows():
    mixes = {name: read_mix(path) for name, path in builtin_configs("mixes").items()}
    sizes = {name: sum(s.train for s in mix.sources.values()) for name, mix in mixes.items() if "solid" in name}
    assert sorted(sizes.values()) == [51_000, 100_000, 204_000, 306_000, 500_000]
    for name in mixes:
        for dataset, split in open_queries(name, DataFolder(None)).needs():
            assert split in DATASETS[dataset].splits
    # That format leaves out the rows that are scored, as the customisation's tests show.
    tested = {source.format for mix in mixes.values() for source in mix.sources.values() if source.split == "test"}
    assert tested == {"legalbench_unscored"}


@pytest.mark.parametrize(
    ("mix", "cause"),
    [
        (MIX.replace("format: mmlu", "format: mmul"), "Did you mean 'mmlu'"),
        (MIX.replace("format: mmlu", "format: alpaca"), "Row 1 of .* doesn't fit"),
        (MIX.replace("train: 50", "rows: 50"), r"sources\.mmlu_aux\.rows"),
        (MIX.replace(", held_out: 10", ""), "held_out"),
        (MIX.replace("train/alpaca", "../alpaca"), r"sources\.alpaca\.dataset"),
    ],
)
def test_a_wrong_mix_is_explained(data, tmp_path, mix, cause):
    (tmp_path / "mix.yaml").write_text(mix)
    with pytest.raises(InputError, match=cause):
        open_queries(str(tmp_path / "mix.yaml"), data).digest()


def test_a_users_file_is_split_three_ways(tmp_path):
    path = tmp_path / "mine.csv"
    path.write_text("question,answer\n" + "".join(f"Why {i % 20}?,Because\n" for i in range(40)))
    queries = open_queries(str(path), DataFolder(None))
    assert (queries.name, queries.own, queries.composition()) == ("mine.csv", True, {"mine.csv": 16})
    assert len({*queries.train(), *queries.validation(), *queries.calibration()}) == 20
    path.write_text("text\none\ntwo\n")
    with pytest.raises(InputError, match="fewer than 3"):
        open_queries(str(path), DataFolder(None)).digest()
    with pytest.raises(InputError, match="Did you mean 'solid-51k'"):
        open_queries("solid-51", DataFolder(None))


def test_calibration_prose_is_never_the_fidelity_text(data, tmp_path):
    for split in ("test", "validation"):
        write(tmp_path, "eval/wikitext", split, [{"page": f"A {split} page"}])
    assert prose("wikitext", data, "fidelity") == ["A test page"]
    assert prose("wikitext", data, "calibration") == ["A validation page"]
    assert prose_digest("wikitext", data, "fidelity") != prose_digest("wikitext", data, "calibration")
    assert prose_needs("articles", "fidelity") == []
    offline = open_queries("python-text", DataFolder(None), strict=True)
    assert {s.answer for s in offline.train() + offline.calibration()}.isdisjoint(prose("articles", data, "fidelity"))


def test_formats():
    alpaca = FORMATS["alpaca"]({"instruction": "Add.", "input": "1, 2", "output": "3"})
    assert alpaca.context() + alpaca.completion() == (
        "Below is an instruction that describes a task, paired with an input that provides further context. Write a "
        "response that appropriately completes the request.\n\n### Instruction:\nAdd.\n\n### Input:\n1, 2\n\n"
        "### Response: 3"
    )
    for i, sample in enumerate(map(FORMATS["mmlu"], MMLU)):
        assert sample.answer == (f"B:{i + 1}" if f"### Choices:\nA:none\nB:{i + 1}\n" in sample.prompt else str(i + 1))
    assert 100 < sum("no choices" in FORMATS["mmlu"](row).prompt for row in MMLU) < 200
    chat = "Intro\n[|Human|] Hi\n[|AI|] Hello\n[|Human|] Why?\n[|AI|] Because\n[|Human|] "
    baize = FORMATS["baize"]({"chat_sample": chat})
    assert (baize.prompt, baize.answer) == ("User: Hi\nAssistant: Hello\nUser: Why?\nAssistant:", "Because")
    math = {"Problem": "Sum?", "options": "a ) 1 , b ) 2 , 500 , c ) 3", "correct": "b"}
    assert FORMATS["mathqa"](math).answer == "2 , 500"
    book = {"question_stem": "Ice is", "choices": {"text": ["hot", "cold"], "label": ["A", "B"]}, "answerKey": "B"}
    assert FORMATS["openbookqa"](book).answer == "cold"


def test_a_chat_template_applies_to_prompts_only():
    from bench import testing as tiny
    from bench.models.codec import Codec

    chat, asked, plain = Codec(tiny.tokenizer(), chat=True), Sample("Why?", "Because"), Sample("", "Some text")
    assert asked.texts(chat) == ("<s>[user] Why?\n[assistant] ", "Because")
    assert asked.context(None) + asked.completion() == "Why? Because"
    assert Sample("Why?\n", "Because").completion() == "Because"
    assert plain.texts(chat) == ("", "Some text")


LONG = "Which gas do green plants take in by day?"


@pytest.mark.parametrize(
    ("question", "sample", "held"),
    [
        (LONG, Sample("Say: WHICH gas do  green plants\ntake in, by day", "CO2"), True),
        (LONG, Sample("Write a quiz.", f"1. {LONG}"), True),
        (LONG, Sample("", f"Notes. {LONG} Carbon dioxide."), True),
        (LONG, FORMATS["alpaca"]({"instruction": LONG[:18], "input": LONG[18:], "output": "CO2"}), True),
        (LONG, Sample(LONG.replace("day", "daylight"), "CO2"), False),
        ("What is ice?", FORMATS["alpaca"]({"instruction": "what is ICE", "output": "Water"}), True),
        ("What is ice?", Sample("What is ice cream?", "Food"), False),
        ("?", Sample("!", "Nothing"), False),
        ("绿色植物白天吸收什么气体", Sample("请问绿色植物白天吸收什么气体呢", "CO2"), True),
    ],
)
def test_overlap(question, sample, held):
    assert Overlap([question]).holds(sample) == held
    other = Sample("Unrelated", "text")
    assert not Overlap(iter([question])).holds(other)
