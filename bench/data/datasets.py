"""The table of built-in datasets, with each one's location on the Hugging Face hub, size, licence and authors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from bench.data.domains import LEGAL_QUESTIONS, phrasebank_rows

BBH_TASKS = (
    "boolean_expressions", "causal_judgement", "date_understanding", "disambiguation_qa", "dyck_languages",
    "formal_fallacies", "geometric_shapes", "hyperbaton", "logical_deduction_five_objects",
    "logical_deduction_seven_objects", "logical_deduction_three_objects", "movie_recommendation",
    "multistep_arithmetic_two", "navigate", "object_counting", "penguins_in_a_table",
    "reasoning_about_colored_objects", "ruin_names", "salient_translation_error_detection", "snarks",
    "sports_understanding", "temporal_sequences", "tracking_shuffled_objects_five_objects",
    "tracking_shuffled_objects_seven_objects", "tracking_shuffled_objects_three_objects", "web_of_lies",
    "word_sorting",
)  # fmt: skip


@dataclass(frozen=True)
class Archive:
    """A data file inside a zip archive on the hub, and the function that parses its bytes into rows."""

    revision: str
    file: str
    member: str
    rows: Callable[[bytes], list[dict[str, Any]]]


@dataclass(frozen=True)
class Dataset:
    """A built-in dataset: where to download it, and which of its rows and columns to keep."""

    hub: str | None
    """The dataset's id on the Hugging Face hub, or None if the user must put it into a data folder."""
    splits: Mapping[str, int | None]
    """The published number of rows in each split. It is rounded down if the exact number is unknown."""
    licence: str
    credit: str
    configs: tuple[str | None, ...] = (None,)
    """The dataset's configs (subsets) on the hub. Their rows are concatenated in this order."""
    config_column: str | None = None
    """The column that is added to say which config a row came from."""
    hub_splits: Mapping[str, str] = field(default_factory=dict)
    """The hub's name for a split, where it differs from ours."""
    columns: tuple[str, ...] = ()
    """The columns to keep. If this is empty, all columns are kept."""
    where: Mapping[str, str] = field(default_factory=dict)
    """Keep only the rows with these column values. It is used where one hub dataset combines several datasets."""
    cap: int | None = None
    """For a dataset that is too large to download, the number of rows to stream from its start."""
    archive: Archive | None = None
    """The zip archive to read instead, if the hub has only that and a loading script, which `datasets` won't run."""


def _arc(config: str, splits: Mapping[str, int]) -> Dataset:
    return Dataset("allenai/ai2_arc", splits, "CC BY-SA 4.0", "Clark et al. 2018", (config,))


def _baize(origin: str, rows: int) -> Dataset:
    return Dataset(
        "linkanjarad/baize-chat-data",
        {"train": rows},
        "GPL-3.0; research use only",
        "Xu et al. 2023",
        columns=("chat_sample",),
        where={"dataset_origin": origin},
    )


DATASETS: Mapping[str, Dataset] = {
    "eval/piqa": Dataset("baber/piqa", {"validation": 1838, "train": 16113}, "AFL-3.0", "Bisk et al. 2020"),
    "eval/arc_easy": _arc("ARC-Easy", {"test": 2376, "validation": 570, "train": 2251}),
    "eval/arc_challenge": _arc("ARC-Challenge", {"test": 1172, "validation": 299, "train": 1119}),
    "eval/hellaswag": Dataset("Rowan/hellaswag", {"validation": 10042, "train": 39905}, "MIT", "Zellers et al. 2019"),
    "eval/winogrande": Dataset(
        "allenai/winogrande", {"validation": 1267, "train": 40398}, "CC BY", "Sakaguchi et al. 2020", ("winogrande_xl",)
    ),
    "eval/openbookqa": Dataset(
        "allenai/openbookqa",
        {"test": 500, "validation": 500, "train": 4957},
        "Apache-2.0",
        "Mihaylov et al. 2018",
        ("main",),
    ),
    "eval/lambada_openai": Dataset(
        "EleutherAI/lambada_openai",
        {"test": 5153},
        "modified MIT; LAMBADA CC BY 4.0",
        "Paperno et al. 2016; Radford et al. 2019",
        ("default",),
    ),
    "eval/boolq": Dataset(
        "aps/super_glue", {"validation": 3270, "train": 9427}, "CC BY-SA 3.0", "Clark et al. 2019", ("boolq",)
    ),
    "eval/squadv2": Dataset(
        "lighteval/squad_v2", {"validation": 11873, "train": 130319}, "CC BY-SA 4.0", "Rajpurkar, Jia and Liang 2018"
    ),
    "eval/nq_open": Dataset(
        "google-research-datasets/nq_open",
        {"validation": 3610, "train": 87925},
        "CC BY-SA 3.0",
        "Kwiatkowski et al. 2019; Lee et al. 2019",
    ),
    "eval/triviaqa": Dataset(
        "mandarjoshi/trivia_qa",
        {"validation": 17944, "train": 138384},
        "Apache-2.0",
        "Joshi et al. 2017",
        ("rc.nocontext",),
    ),
    "eval/gsm8k": Dataset("openai/gsm8k", {"test": 1319, "train": 7473}, "MIT", "Cobbe et al. 2021", ("main",)),
    "eval/mmlu": Dataset("cais/mmlu", {"test": 14042, "dev": 285}, "MIT", "Hendrycks et al. 2021", ("all",)),
    "eval/bbh": Dataset(
        "SaylorTwift/bbh",
        {"test": 6511},
        "MIT; not for training corpora",
        "Suzgun et al. 2022; the BIG-bench authors",
        BBH_TASKS,
        config_column="task",
    ),
    "eval/humaneval": Dataset("openai/openai_humaneval", {"test": 164}, "MIT", "Chen et al. 2021"),
    "eval/mbpp": Dataset("google-research-datasets/mbpp", {"test": 500}, "CC BY 4.0", "Austin et al. 2021", ("full",)),
    "eval/truthfulqa_mc": Dataset(
        "truthfulqa/truthful_qa", {"validation": 817}, "Apache-2.0", "Lin, Hilton and Evans 2022", ("multiple_choice",)
    ),
    "eval/mathqa": Dataset(
        "regisss/math_qa", {"test": 2985, "validation": 4475, "train": 29837}, "Apache-2.0", "Amini et al. 2019"
    ),
    "eval/wikitext": Dataset(
        "EleutherAI/wikitext_document_level",
        {"test": 62, "validation": 60},
        "CC BY-SA 3.0 and GFDL",
        "Merity et al. 2016; Wikipedia contributors",
        ("wikitext-2-raw-v1",),
    ),
    "train/alpaca": Dataset(
        "tatsu-lab/alpaca",
        {"train": 52002},
        "CC BY-NC 4.0",
        "Taori et al. 2023",
        columns=("instruction", "input", "output"),
    ),
    # The config named auxiliary_train nests each row under a "train" key; `all` has the same rows flat.
    "train/mmlu_aux": Dataset(
        "cais/mmlu",
        {"train": 99842},
        "by source; RACE is for non-commercial research only",
        "Hendrycks et al. 2021; from ARC, OpenBookQA, MCTest and RACE",
        ("all",),
        hub_splits={"train": "auxiliary_train"},
    ),
    "train/baize_medical": _baize("medical", 46867),
    "train/baize_quora": _baize("quora", 54456),
    "train/baize_stackoverflow": _baize("stackoverflow", 57046),
    "train/mathinstruct": Dataset(
        "TIGER-Lab/MathInstruct",
        {"train": 262039},
        "MIT; some parts non-commercial",
        "Yue et al. 2023",
        columns=("instruction", "output"),
    ),
    "train/openorca": Dataset(
        "Open-Orca/OpenOrca",
        {"train": 4233923},
        "MIT",
        "Lian et al. 2023",
        columns=("system_prompt", "question", "response"),
        cap=200_000,
    ),
    "train/c4": Dataset(
        "allenai/c4", {"train": 364868892}, "ODC-BY", "Raffel et al. 2020; Dodge et al. 2021", ("en",), cap=100_000
    ),
    "train/ag_news": Dataset(
        "fancyzhx/ag_news", {"test": 7600}, "non-commercial use", "Gulli; Zhang, Zhao and LeCun 2015"
    ),
    "train/synthpai": Dataset(
        "RobinSta/SynthPAI",
        {"train": 7823},
        "CC BY-NC-SA 4.0",
        "Yukhymenko et al. 2024",
        columns=("author", "profile", "text"),
    ),
    "train/llmprivacy_synthetic": Dataset(None, {"train": 525}, "CC BY-NC-SA 4.0", "Staab et al. 2024"),
    "train/codealpaca": Dataset("sahil2801/CodeAlpaca-20k", {"train": 20_000}, "CC BY-NC 4.0", "Chaudhary 2023"),
    "train/codefeedback": Dataset(
        "m-a-p/CodeFeedback-Filtered-Instruction",
        {"train": 156_000},
        "see its page on the hub",
        "Zheng et al. 2024",
        columns=("query", "answer"),
    ),
    "train/medmcqa": Dataset("openlifescienceai/medmcqa", {"train": 182_000}, "MIT", "Pal et al. 2022"),
    "train/financial_phrasebank": Dataset(
        "takala/financial_phrasebank",
        {"train": 4840},
        "CC BY-NC-SA 3.0",
        "Malo et al. 2014",
        archive=Archive(
            "8d3fe0c36d5feec6b3cc5e455b0fcb4820fb9964",
            "data/FinancialPhraseBank-v1.0.zip",
            "FinancialPhraseBank-v1.0/Sentences_50Agree.txt",
            phrasebank_rows,
        ),
    ),
    "train/fingpt_sentiment": Dataset(
        "FinGPT/fingpt-sentiment-train", {"train": 76_000}, "by source; some non-commercial", "Yang et al. 2023"
    ),
    "train/legalbench": Dataset(
        "nguha/legalbench",
        {"train": None, "test": None},
        "by task; mostly CC BY 4.0",
        "Guha et al. 2023",
        tuple(LEGAL_QUESTIONS),
        config_column="task",
    ),
    "train/ultrafeedback": Dataset(
        "trl-lib/ultrafeedback_binarized",
        {"train": 62_000, "heldout": None},
        "MIT",
        "Cui et al. 2023",
        hub_splits={"heldout": "test"},
    ),
    # The hub's copy lacks the judge's prompts and the reference answers.
    "train/mt_bench": Dataset(
        None, {"questions": 80, "judge_prompts": 8, "reference_answers": 30}, "Apache-2.0", "Zheng et al. 2023"
    ),
}
