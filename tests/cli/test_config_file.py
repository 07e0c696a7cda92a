import pytest

from raydec import SetupError
from raydec.cli.options import merge_settings
from raydec.core.settings import EngineSettings, ServeSettings

CLEAN = "version: 1\nmodel: org/name\nrevision: 1.10\ndepth: 4\nprefix_cache: false\nmax_replicas: 3\n"
EXPECTED = ServeSettings(model="org/name", revision="1.10", depth=4, prefix_cache=False, max_replicas=3)


def read(tmp_path, content, settings_class=ServeSettings, **flags):
    (tmp_path / "c.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return merge_settings(settings_class, tmp_path / "c.yaml", flags)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace(" ", "\xa0"),
        ("# café\n" + CLEAN).encode("cp1252"),
        "---\n" + CLEAN.replace("max_replicas: 3", "max-replicas: '3'  # most").replace("false", "No") + "tp:\n",
    ],
    ids=["clean", "windows", "utf-16", "no-break spaces", "cp1252", "loose spelling"],
)
def test_encodings_and_spellings_give_the_same_settings(tmp_path, content):
    assert read(tmp_path, content) == EXPECTED


def test_flags_override_the_file_and_engine_settings_ignore_server_keys(tmp_path):
    assert read(tmp_path, CLEAN, EngineSettings, depth="auto", tp=None) == EngineSettings(
        model="org/name", revision="1.10", prefix_cache=False
    )


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (CLEAN + "max_replica: 2", "did you mean max_replicas"),
        (CLEAN + "depth: 2", "line 7: depth is set twice"),
        (CLEAN + "tp: [1, 2]", "line 7: tp takes a single value"),
        (CLEAN.replace("version: 1", "version: 2"), "config version 2"),
        ("- a\n- b", "key: value"),
        (CLEAN + "api_key: 'sesame", "not valid YAML"),
        ("", "no model was named"),
    ],
)
def test_a_bad_file_is_refused_without_showing_the_api_key(tmp_path, content, phrase):
    with pytest.raises(SetupError, match=phrase) as caught:
        read(tmp_path, content)
    assert "sesame" not in str(caught.value)
