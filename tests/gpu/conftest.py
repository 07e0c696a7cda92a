import pytest

pytest.importorskip("triton", reason="Triton has builds only for Linux")
