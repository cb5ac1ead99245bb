"""The step of verify.yml that guards published records, run as GitHub does: on the pull request's merge commit."""

import subprocess

import pytest
import yaml
from places import ROOT

WORKFLOW = ROOT / ".github/workflows/verify.yml"
SETUP = """
git init -q -b main . && git config user.name a && git config user.email a@example.org
mkdir -p leaderboards/records leaderboards/entries
for file in records/a records/b entries/c; do echo "$file" > "leaderboards/$file.json"; done
git add -A && git commit -qm base && git checkout -qb proposal
{change}
git add -A && git commit -qm proposal && git checkout -q main
echo later > leaderboards/records/later.json && echo mended > leaderboards/records/b.json
git add -A && git commit -qm "main moves on" && git merge -q --no-ff --no-edit proposal
git clone -q --depth {depth} "file://$PWD" proposed
"""


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("echo new > leaderboards/entries/new.json; echo baseline > leaderboards/nightly.json", None),
        ("rm leaderboards/records/a.json", "records/a.json"),
        ("echo forged > leaderboards/entries/c.json", "entries/c.json"),
        ("mv leaderboards/entries/c.json leaderboards/entries/.c.json", "entries/c.json"),
        ("mv leaderboards/records/a.json elsewhere.json", "records/a.json"),
        ("ln -sf b.json leaderboards/records/a.json", "records/a.json"),
    ],
)
def test_a_pull_request_may_only_add(change, named, tmp_path):
    def shell(script, folder):
        return subprocess.run(["bash", "-ec", script], cwd=folder, capture_output=True, text=True, check=False)

    steps = yaml.safe_load(WORKFLOW.read_text())["jobs"]["verify"]["steps"]
    (checkout,) = (step["with"] for step in steps if step.get("with", {}).get("path") == "proposed")
    (guard,) = (step for step in steps if step.get("working-directory") == "proposed")
    assert shell(SETUP.format(change=change, depth=checkout.get("fetch-depth", 1)), tmp_path).returncode == 0
    done = shell(guard["run"], tmp_path / "proposed")
    assert (done.returncode, done.stderr) == (int(bool(named)), "")
    assert named in done.stdout if named else not done.stdout
