"""Says in words what a copy costs, beside what it costs with every weight secured."""

from bench.ranking.board import AttackersCost
from bench.report import formats


def amount(cost: AttackersCost) -> str:
    """Describe a cost, as in "1M query tokens and 3 s of H100 arithmetic ($0.01)"."""
    if not (cost.query_tokens or cost.flops):
        return "nothing"
    tokens, time = formats.tokens(cost.query_tokens), formats.duration(cost.h100_seconds)
    return f"{tokens} query tokens and {time} of H100 arithmetic ({formats.dollars(cost.dollars)})"


def copy_cost(cost: AttackersCost | None, floor: AttackersCost | None = None) -> str:
    """Return a clause on what a copy costs. Where no attack has recovered half, it says only how much was tried.

    That is no lower bound on the cost, since a better attack may need less.
    """
    if cost is None:
        return "the cost of a copy is unknown"
    if cost.breaks:
        clause = f"a copy costs {amount(cost)}"
    elif cost.query_tokens or cost.flops:
        clause = f"no attack has copied half with the {amount(cost)} that were tried"
    else:
        clause = "no attack that costs anything was tried"
    if floor is None or not (floor.breaks or floor.query_tokens or floor.flops):
        return clause
    at_floor = "a copy costs" if floor.breaks else "no attack has copied half with"
    return f"{clause}, and with every weight secured {at_floor} {amount(floor)}"
