"""The file that `raydec plan --html` writes, in Chromium."""

import shutil

import pytest

from tests.pages import figures, open_page


def assert_equal(page, planned):
    shown = figures(page)
    assert len(shown) == (6 if planned["fits"] else 3)
    assert shown == pytest.approx({name: planned[name] for name in shown}, rel=1e-9)


def test_the_pages_figures_equal_the_commands(browser, plan, kimi, tmp_path):
    flags = {"tp": 4, "price": 6, "batch": 3, "acceptance": 0.777, "context": 5000, "assume": ["depth_exponent=0.9"]}
    planned = plan(kimi, html=tmp_path / "plan.html", **flags)
    with open_page(browser, (tmp_path / "plan.html").as_uri()) as page:
        assert_equal(page, planned)
        page.get_by_role("slider", name="Batch").press("ArrowRight")
        page.get_by_role("slider", name="Acceptance").fill("0.6")
        page.get_by_label("Context").first.fill("20000")
        assert_equal(page, plan(kimi, **(flags := flags | {"batch": 4, "acceptance": 0.6, "context": 20000})))
        page.select_option("[name=depth]", "2")
        page.select_option("[name=gpu]", label="h100")
        assert_equal(page, plan(kimi, **(flags := flags | {"depth": 2, "gpu": "h100", "tp": 8, "pp": 2})))
        page.get_by_text("Assumptions").click()
        for name, value in (("memory_gb", "70"), ("host_gpus", "4"), ("tflops", "20")):
            page.fill(f"[name={name}]", value)
            flags["assume"].append(f"{name}={value}")
        assert_equal(page, plan(kimi, **flags))
        page.select_option("[name=layout]", label="tp 4, pp 1")
        assert_equal(page, plan(kimi, **flags | {"tp": 4, "pp": 1}))
        assert "It doesn't fit" in page.inner_text("main")
        page.fill("[name=context]", "0")
        assert (page.get_by_role("alert").inner_text().startswith("context: "), figures(page)) == (True, {})


@pytest.mark.parametrize(
    ("family", "flags"),
    [("qwen3_5_moe", {"drafter": "ngram", "kv_cache_tokens": 5000}), ("gpt_oss", {"max_model_len": 1000, "tp": 2})],
)
def test_state_windows_and_a_draft_model_under_a_name_that_is_markup(browser, plan, tiny, tmp_path, family, flags):
    model = shutil.copytree(tiny(family), tmp_path / "<!--<script><" / "script><img src=x>")
    planned = plan(model, html=tmp_path / "plan.html", price=1, batch=2, **{"drafter": tiny()} | flags)
    with open_page(browser, (tmp_path / "plan.html").as_uri(), viewport={"width": 340, "height": 700}) as page:
        assert_equal(page, planned)
        assert page.locator("[name=model] option").first.text_content() == str(model)
        assert page.evaluate("document.documentElement.scrollWidth") == 340
