import gc

from bitlathe.compat import collector


def test_the_collector_is_left_as_it_was_found(monkeypatch):
    monkeypatch.setattr(collector, "_allowance", 30_000)
    gc.unfreeze()  # a command that an earlier test ran in this process has frozen it
    usual, kept = gc.get_threshold(), []
    for is_uncounted in (True, False):
        gc.collect(0)
        with collector.collecting_rarely():
            kept.append([[] for _ in range(20_000)])
            assert gc.get_count()[0] > 19_000
            monkeypatch.setattr(gc, "freeze", lambda: kept.append(None))
        assert (kept[-1] is None) == is_uncounted
        assert gc.get_threshold() == usual and not gc.get_freeze_count()
