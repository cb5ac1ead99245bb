"""What the user chooses about scoring."""

from dataclasses import dataclass, field

from bench.data.folder import DataFolder
from bench.errors import InputError
from bench.tasks.code.problems import CodeOptions


@dataclass(frozen=True)
class TaskOptions:
    data: DataFolder
    limit: int | None = None
    chat: bool = False
    batch_size: int | None = None
    """Sequences at a time, in generation and on the plain path. It has no bearing on a score."""
    code: CodeOptions = field(default_factory=CodeOptions)
    judge: str | None = None
    """The model that rates MT-Bench."""

    def __post_init__(self) -> None:
        if self.limit is not None and self.limit < 1:
            raise InputError(
                f"--limit is {self.limit}, which leaves nothing to score. Give 1 or more, or leave it out."
            )
        if self.batch_size is not None and self.batch_size < 1:
            raise InputError(f"The batch size is {self.batch_size}. Give 1 or more, or leave it out.")
