"""Several named drafters behind one interface."""

from types import SimpleNamespace

from raydec.core.speculation.proposal import DraftResult
from raydec.drafters.multi import MultiDrafter


def test_the_work_of_all_drafters_is_added_up():
    """The gate pauses after a call that ran no model and gave nothing to verify."""

    def drafter(passes):
        return SimpleNamespace(propose=lambda *_: DraftResult(num_passes=passes, num_rows=10 * passes))

    drafters = MultiDrafter({"default": drafter(2), "other": drafter(3), "unused": drafter(7)})
    result = drafters.propose([SimpleNamespace(drafter="default"), SimpleNamespace(drafter="other")], 1.0)
    assert (result.num_passes, result.num_rows, result.by_drafter["other"].num_passes) == (5, 50, 3)
