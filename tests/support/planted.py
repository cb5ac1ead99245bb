"""Plugins made of one function, and what `bench check` finds wrong with them."""

import bench


def failed(plugin):
    return {finding.check: "\n".join(finding.problems) for finding in bench.check(plugin) if finding.problems}


def defense(protect):
    members = {"name": "planted", "protect": lambda self, *given: protect(*given), "__module__": __name__}
    return type("Planted", (bench.Defense,), members)()


def attack(run, **members):
    members |= {"name": "planted", "run": lambda self, target: run(target), "__module__": __name__}
    return type("Planted", (bench.Attack,), members)()
