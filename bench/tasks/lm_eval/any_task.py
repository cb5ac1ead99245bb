"""Runs any task, group or tag of lm-eval that is not built in, or a user's own task file."""

import inspect
import json
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from lm_eval.api.group import Group
from lm_eval.tasks._factory import TaskFactory
from lm_eval.tasks._index import TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml

from bench.common.errors import InputError, unknown_name
from bench.common.hashing import digest, file_digest
from bench.common.yaml_files import read_yaml
from bench.data.folder import DataFolder
from bench.data.hub import is_denied
from bench.models.inference.predictor import Predictor
from bench.tasks.lm_eval.answers import answer
from bench.tasks.lm_eval.definitions import quiet_and_seeded, with_rows
from bench.tasks.lm_eval.grading import grade, prompts_digest
from bench.tasks.lm_eval.paper_task import VERSION
from bench.tasks.lm_eval.papers import BENCHMARKS, Benchmark, definitions_folder
from bench.tasks.lm_eval.questions import Subtask, ask
from bench.tasks.options import TaskOptions
from bench.tasks.sampling import sample_indices
from bench.tasks.task import Advance, Outcome

# The first of these that a task has is its score; failing that, the first metric that it lists.
HEADLINE_METRICS = ("acc", "exact_match")
# These settings only say where the data or the definition is, so they are left out of a task's identity.
_LOCATIONS = ("custom_dataset", "dataset_path", "dataset_kwargs", "metadata")


class _Scored(NamedTuple):
    """One row of the results: its sampled subtasks, its total number of items, and how it is graded."""

    subtasks: list[Subtask]
    total: int
    metric: str
    filter_name: str | None
    by_size: bool


class ExternalTask:
    """An lm-eval task, group or tag given by name, or a task's YAML file, with the few-shot setting that it defines."""

    def __init__(self, name: str, options: TaskOptions, builtin_names: Sequence[str]) -> None:
        self.options = options
        self._index: dict[str, Any] = {}
        self._own = name.endswith((".yaml", ".yml"))
        if self._own:
            self._entry = _read_entry(Path(name).expanduser())
            self.name = self._entry.name
            if self.name in builtin_names:
                raise InputError(f"{name} calls its task {self.name!r}, as a built-in task is called. Rename it there.")
            if self._entry.kind.name == "GROUP":
                self._index = _stock_index() | TaskIndex.build([self._entry.yaml_path.parent])
            return
        self.name, self._index = name, dict(_stock_index())
        if name not in self._index:
            near = _nearest(name, builtin_names, self._index)
            raise InputError(
                f"{unknown_name('task', name, near)} Any task of lm-eval works too, or a task's YAML file."
            )
        self._entry = self._index[name]

    @cached_property
    def _rows(self) -> dict[str, _Scored]:
        factory = _Factory(self.options.data)
        with quiet_and_seeded():
            try:
                built = factory.build(self._entry, registry=self._index)
            except InputError:
                raise
            except Exception as error:  # A definition runs templates and code of its own.
                # The user named this task, so no other profile would help.
                unloaded = f"The data of the task {self.name} can't be loaded ({error}). Check its dataset_path"
                if is_denied(error):
                    raise InputError(
                        f"{unloaded}. If it is gated, accept its terms and run `hf auth login`."
                    ) from error
                if isinstance(error, ConnectionError | FileNotFoundError):
                    raise InputError(
                        f"{unloaded} and data_files, which are relative to the current folder, "
                        "or run where the hub is within reach."
                    ) from error
                raise InputError(
                    f"lm-eval can't build the task {self.name} ({type(error).__name__}: {error}). "
                    "Check its definition against lm-eval's guide to new tasks."
                ) from error
        self._partial = factory.partial
        if not isinstance(built, Group):
            tasks = built if isinstance(built, list) else [built]
        elif built.has_aggregation:
            rules = {rule.metric: rule for rule in built.aggregate_metric_list}
            rule = rules[_headline(rules)]
            filters = [rule.filter_list] if isinstance(rule.filter_list, str) else rule.filter_list or [None]
            return {
                self.name: _Scored(*self._sample(built.get_all_tasks()), rule.metric, filters[0], rule.weight_by_size)
            }
        else:
            tasks = built.get_all_tasks()
        return {t.task_name: _Scored(*self._sample([t]), _headline(t.aggregation()), None, True) for t in tasks}

    def _sample(self, tasks: list[Any]) -> tuple[list[Subtask], int]:
        """Sample items across the tasks, numbering them consecutively. Return the subtasks and the total item count."""
        total = sum(len(task.task_docs) for task in tasks)
        chosen, subtasks, first = sample_indices(total, self.options.limit), [], 0
        for task in tasks:
            end = first + len(task.task_docs)
            if own := {i - first: i for i in chosen if first <= i < end}:
                subtasks.append(Subtask(task, own))
            first = end
        return subtasks, total

    def identity(self) -> str:
        """Hash the scored items, their examples, the settings, and the source of any function that the task names."""
        rows = {
            name: [
                row[1:],
                prompts_digest(ask(row.subtasks, None)),
                [_settings(subtask.task) for subtask in row.subtasks],
                json.dumps([subtask.items for subtask in row.subtasks], sort_keys=True, default=repr),
            ]
            for name, row in self._rows.items()
        }
        return digest(VERSION, version("lm_eval"), self.name, rows, self.options.chat)

    def asked(self) -> list[str]:
        """Hash each row's prompts and targets. A user's own task may grade with its own code, so it is hashed whole."""
        if self._own:
            return [self.identity()]
        return [digest(name, prompts_digest(ask(row.subtasks, None)), row.metric) for name, row in self._rows.items()]

    def texts(self) -> list[str]:
        subtasks = (subtask for row in self._rows.values() for subtask in row.subtasks)
        return [_question(subtask.task, doc) for subtask in subtasks for _, doc, _ in subtask.items]

    def score(self, predictor: Predictor, advance: Advance) -> dict[str, Outcome]:
        outcomes = {}
        for name, row in self._rows.items():
            questions = ask(row.subtasks, predictor.codec if self.options.chat else None)
            answer(predictor, questions, advance)
            outcome = grade(questions, row.metric, row.total, row.filter_name, row.by_size)
            outcomes[name] = outcome.model_copy(update={"partial_source": self._partial})
        return outcomes


class _Factory(TaskFactory):
    """Builds lm-eval tasks, from the data folder's rows if it has them. An unsupported task raises `InputError`."""

    def __init__(self, data: DataFolder) -> None:
        super().__init__()
        self.data = data
        self.partial = False
        self._read = cache(data.rows)

    def _load_full_config(self, entry: Any, overrides: dict[str, Any] | None = None) -> dict[str, Any]:
        # Check the definition before its functions are imported, since importing those of a code task runs code.
        stated = {**(load_yaml(entry.yaml_path, resolve_func=False) if entry.yaml_path else {}), **(overrides or {})}
        if stated.get("unsafe_code"):
            raise InputError(
                f"The task {entry.name} runs generated code outside any sandbox, so it is refused. "
                "humaneval and mbpp are the code tasks that run in one."
            )
        if stated.get("doc_to_image") or stated.get("doc_to_audio"):
            raise InputError(f"The task {entry.name} needs images or sound. Choose a task on text alone.")
        config = super()._load_full_config(entry, overrides)
        return config if {"class", "group", "custom_dataset", "dataset_kwargs"} & set(config) else self._local(config)

    def _local(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return `config` with the data folder's rows as its dataset, or unchanged if the folder lacks them."""
        path, subset = config.get("dataset_path"), config.get("dataset_name")
        benchmark = _hub_names().get((path, subset)) or _hub_names().get((path, "*"))
        if benchmark is None:
            return config
        dataset, scored = f"eval/{benchmark.dataset}", config.get("test_split") or config.get("validation_split")
        shots = config.get("fewshot_config") or {}
        shot_split = shots.get("split") or config.get("fewshot_split")
        if not shot_split and config.get("num_fewshot") and not shots.get("samples"):
            shot_split = config.get("training_split") or config.get("validation_split")
        splits = [split for split in (scored, shot_split) if split]
        if not splits or not all(self.data.present(dataset, split) for split in splits):
            return config
        column = benchmark.subtask_column
        rows = {s: [r for r in self._read(dataset, s) if not column or r[column] == subset] for s in splits}
        if not all(rows.values()):
            return config
        self.partial |= self.data.partial(dataset, splits[0])
        return with_rows(config, rows)


@cache
def _stock_index() -> dict[str, Any]:
    with quiet_and_seeded():
        return TaskIndex.build([definitions_folder()])


@cache
def _hub_names() -> dict[tuple[str | None, str | None], Benchmark]:
    """Return the built-in benchmarks by (dataset, subset) on the hub. The subset `*` matches any subset of a group."""
    names: dict[tuple[str | None, str | None], Benchmark] = {}
    for benchmark in BENCHMARKS.values():
        pattern = benchmark.file("[a-z]*")
        config = load_yaml(min(pattern.parent.glob(pattern.name)), resolve_func=False)
        if "dataset_path" in config:
            names[config["dataset_path"], "*" if benchmark.subtask_column else config.get("dataset_name")] = benchmark
    return names


def _nearest(name: str, builtin_names: Sequence[str], others: Iterable[str]) -> set[str]:
    """Return the choices to show for a mistyped name: the built-in tasks, and the closest of lm-eval's thousands."""
    from difflib import get_close_matches

    return {*builtin_names, *get_close_matches(name.lower(), others, n=1, cutoff=0.85)}


def _read_entry(path: Path) -> Any:
    from yaml import YAMLError

    fix = "It should be an lm-eval task definition, with a `task:` or `group:` name."
    if not path.is_file():
        raise InputError(f"There is no task file {path}. Check the path given to --tasks.")
    read_yaml(path, values=False)  # lm-eval would take the last of two equal keys.
    try:
        entry = TaskIndex.entry_from_path(path)
    except (OSError, ValueError, YAMLError) as error:
        raise InputError(f"{path} can't be read ({error}). {fix}") from error
    if entry is None:
        raise InputError(f"{path} names no task. {fix}")
    if entry.kind.name == "GROUP":
        entry.name = load_yaml(path, resolve_func=False)["group"]
    return entry


def _headline(metrics: Iterable[str]) -> str:
    listed = list(metrics)
    return next((metric for metric in HEADLINE_METRICS if metric in listed), listed[0])


def _question(task: Any, doc: dict[str, Any]) -> str:
    """Return an item's question: its question column if it has one, and otherwise its prompt without examples."""
    for column in (task.config.doc_to_decontamination_query, task.config.doc_to_text, "question"):
        if isinstance(column, str) and isinstance(doc.get(column), str):
            return doc[column]
    text = task.doc_to_text(doc)
    return task.doc_to_choice(doc)[text] if isinstance(text, int) else text or str(task.doc_to_target(doc))


def _settings(task: Any) -> str:
    """Serialise a task's settings for hashing. A function is represented by its name and its source file's hash."""

    def source(value: object) -> object:
        if not callable(value):
            return vars(value) if hasattr(value, "__dict__") else repr(value)
        code = inspect.unwrap(getattr(value, "func", value))
        file = inspect.getsourcefile(code if inspect.isroutine(code) or inspect.isclass(code) else type(code))
        return [getattr(code, "__qualname__", ""), file and file_digest(Path(file))]

    settings = {key: value for key, value in vars(task.config).items() if key not in _LOCATIONS}
    return json.dumps([settings, type(task)], sort_keys=True, default=source)
