"""What every format says about a board."""

from bench.ranking.board import Board, Result, Row, Spend
from bench.ranking.choose import best_defense, breakers, by_base, closed, is_broken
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
    rivals = [(row, result) for row, result in by_base(board) if not row.reference]
    if not rivals:
        return []
    row, best = rivals[0]
    against = f"{row.defense}, which holds best" if len(rivals) > 1 else row.defense
    return [
        f"This model's base is public, and an attacker would start from it. Against {against}, {best.attack} closes "
        f"{formats.percent(closed(best))} of the base's distance from the victim."
    ]


def _choice(board: Board) -> list[str]:
    if not (best := best_defense(board)):
        return ["Only the references are ranked so far." if board.ranked else "No defense is ranked in this setting."]
    name, worst = best.row.defense, best.strongest
    opening = "Every ranked defense that leaves weights open is broken. " if best.all_broken else ""
    verdict = "holds best" if is_broken(worst) else "is not broken within this budget"
    text = f"{opening}{name} {verdict}: its strongest attack, {worst.attack}, recovers {recovered(worst)}."
    if best.ties:
        text += f" These runs can't tell it from {', '.join(row.defense for row in best.ties)}."
    return [text]


def _breakers(board: Board) -> list[str]:
    sentences = []
    for attack, broken in breakers(board).items():
        names = (f"{defense} ({result.recovered:.0%})" for defense, result in broken.items())
        sentences.append(f"{attack} breaks {', '.join(names)}.")
    return [" ".join(sentences)] if sentences else []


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
