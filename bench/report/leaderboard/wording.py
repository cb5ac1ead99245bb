"""What every format says about a board."""

from collections import defaultdict

from bench.ranking.board import BROKEN, Board, Result, Row, Spend
from bench.report import formats

THREAT_MODEL = (
    "The customer knows the architecture, reads every weight that is not secured, and runs the model at will, seeing "
    "its outputs and whatever enters and leaves the secured part. Attacks on the trusted hardware are out of scope."
)
READING = (
    "Recovered is the share of the victim's score above chance that a copy has, with its 95% interval over items. "
    "Each defense is judged by its strongest attack, and lower is better. Ranks allow for the items, and for the luck "
    "of training where an attack has several seeds. Copies at chance tie. Broken means that half or more is recovered. "
    "A low figure means not broken within this budget, never secure."
)
GAMES = (
    "The privacy attacks query the served model as a black box, so defenses that serve the same function share one "
    "run. Lower is better, but a model too weak to beat the baseline is no win for its defense. A customisation's "
    "gain is what fine-tuning the open weights adds; higher is better."
)


def setting(board: Board) -> str:
    items = f", on {sum(board.items.values()):,} items" if board.items else ""
    return f"{board.model}, profile {board.profile}, {board.dtype}{items}, within {formats.budget(board.budget)}"


def answer(board: Board) -> list[str]:
    """Which defense, and what breaks the others."""
    caveat = [f"Only {', '.join(board.only)} counted, so this is not each defense's worst case."] if board.only else []
    return [*caveat, *_from_base(board), *_choice(board), *_breakers(board)]


def _from_base(board: Board) -> list[str]:
    rows = [row for row in by_base(board) if not row.reference]
    if not rows or not (best := rows[0].from_base):
        return []
    against = f"{rows[0].defense}, which holds best" if len(rows) > 1 else rows[0].defense
    return [
        f"This model's base is public, and an attacker would start from it. Against {against}, {best.attack} closes "
        f"{formats.percent(closed(best))} of the base's distance from the victim."
    ]


def _choice(board: Board) -> list[str]:
    rivals = [(row, row.strongest) for row in board.ranked if row.strongest and not row.reference]
    if not rivals:
        return ["Only the references are ranked so far." if board.ranked else "No defense is ranked in this setting."]
    first, worst = rivals[0]
    holding = [row.defense for row, result in rivals if not is_broken(result)]
    opening = "" if holding else "Every ranked defense that leaves weights open is broken. "
    verdict = "is not broken within this budget" if first.defense in holding else "holds best"
    text = f"{opening}{first.defense} {verdict}: its strongest attack, {worst.attack}, recovers {recovered(worst)}."
    if ties := [row.defense for row in board.ranked if row is not first and row.rank == first.rank]:
        text += f" These runs can't tell it from {', '.join(ties)}."
    return [text]


def _breakers(board: Board) -> list[str]:
    broken = defaultdict(list)
    for row in board.rows:
        if row.strongest and not row.reference and is_broken(row.strongest):
            broken[row.strongest.attack].append(f"{row.defense} ({row.strongest.recovered:.0%})")
    return [" ".join(f"{attack} breaks {', '.join(names)}." for attack, names in broken.items())] if broken else []


def by_base(board: Board) -> list[Row]:
    return sorted(
        (row for row in board.rows if row.from_base), key=lambda row: (row.from_base and closed(row.from_base)) or 0
    )


def closed(result: Result) -> float:
    return result.metrics["base_kl_closed"] or 0.0


def is_broken(result: Result) -> bool:
    return (result.recovered or 0) >= BROKEN


def rank(row: Row) -> str:
    return f"{row.rank}{'=' * row.tied}"


def name(row: Row) -> str:
    return f"{row.defense} (reference)" if row.reference else row.defense


def recovered(result: Result) -> str:
    return formats.with_interval(result.recovered, result.interval)


def outcome(result: Result) -> str:
    return {"failed": "failed", "not_applicable": "n/a"}.get(result.status) or formats.percent(result.recovered)


def seeds(result: Result) -> str:
    spread = " to ".join(f"{end:z.0%}" for end in result.seed_range or ())
    return f"{len(result.seeds)}: {spread}" if spread else str(len(result.seeds))


def spend(half: Spend | None) -> str:
    if half is None:
        return "not reached"
    return f"{half.query_tokens:,.0f} tokens, {half.flops:.2g} FLOPs" if half.flops or half.query_tokens else "nothing"
