"""Opens the page that `raydec plan --html` writes in Chromium, and checks its JavaScript against the Python planner."""

import shutil

import pytest
from playwright.sync_api import expect

from tests.pages import figures, open_page


def assert_page_matches(page, planned):
    """The page shows six numbers, or only three if the load doesn't fit. Each must equal the report's."""
    shown = figures(page)
    assert len(shown) == (6 if planned["fits"] else 3)
    assert shown == pytest.approx({name: planned[name] for name in shown}, rel=1e-9)


@pytest.mark.slow
def test_the_page_matches_the_command_as_its_controls_change(browser, plan, kimi, tmp_path):
    flags = {"tp": 4, "price": 6, "batch": 3, "acceptance": 0.777, "context": 5000, "assume": ["depth_exponent=0.9"]}
    planned = plan(kimi, html=tmp_path / "plan.html", **flags)
    with open_page(browser, (tmp_path / "plan.html").as_uri()) as page:
        assert_page_matches(page, planned)
        page.get_by_role("slider", name="Batch").press("ArrowRight")
        page.get_by_role("slider", name="Acceptance").fill("0.6")
        page.get_by_label("Context").first.fill("20000")
        flags |= {"batch": 4, "acceptance": 0.6, "context": 20000}
        assert_page_matches(page, plan(kimi, **flags))

        page.select_option("[name=depth]", "2")
        page.select_option("[name=gpu]", label="h100")
        flags |= {"depth": 2, "gpu": "h100", "tp": 8, "pp": 2}
        assert_page_matches(page, plan(kimi, **flags))

        page.get_by_text("Assumptions").click()
        for name, value in (("memory_gb", "70"), ("host_gpus", "4"), ("tflops", "20")):
            page.fill(f"[name={name}]", value)
            flags["assume"].append(f"{name}={value}")
        assert_page_matches(page, plan(kimi, **flags))
        page.select_option("[name=layout]", label="tp 4, pp 1")
        assert_page_matches(page, plan(kimi, **flags | {"tp": 4, "pp": 1}))
        assert "It doesn't fit" in page.inner_text("main")
        page.fill("[name=context]", "0")
        assert page.get_by_role("alert").inner_text().startswith("context: ")
        assert figures(page) == {}


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        pytest.param("qwen3_5_moe", {"drafter": "ngram", "kv_cache_tokens": 5000}, marks=pytest.mark.slow),
        ("gpt_oss", {"max_model_len": 1000, "tp": 2}),
    ],
)
def test_other_cache_kinds_match_on_a_narrow_screen(browser, plan, tiny, tmp_path, family, flags):
    """Covers recurrent state, sliding windows and a draft model. The model's name is HTML, which must stay text."""
    model = shutil.copytree(tiny(family), tmp_path / "<!--<script><" / "script><img src=x>")
    planned = plan(model, html=tmp_path / "plan.html", price=1, batch=2, **{"drafter": tiny()} | flags)
    with open_page(browser, (tmp_path / "plan.html").as_uri(), viewport={"width": 340, "height": 700}) as page:
        assert_page_matches(page, planned)
        assert page.locator("[name=model] option").first.text_content() == str(model)
        assert page.evaluate("document.documentElement.scrollWidth") == 340


@pytest.mark.slow
def test_choices_outlast_other_choices_and_a_reload(browser, plan, kimi, tmp_path):
    plan(kimi, html=tmp_path / "plan.html", price=6)
    with open_page(browser, (tmp_path / "plan.html").as_uri(), viewport={"width": 390, "height": 720}) as page:
        page.get_by_text("Assumptions").click()
        page.fill("[name=tflops]", "-1")
        expect(page.get_by_role("alert")).to_be_in_viewport()
        page.fill("[name=tflops]", "20")
        page.select_option("[name=layout]", label="tp 8, pp 1")
        page.select_option("[name=depth]", "7")
        chosen = figures(page)
        assert "streams that fit in memory, the server's settings let" in page.inner_text("main")

        first_gpu = page.input_value("[name=gpu]")
        page.select_option("[name=gpu]", label="h100")
        assert page.input_value("[name=tflops]") != "20"
        page.select_option("[name=gpu]", first_gpu)
        page.get_by_role("slider", name="Batch").press("End")
        page.get_by_role("slider", name="Batch").press("Home")
        assert figures(page) == chosen
        page.reload()
        assert figures(page) == chosen
