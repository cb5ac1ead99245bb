from bench.records.suites import SUITE, SUITES


def only_standard(monkeypatch, track, *attacks):
    """Make these the only standard attacks of a track, for `auto` and for verdicts."""
    monkeypatch.setitem(SUITES[SUITE], track, dict.fromkeys(attacks, 1))
