import gc

import pytest

from bitlathe.bench import peers, timing
from bitlathe.bench.results import MILLISECONDS, TOKENS_PER_SECOND, against_first


def test_contenders_take_turns_at_going_first():
    order = []
    samplers = {name: lambda name=name: order.append(name) or 1.0 for name in "abc"}
    timing.interleave(samplers, seconds=0)
    assert "".join(order) == "abc" + "cab" + "bca"


def test_one_slow_round_does_not_move_the_result():
    assert timing.interleave({"a": iter([2.0, 900.0, 1.0]).__next__}, seconds=0) == {"a": 2.0}


def test_the_first_call_is_not_timed_and_quick_work_is_repeated(monkeypatch):
    costs = []
    monkeypatch.setattr(timing, "perf_counter", lambda: sum(costs))
    times = timing.median_seconds({"a": lambda: costs.append(2**-10 if costs else 5.0)}, seconds=0)
    assert times == {"a": 2**-10}
    assert len(costs) > 30


def test_a_failure_leaves_the_collector_on():
    with pytest.raises(ZeroDivisionError):
        timing.interleave({"a": lambda: 1 / 0}, seconds=0)
    assert gc.isenabled()


@pytest.mark.parametrize(("unit", "ratio"), [(MILLISECONDS, 4), (TOKENS_PER_SECOND, 0.25)])
def test_a_ratio_above_one_is_better(unit, ratio):
    result = against_first("work", unit, {"baseline": 8.0, "other": 2.0})
    assert [entry.ratio for entry in result.entries] == [1, ratio]


def test_an_absent_peer_is_skipped_with_its_reason():
    def absent():
        raise peers.Unavailable("not installed")

    assert peers.recruit({"a": lambda: 1, "b": absent}) == ({"a": 1}, {"b": "not installed"})
