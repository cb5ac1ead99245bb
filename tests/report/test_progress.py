import time

import bench


def test_work_that_reports_nothing_is_still_logged_until_the_run_is_over(monkeypatch, capsys):
    monkeypatch.setattr("bench.report.progress.LOG_SECONDS", 0.01)
    bars, deadline = bench.ProgressBars(), time.monotonic() + 60
    bars.opened()
    while "Finding the models and the data: 0:00:" not in capsys.readouterr().err:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    bars.closed()
    time.sleep(0.1)
    capsys.readouterr()
    time.sleep(0.1)
    assert not capsys.readouterr().err
