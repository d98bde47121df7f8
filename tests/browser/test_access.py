"""Accessibility, themes, phones, and the Content-Security-Policy."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.browser.editor_page import OPENING

AXE = Path(__file__).parents[2] / "node_modules/axe-core/axe.min.js"
PHONE = {"viewport": {"width": 360, "height": 720}, "has_touch": True, "is_mobile": True}


def assert_accessible(editor):
    assert AXE.exists(), "Run `npm ci` to install axe-core."
    if not editor.page.evaluate("'axe' in window"):
        editor.page.evaluate(AXE.read_text())
    # `resultTypes` runs every rule, but skips describing the nodes that pass.
    violations = editor.page.evaluate(
        "axe.run({ resultTypes: ['violations'] }).then((results) => results.violations)"
    )
    assert [(rule["id"], node["html"]) for rule in violations for node in rule["nodes"]] == []


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_axe_reports_no_violations_in_any_state(open_editor, scheme):
    editor = open_editor(color_scheme=scheme)
    assert_accessible(editor)
    editor.set_option("Seed", "1")
    editor.fill_and_generate()
    editor.press_keys("Control+k")
    expect(editor.page.locator("#alternatives")).to_be_visible()
    assert_accessible(editor)
    editor.press_keys("Escape", "Control+Home")
    editor.type_text("# A *first* chapter\n")
    editor.press_keys("Control+f")
    editor.type_text("the")
    editor.get_button("Colours").click()
    expect(editor.page.locator("#outline button")).to_be_visible()
    assert_accessible(editor)
    editor.generate("Compare")
    editor.get_button("Export").click()
    assert_accessible(editor)
    for name in ["Copy as curl", "Documents", "Keyboard shortcuts"]:
        editor.get_button(name).click()
        expect(editor.page.get_by_role("dialog")).to_be_visible()
        assert_accessible(editor)
        editor.page.get_by_role("dialog").get_by_role("button", name="Close").click()


def test_theme_matches_system_preference_until_overridden(open_editor):
    editor = open_editor(color_scheme="dark")
    body = editor.page.locator("body")
    expect(body).to_have_css("background-color", "rgb(27, 26, 24)")
    editor.get_button("Dark theme").click()
    editor.reload()
    expect(body).to_have_css("background-color", "rgb(253, 251, 247)")


def test_phone_layout_supports_generation_steering_and_alternatives(open_editor):
    editor = open_editor(**PHONE)
    editor.textbox.fill(OPENING)
    editor.get_button("Mixer").tap()
    editor.get_slider("Length").press("End")
    editor.get_button("Write").tap()
    editor.get_button("Solo austen").tap()
    editor.wait_for_more_text()
    for control in [editor.textbox, editor.get_button("Stop"), editor.get_slider("austen weight")]:
        expect(control).to_be_in_viewport()
    assert_accessible(editor)
    editor.get_button("Tree").tap()
    editor.rows.nth(1).tap()
    assert editor.text == OPENING
    editor.get_button("Alternatives").tap()
    expect(editor.page.locator("#alternatives")).to_be_in_viewport(ratio=1)
    assert editor.page.evaluate("document.body.scrollWidth") == 360


def test_phone_layout_has_no_overlapping_or_clipped_controls(open_editor):
    editor = open_editor(**PHONE | {"viewport": {"width": 390, "height": 720}})
    editor.textbox.fill(OPENING)
    editor.get_button("Mixer").tap()
    for name in ["holmes", "fairytale"]:
        editor.get_slider(f"{name} weight").press("End")
    expect(editor.page.locator(".chip")).to_have_count(5)
    for chip in editor.page.locator(".chip").all():
        expect(chip).to_be_in_viewport(ratio=1)
    editor.get_button("Branch").tap()
    for height in [720, 400]:
        editor.page.set_viewport_size({"width": 390, "height": height})
        button, mixer = editor.get_button("Mixer"), editor.page.locator("#mixer")
        assert (
            button.bounding_box()["y"] + button.bounding_box()["height"]
            <= mixer.bounding_box()["y"]
        )
        expect(button).to_be_in_viewport(ratio=1)

    document = json.loads(editor.export_document())
    documents = [
        document | {"id": f"d{n}", "updated": n, "title": f"No. {n}"} for n in range(1, 31)
    ]
    library = {"format": "playground-library", "version": 1, "documents": documents}
    editor.import_file("all.json", json.dumps(library).encode())
    expect(editor.entries).to_have_count(31, timeout=60_000)
    editor.entries.last.tap()
    assert editor.list_documents()[:2] == [OPENING, "No. 30"]
    expect(editor.entries.first).to_be_in_viewport(ratio=1)


def test_compare_and_find_fit_a_320_pixel_screen(open_editor):
    editor = open_editor(**PHONE | {"viewport": {"width": 320, "height": 640}})
    editor.textbox.fill(OPENING)
    editor.get_button("Find and replace").tap()
    editor.press_keys("Control+e")
    expect(editor.cards).to_have_count(3)
    elements = editor.page.locator(":is(#top, #workspace) :is(button, input, .card):visible")
    boxes = elements.evaluate_all(
        "(all) => all.map((x) => [x.outerHTML, x.getBoundingClientRect()])"
    )
    assert len(boxes) > 20
    assert [html for html, box in boxes if box["left"] < 0 or box["right"] > 320] == []
    expect(editor.get_button("Branch")).to_be_in_viewport(ratio=1)


def test_tab_key_focuses_every_panel(editor):
    reached = set()
    for _ in range(80):
        editor.press_keys("Tab")
        reached.add(editor.page.evaluate("document.activeElement.id"))
    assert {
        "text",
        "title",
        "show-documents",
        "direction",
        "write",
        "match",
        "notes-text",
        "temp",
        "tree",
    } <= reached


def test_dialogs_focus_their_main_control_without_autofocus(editor):
    expect(editor.page.locator("[autofocus]")).to_have_count(0)
    for button, control in [("Documents", "#new"), ("New voice", "#voice-text")]:
        editor.get_button(button).click()
        expect(editor.page.locator(control)).to_be_focused()
        editor.press_keys("Escape")
        expect(editor.get_button(button)).to_be_focused()


def test_shortcuts_are_listed_and_trigger_their_commands(editor):
    editor.press_keys("Control+/")
    expect(editor.page.get_by_role("dialog")).to_contain_text("Write at the cursor")
    editor.press_keys("Escape", "Control+e")
    expect(editor.cards.first).to_contain_text("The blend")
    editor.press_keys("Alt+Enter")
    expect(editor.cards.first).to_contain_text("Branch 1")
    editor.press_keys("Escape", "Escape")
    expect(editor.cards).to_have_count(0)
    editor.get_slider("Pace").focus()
    editor.press_keys("Escape")
    expect(editor.textbox).to_be_focused()


def test_all_resources_are_same_origin_under_a_strict_csp(editor, server):
    requested = []
    editor.page.on("request", lambda request: requested.append(request.url))
    policy = editor.page.reload().headers["content-security-policy"]
    editor.wait_until_ready()
    assert "default-src 'self'" in policy
    assert "unsafe" not in policy
    assert {url.startswith(server.url) for url in requested} == {True}
