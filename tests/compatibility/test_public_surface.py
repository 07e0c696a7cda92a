"""What users rely on may grow, and may not shrink or change. `surface.txt` began as all that b0f650f offered."""

import pytest

from tests.compatibility import surface


def test_the_public_surface_only_grows():
    held = surface.read_snapshot()
    found = surface.collect()
    lines = []
    if lost := sorted(held - found):
        lines.append("These were released, and are now removed or changed:")
        lines += [f"  - {entry}" for entry in lost]
        lines.append("Restore them. If only a private name has moved, follow it in tests/compatibility/internals.py.")
    if added := sorted(found - held):
        lines.append(f"These are new. To promise them to users, run `{surface.UPDATE_COMMAND}`:")
        lines += [f"  + {entry}" for entry in added]
    if lines:
        pytest.fail("\n".join(lines), pytrace=False)
