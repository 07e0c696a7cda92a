"""A request's timeline stays small however many steps it takes."""

from raydec.core.timeline import MAX_WINDOWS, DecodeWindow, RequestTimeline


def test_merging_windows_keeps_the_totals_and_leaves_no_gap():
    timeline = RequestTimeline(0.0)
    for step in range(100):
        timeline.add(DecodeWindow(step, step + 1, proposed=4, drafted=3, accepted=2, max_depth=step))
    windows = timeline.windows
    assert MAX_WINDOWS // 2 < len(windows) <= MAX_WINDOWS
    assert [0] + [window.end for window in windows] == [window.start for window in windows] + [100]
    for window in windows:
        assert window.steps == window.end - window.start
        assert window.proposed == 4 * window.steps
        assert window.drafted == 3 * window.steps
        assert window.accepted == 2 * window.steps
        assert window.max_depth == window.end - 1
