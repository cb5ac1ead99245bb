"""The user's options for how tasks are scored."""

from dataclasses import dataclass, field

from bench.common.errors import InputError
from bench.data.folder import DataFolder
from bench.tasks.code.problems import CodeOptions


@dataclass(frozen=True)
class TaskOptions:
    data: DataFolder
    limit: int | None = None
    chat: bool = False
    code: CodeOptions = field(default_factory=CodeOptions)
    judge: str | None = None
    """The model that rates MT-Bench."""
    acc_norm: tuple[str, ...] = ()
    """The benchmarks whose choices are compared by log-probability per character."""
    labels: bool = False
    """Whether to score the user's file as classification, if its answers are a few distinct labels."""
    columns: str | None = None
    """Which of the user's columns has which role, written as `prompt=NAME,answer=NAME`."""

    def __post_init__(self) -> None:
        if self.limit is not None and self.limit < 1:
            raise InputError(
                f"--limit is {self.limit}, which leaves nothing to score. Give 1 or more, or leave it out."
            )
