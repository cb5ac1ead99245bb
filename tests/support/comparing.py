"""Records, less what differs between two runs of one cell."""

import pytest

VARYING = {"cost": {"seconds", "peak_memory"}, "provenance": {"created", "matrix"}, "price": {"latency_ratio"}}


def same(record):
    return record.model_dump(exclude=VARYING)


def close(value, tolerance):
    if isinstance(value, dict):
        return {key: close(item, tolerance) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(close(item, tolerance) for item in value)
    return pytest.approx(value, rel=tolerance, abs=tolerance) if isinstance(value, float) else value
