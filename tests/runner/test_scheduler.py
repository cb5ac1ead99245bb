import pytest

import bench
from bench.runner import loaded_victim


@pytest.fixture
def loads(monkeypatch):
    """Lists each reading of a victim's weights."""
    found = []

    def load(*arguments, real=loaded_victim.load_network):
        found.append(arguments)
        return real(*arguments)

    monkeypatch.setattr(loaded_victim, "load_network", load)
    return found


class Order(bench.Observer):
    """Lists the cells as they start. It locks the first cell, as another run would, until `last` has finished."""

    def __init__(self, folder, last):
        self.store, self.last, self.cells = bench.Store(folder), last, []

    def planned(self, pending, stored):
        self.lock = self.store.lock(pending[0].id)
        self.lock.acquire()

    def started(self, cell):
        self.cells.append((cell.defense.name, cell.attack.name))

    def finished(self, record):
        if record.defense.name == self.last:
            self.lock.release()


def test_a_run_skips_a_locked_cell_and_comes_back_to_it(world, tmp_path, loads):
    order = Order(tmp_path, last="sap-dp")
    records = world.run(["none", "darknetz", "sap-dp"], "untrained", tmp_path, observers=[order])
    assert [defense for defense, _ in order.cells] == ["darknetz", "sap-dp", "none"]
    assert [(record.defense.name, record.status) for record in records] == [
        (name, "ok") for name in ("none", "darknetz", "sap-dp")
    ]
    assert len(loads) == 1


def test_two_runs_on_one_folder_divide_a_matrix(world, tmp_path, loads):
    """The second run starts while the first holds its first cell, and stops when only that cell is left."""
    matrix = (["none", "darknetz", "sap-dp"], "untrained", tmp_path)

    class StopsAfterTwo(bench.Observer):
        def finished(self, record):
            second.append(record)
            if len(second) == 2:
                raise KeyboardInterrupt

    class StartsAnother(bench.Observer):
        def started(self, cell):
            if not second:
                with pytest.raises(KeyboardInterrupt):
                    world.run(*matrix, observers=[StopsAfterTwo()])

    second = []
    first = world.run(*matrix, observers=[StartsAnother()])
    assert [record.defense.name for record in second] == ["darknetz", "sap-dp"]
    assert [record.cost.seconds for record in first[1:]] == [record.cost.seconds for record in second] != [0, 0]
    assert (first[0].status, len(loads)) == ("ok", 2)


def test_auto_does_not_run_ahead_of_a_locked_cell(world, tmp_path):
    order = Order(tmp_path, last="layers")
    records = world.run(["none", "layers:layers=0"], "auto", tmp_path, observers=[order])
    assert order.cells[0][0] == "layers"
    assert sum(defense == "none" for defense, _ in order.cells) == 1  # Its first attack copies everything.
    assert records[0].defense.name == "none"
