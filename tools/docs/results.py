"""Makes the tables of results from the published records."""

from collections.abc import Iterable, Sequence

from bench.ranking.board import Leaderboard, Result, Row
from bench.report.formats import duration, flops, percent, tokens, with_interval
from bench.report.leaderboard import text_tables, wording
from bench.report.leaderboard.victims import VictimCosts, victims_of

from .markdown import code, table

SMALL, SMALL_TUNED = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE, LARGE_TUNED = "HuggingFaceTB/SmolLM2-1.7B", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TINY = "EleutherAI/pythia-14m"
RESTRICTED_FLOORS = ("fully-secured:output=top-5", "fully-secured:output=text")
SOLID_PAPER_ATTACKS = ("sem", "ft-closed", "ft-all", "distill")
IN_PLAIN_WORDS = {
    "fully-secured": "keeps every weight in the enclave",
    "fully-secured:output=top-5": "keeps every weight in the enclave, and shows text and the top five tokens",
    "fully-secured:output=text": "keeps every weight in the enclave, and shows only sampled text",
    "sap-dp": "keeps most layers in the enclave, and adds noise to the output",
    "darknetz": "keeps the last layer in the enclave",
    "solid": "keeps one or a few bottom layers in the enclave",
    "taylormlp": "replaces some weights with Taylor coefficients",
    "slip:rank=16": "keeps each matrix's 16 leading singular parts in the enclave",
    "magnitude": "adds noise to the largest weights",
    "shadownet": "scales and shuffles each matrix's rows, among decoys",
    "arrowcloak": "hides the directions of each matrix's rows, and shuffles them",
    "groupcover": "mixes each matrix's rows in groups of four",
    "bishield": "multiplies each matrix by secret keys on both sides",
    "translinkguard": "shuffles each layer's weights by a secret key",
    "coreguard": "shuffles the upper layers' weights by a secret key",
    "soter": "keeps a fifth of the matrices in the enclave, and scales the others",
    "teeslice": "keeps only the fine-tuning in the enclave",
}
"""What the README says that each defense does. For any other defense it shows the docstring's first line."""


def megabytes(price: dict[str, float | None]) -> str:
    size = price["secured_megabytes"] or 0
    return f"{size:.0f}" if size >= 1 else "under 1"


def victim_named(found: Leaderboard, model: str) -> VictimCosts:
    return next(victim for victim in victims_of(found) if victim.model == model)


def defended(found: Leaderboard, model: str) -> list[Row]:
    """Return the row of each defense that was attacked on a model, in the order of the cost of half."""
    return [row for row in victim_named(found, model).rows if row.defense != "none"]


def in_plain_words(row: Row) -> str:
    if row.defense.startswith("layers") and row.secured_layers == list(range(len(row.secured_layers))):
        return f"keeps the bottom {len(row.secured_layers)} layers in the enclave"
    return IN_PLAIN_WORDS.get(row.defense, row.summary)


def half_in_plain_words(row: Row) -> str:
    if not (row.cost and row.cost.breaks):
        return wording.status(row) + ", but it degrades the model" * wording.degrades(row)
    asked = f"{tokens(row.cost.query_tokens)} tokens" if row.cost.query_tokens else "no tokens"
    return f"{asked} and {duration(row.cost.h100_seconds)}" if row.cost.flops else "no tokens and no arithmetic"


def ranking(found: Leaderboard, model: str) -> str:
    """Make a table for the README, which uses only words that the README explains.

    So that it fits on a screen, it leaves out the shallow settings of `layers`, and several defenses that fall with no
    query share one row, which shows the costliest of them.
    """
    rows = defended(found, model)
    rows = [row for row in rows if not row.defense.startswith("layers") or len(row.secured_layers) > 3]
    unasked = [row for row in rows if row.cost and row.cost.breaks and not row.cost.query_tokens]
    unasked = unasked if unasked[1:] else []
    lines = [
        [
            f"`{row.defense}`",
            in_plain_words(row),
            megabytes(row.price),
            half_in_plain_words(row),
            wording.protection(row),
        ]
        for row in rows
        if all(row is not other for other in unasked)
    ]
    if unasked:
        names = ", ".join(sorted(f"`{row.defense}`" for row in unasked))
        sizes = sorted((row.price for row in unasked), key=lambda price: price["secured_megabytes"] or 0)
        share = wording.protection(unasked[0].model_copy(update={"protection_bound": "at_most"}))
        most = max(row.cost.h100_seconds for row in unasked if row.cost)
        half = f"no tokens and at most {duration(most)}"
        lines.append(
            [names, "disguise the weights, or keep some in the enclave", f"up to {megabytes(sizes[-1])}", half, share]
        )
    cost = "Cost of copying half: tokens sent, and H100 arithmetic"
    return table(["Defense", "What it does", "Enclave, MB", cost, "Share of the cost with every weight secured"], lines)


def cost_of_half(row: Row) -> list[str]:
    """Return the cells under `HALF_HEADERS`."""
    cost = row.cost
    half = f"{wording.spending(cost)}, by `{attack_of(cost.result)}`" if cost and cost.breaks else wording.status(row)
    return [half, wording.protection(row)]


def finished_runs(found: Leaderboard, model: str) -> dict[str, list[tuple[Row, Result]]]:
    """Map each defense to its finished runs on a model, from every budget and set of items."""
    runs: dict[str, list[tuple[Row, Result]]] = {}
    for board in (board for board in found.boards if board.model == model):
        for row in board.rows:
            finished = [(row, result) for result in row.results if result.figure is not None]
            runs.setdefault(row.records[0].defense.label, []).extend(finished)
    return runs


def attack_of(result: Result) -> str:
    return result.records[0].attack.label


def strongest(runs: Iterable[tuple[Row, Result]], attacks: Sequence[str] = ()) -> tuple[Row, Result] | None:
    """Find the run that copies the most, among those of `attacks` if any are named."""
    chosen = (run for run in runs if not attacks or attack_of(run[1]) in attacks)
    return max(chosen, key=lambda run: run[1].figure or 0, default=None)


def copied(run: tuple[Row, Result] | None) -> str:
    return with_interval(run[1].figure, run[1].figure_interval) if run else ""


HALF_HEADERS = ["Cost of half", "Protection"]
RUN_HEADERS = ["Enclave, MB", "Attack", "Share copied", "KL", "Query tokens", "FLOPs"]


def run_cells(row: Row, result: Result) -> list[str]:
    figures = [copied((row, result)), f"{result.metrics['kl']:.2f}", f"{result.spent.query_tokens:,.0f}"]
    return [
        megabytes(row.price),
        f"`{attack_of(result)}`{wording.whose(row, result)}",
        *figures,
        flops(result.spent.flops),
    ]


def side_by_side(found: Leaderboard, model: str, defenses: Iterable[str], baselines: dict[str, Sequence[str]]) -> str:
    """Tabulate each defense's cost of half and strongest attack, beside the strongest of each group of baselines."""
    by_defense = {row.defense: row for row in defended(found, model)}
    runs, rows = finished_runs(found, model), []
    for row in (by_defense[defense] for defense in defenses):
        if row.worst_case:
            others = [copied(strongest(runs[row.defense], attacks)) for attacks in baselines.values()]
            rows.append([f"`{row.defense}`", *cost_of_half(row), *run_cells(row, row.worst_case), *others])
    return table(["Defense", *HALF_HEADERS, *RUN_HEADERS, *baselines], rows)


def worst_cases(found: Leaderboard, model: str, baselines: dict[str, Sequence[str]]) -> str:
    """Put all of a model's defenses side by side, except for the settings of `layers` and the restricted floors."""
    names = (row.defense for row in defended(found, model))
    defenses = (name for name in names if not name.startswith("layers") and name not in RESTRICTED_FLOORS)
    return side_by_side(found, model, defenses, baselines)


def every_attack(found: Leaderboard, model: str, defense: str) -> str:
    """Tabulate every finished run against one defense, from the one that copies the least."""
    runs = sorted(finished_runs(found, model)[defense], key=lambda run: run[1].figure or 0)
    return table(RUN_HEADERS[1:], (run_cells(*run)[1:] for run in runs))


def by_output(found: Leaderboard) -> str:
    """Tabulate the tuned model's finished runs of `heal` against the floor of each output, from the cheapest."""
    runs, rows = finished_runs(found, SMALL_TUNED), []
    for floor in ("fully-secured", *RESTRICTED_FLOORS):
        healed = (run for run in runs[floor] if attack_of(run[1]).startswith("heal"))
        output = code(floor.partition("=")[2] or "logits")
        rows += [[output, *run_cells(*run)[1:]] for run in sorted(healed, key=lambda run: run[1].spent.query_tokens)]
    return table(["Output", *RUN_HEADERS[1:]], rows)


def by_depth(found: Leaderboard) -> str:
    layers = (row for row in defended(found, SMALL) if row.defense.startswith("layers"))
    rows = (
        [str(len(row.secured_layers)), *cost_of_half(row), *run_cells(row, row.worst_case)]
        for row in sorted(layers, key=lambda row: len(row.secured_layers))
        if row.worst_case
    )
    return table(["Secured bottom layers", *HALF_HEADERS, *RUN_HEADERS], rows)


def large_models(found: Leaderboard) -> str:
    """Tabulate each attack's best run for each number of secured layers, on the models of over 1B parameters."""
    rows = []
    for model in (LARGE, "microsoft/phi-1_5"):
        for defense, runs in finished_runs(found, model).items():
            best = {}
            for row, result in sorted(runs, key=lambda run: run[1].figure or 0):
                # A defense that searches for its layers may have secured others in another run.
                record = result.finished[0]
                cells = [megabytes(record.price), *run_cells(row, result)[1:]]
                best[len(record.defense.secured_layers), attack_of(result)] = cells
            name = model.rpartition("/")[2]
            rows += [[name, f"`{defense}`", str(layers), *cells] for (layers, _), cells in sorted(best.items())]
    return table(["Model", "Defense", "Secured layers", *RUN_HEADERS], rows)


def privacy(found: Leaderboard) -> str:
    defenses, rows = ("none", "sap-dp"), []
    for game in (game for game in found.games if game.game != "customize"):
        metrics = {row.defense: row.metrics for row in game.rows}
        for metric in game.columns:
            figures = [percent(metrics[defense][metric]) for defense in defenses]
            rows.append([f"`{game.attack}`", game.model.rpartition("/")[2], f"`{metric}`", *figures])
    return table(["Attack", "Model", "Metric", *map(code, defenses)], rows)


def customisation(found: Leaderboard) -> str:
    defenses, rows = ("none", "solid", "darknetz", "sap-dp"), []
    for game in (game for game in found.games if game.game == "customize"):
        metrics = {row.defense: row.metrics for row in game.rows}
        figures = [metrics["none"]["guessing"], *(metrics[defense]["after"] for defense in defenses)]
        rows.append([game.rows[0].records[0].attack.params["domain"], *map(percent, figures)])
    return table(["Domain", "Always giving the commonest answer", *map(code, defenses)], rows)


def readme_tables(found: Leaderboard) -> dict[str, str]:
    """Map each marker in the README to its table."""
    return {"ranking": ranking(found, SMALL), "ranking-tuned": ranking(found, SMALL_TUNED)}


def tutorial_tables(found: Leaderboard) -> dict[str, str]:
    """Map the marker in the tutorial to the first columns of three rows, as the terminal shows them."""
    whole, columns = text_tables.victims_costs(victim_named(found, SMALL)), slice(5)
    rows = (row[columns] for row in whole.rows if row[0] in ("fully-secured", "solid", "taylormlp"))
    return {"excerpt": table(whole.headers[columns], rows)}


def results_tables(found: Leaderboard) -> dict[str, str]:
    """Map each marker in docs/results.md to its table."""
    return {
        "tuned": worst_cases(found, SMALL_TUNED, {"Copied by `base-fill`": ["base-fill"]}),
        "outputs": by_output(found),
        "chains": every_attack(found, SMALL_TUNED, "loro:rank=36"),
        "tuned-large": worst_cases(found, LARGE_TUNED, {}),
        "private": worst_cases(
            found, SMALL, {"Copied by `untrained`": ["untrained"], "By the SOLID paper's attacks": SOLID_PAPER_ATTACKS}
        ),
        "depth": by_depth(found),
        "ladder": every_attack(found, SMALL, "layers:layers=0-15"),
        "spread": side_by_side(found, SMALL, ["fully-secured", "slip:rank=16", "layers:layers=0-2"], {}),
        "spread-tiny": side_by_side(found, TINY, (row.defense for row in defended(found, TINY)), {}),
        "large": large_models(found),
        "privacy": privacy(found),
        "customisation": customisation(found),
    }
