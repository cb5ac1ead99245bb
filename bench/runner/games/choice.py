"""Which rules a cell is played by."""

from bench.api.plugin import Attack
from bench.runner.cells import Cell
from bench.runner.games.copying import Copying
from bench.runner.games.plugin_game import PluginGame
from bench.runner.games.rules import Rules
from bench.studies.customization.job import Customization
from bench.studies.customization.tuning import Customizing


def kind_of(attack: Attack) -> type[Rules]:
    if isinstance(attack, Customization):
        return Customizing
    return PluginGame if attack.game() else Copying


def rules_of(cell: Cell) -> Rules:
    return kind_of(cell.attack)(cell)
