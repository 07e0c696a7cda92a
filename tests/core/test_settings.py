import pytest

from raydec.core.errors import SetupError
from raydec.core.setting_spec import setting_specs
from raydec.core.settings import ServeSettings

SPECS = setting_specs(ServeSettings)


def test_the_keys_are_the_only_secret_settings():
    assert [name for name, spec in SPECS.items() if spec.secret] == ["api_key", "admin_key"]


def test_a_repr_leaves_out_the_api_key():
    shown = repr(ServeSettings(model="some/model", api_key="swordfish"))
    assert "some/model" in shown
    assert "swordfish" not in shown


def test_an_error_quotes_a_bad_value_unless_it_is_the_api_key():
    with pytest.raises(SetupError, match="swordfish"):
        ServeSettings(model="some/model", host=["swordfish"])
    with pytest.raises(SetupError, match=r"^api_key must be text$"):
        ServeSettings(model="some/model", api_key=["swordfish"])


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("tp", " 4 ", 4),
        ("depth", "AUTO", "auto"),
        ("depth", "0", 0),
        ("prefix_cache", "Off", False),
        ("revision", 1.5, "1.5"),
        ("drafter", "MTP", "mtp"),
        ("drafter", "Org/Name", "Org/Name"),
    ],
)
def test_a_value_is_converted_to_its_settings_type(name, given, expected):
    assert getattr(ServeSettings(model="some/model", **{name: given}), name) == expected


@pytest.mark.parametrize(
    ("name", "given", "valid_values"),
    [
        ("tp", None, "an integer of at least 1"),
        ("tp", "9" * 5000, "an integer of at least 1"),
        ("port", 65536, "an integer from 1 to 65535"),
        ("depth", -1, "auto or an integer from 0 to 64"),
        ("verifier", "exact", "coupled or rejection"),
        ("prefix_cache", 1, "true or false"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_an_error_lists_the_valid_values(name, given, valid_values):
    with pytest.raises(SetupError, match=f"^{name} must be {valid_values}, not "):
        ServeSettings(model="some/model", **{name: given})


def test_a_setting_that_gives_up_a_promise_says_so_in_its_help():
    assert "gives up the same-tokens promise" in SPECS["verifier"].help
    assert "gives up the same-tokens promise" in SPECS["resident_tokens"].help
    assert "gives up the never-slower promise" in SPECS["depth"].help
