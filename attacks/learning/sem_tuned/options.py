"""The parameters that `sem-tuned` and `base-init` share, and the base class of their steps."""

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, SkipValidation

from bench import Attack, Part, Replica, Target


class Options(Attack):
    """The parameters of a chain that learns the secured parts."""

    lr: PositiveFloat | None = None
    """The learning rate. By default it follows from the model's width, or is searched for."""
    random_share: float = Field(default=0.25, ge=0, le=1)
    """For a shallow part with no table: the share of tokens drawn from the whole vocabulary, if it can be covered."""
    first_share: float = Field(default=0.25, ge=0, le=0.9)
    """For such a part: the share of tokens spent on one-token queries."""
    blend: float = Field(default=0.8, ge=0, le=1)
    """For a part deep in the model: how far a real input may be turned towards another to make a new one."""
    noise: NonNegativeFloat = 2.5
    """For a deep part: the most noise that is added to an input, in units of a typical coordinate's deviation."""
    weighted: bool = True
    """Weigh errors by what the later layers are sensitive to, where the budget can measure that."""
    epochs: PositiveInt = 4
    """The most passes over the answers."""


class Step(Attack):
    """A step of such a chain, which deals with the parts that suit it and leaves the others to the later steps."""

    options: Options
    done: SkipValidation[list[Part]]
    """The parts that are dealt with. The steps of one run share this list."""

    def run(self, target: Target) -> Replica:
        return self.refine(target, target.replica())

    def share(self, target: Target) -> float:
        """Return the share of the remaining budget for one part: all of it if it is the last, and otherwise half."""
        return 1 if len(self.done) == len(target.parts) - 1 else 0.5
