"""Running the checks on one plugin, or on all plugins."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from bench.api.plugin import Attack, Defense, Plugin
from bench.api.registry import P, PluginRegistry, Registry
from bench.common.errors import InputError, unknown_name
from bench.data.folder import DataFolder
from bench.records.tracks import BASE, PRIVATE
from bench.runner.chains.chain import given_steps
from bench.runner.model_setup import data_folder
from bench.runner.settings import profile_defaults
from bench.runner.specs import Spec, create_all, create_one, label, name_of, split_chain
from bench.workflows.check.findings import Finding, Findings

PROFILE = "nightly"
"""The profile whose plugin defaults the checks use, because they suit small data."""


def check(
    plugin: str | Plugin | None = None,
    *,
    against: Spec | None = None,
    plugins: Iterable[str | Path] = (),
    data_dir: str | Path | None = None,
    device: str | None = None,
) -> list[Finding]:
    """Check a defense or an attack on tiny models. It conforms if no finding has `problems`.

    An attack runs `against` that defense, or else against the easiest target to which it applies. With no `plugin`,
    all are checked. Given a `device` instead, it checks that against the CPU, and says how fast it trains.
    """
    if device:
        if plugin or against:
            raise InputError("--device checks the device itself. Leave out the plugin's name, or --device.")
        from bench.workflows.check.device import check_device

        return list(check_device(device))
    plugin = plugin or "all"
    registry = Registry(plugins)
    suite = _Suite(registry, against, data_folder(data_dir))
    found = [*suite.check_in(plugin, registry.defenses), *suite.check_in(plugin, registry.attacks)]
    if not found:
        known = registry.defenses.names | registry.attacks.names
        raise unknown_name("defense or attack", str(plugin).partition(":")[0], known)
    return found


@dataclass(frozen=True)
class _Suite:
    registry: Registry
    against: Spec | None
    data: DataFolder

    def check_in(self, spec: str | Plugin, plugins_of_kind: PluginRegistry[P]) -> Iterable[Finding]:
        """Check the plugins in this registry that `spec` names, if there are any."""
        if isinstance(spec, Plugin):
            yield from self._check(spec, plugins_of_kind) if isinstance(spec, plugins_of_kind.base) else ()
            return
        name = name_of(spec)
        if plugins_of_kind.base is Attack and len(split_chain(spec, plugins_of_kind.names)) > 1:
            yield from self._check(spec, plugins_of_kind)
        elif name == "all":
            yield from (
                Finding(f"a {plugins_of_kind.kind}", "imports", [problem]) for problem in plugins_of_kind.survey()[1]
            )
            for plugin in plugins_of_kind.every():
                yield from self._check(plugin.name, plugins_of_kind)
        elif name in plugins_of_kind.names:
            try:
                plugins_of_kind.get(name)
            except InputError as error:
                yield Finding(name, "imports", [str(error)])
            else:
                yield from self._check(spec, plugins_of_kind)

    def _check(self, spec: Spec, plugins_of_kind: PluginRegistry[P]) -> Iterable[Finding]:
        # These import transformers, which a mistyped name shouldn't wait for.
        from bench.workflows.check.attacks import EasyTarget, OneMatrix, check_attack
        from bench.workflows.check.defenses import check_defense

        defaults = profile_defaults(PROFILE)
        plugin = create_one(plugins_of_kind, spec, defaults)
        findings = Findings(label(plugin, defaults))
        with redirect_stdout(sys.stderr):
            with findings.checking("can be rerun from its record") as problems:
                if any(type(one)(**one.params).params != one.params for one in given_steps(plugin) or [plugin]):
                    problems.append("its parameters change when they are written as JSON and read again")
            if isinstance(plugin, Defense):
                check_defense(plugin, findings)
            elif isinstance(plugin, Attack):
                usual: list[Spec] = [EasyTarget(), *PRIVATE.defenses, OneMatrix(), *BASE.defenses]
                specs = [self.against] if self.against else usual
                defenses = (one for spec in specs for one in create_all(self.registry.defenses, [spec], defaults))
                check_attack(plugin, defenses, self.data, findings)
        return findings.by_check.values()
