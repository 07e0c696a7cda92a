from dataclasses import fields

import pytest

from raydec.core.errors import SetupError
from raydec.core.settings import ServeSettings


def test_the_api_key_is_the_only_secret_setting():
    assert [setting.name for setting in fields(ServeSettings) if setting.metadata["secret"]] == ["api_key"]


def test_a_repr_leaves_out_the_api_key():
    shown = repr(ServeSettings(model="some/model", api_key="swordfish"))
    assert "some/model" in shown
    assert "swordfish" not in shown


def test_an_error_quotes_a_bad_value_unless_it_is_the_api_key():
    with pytest.raises(SetupError, match="swordfish"):
        ServeSettings(model="some/model", host=["swordfish"])
    with pytest.raises(SetupError, match=r"^api_key must be text$"):
        ServeSettings(model="some/model", api_key=["swordfish"])
