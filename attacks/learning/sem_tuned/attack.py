from bench import Attack, Chain, Need, Part

from .options import Options
from .parts import LearnParts
from .steps import OverReadout, OverTable, SolveLinear


class SEMTuned(Options, Chain):
    """Solve for what can be solved, start the other secured parts from the best closed form, and then train them.

    A linear part is solved exactly. Bottom layers are trained over a `table`, and layers that run into a public head
    over a linear read-out. Other parts are learnt as `sem` learns them, but with probing queries, relative errors and a
    second-order optimiser. All of it is sized to the budget.
    """

    name = "sem-tuned"
    version = 8
    needs = frozenset({Need.PART})
    guarded = False

    @property
    def steps(self) -> list[Attack]:
        done: list[Part] = []
        return [step(options=self, done=done) for step in (SolveLinear, OverTable, OverReadout, LearnParts)]
