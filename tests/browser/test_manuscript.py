"""Italics and bold, the outline, the word count, find and replace, and spelling checks."""

from playwright.sync_api import expect

from tests.browser.test_editing import paste_from_clipboard

WORD_HTML = """<html><head><style>p.MsoNormal {margin: 0} span.s1 {font-weight: 700}</style></head>
<body><h1><b>One</b></h1><p class=MsoNormal style='text-indent: .5in'>She read <i>War and
Peace </i>twice,<o:p></o:p> <span class=s1>never</span> aloud.</p></body></html>"""
FILLER = "She walked on, and said nothing at all about it.\n" * 300


def test_markdown_is_displayed_as_formatting_with_delimiters_only_at_the_cursor(editor):
    editor.paste_text("# One\nA *very* **bold** _move_, 2 \\* 3.\n")
    lines = editor.page.locator(".cm-line")
    expect(lines).to_have_text(["One", "A very bold move, 2 * 3.", ""])
    expect(editor.textbox.get_by_text("very", exact=True)).to_have_css("font-style", "italic")
    expect(editor.textbox.get_by_text("bold", exact=True)).to_have_css("font-weight", "700")
    editor.set_selection(editor.text.index("ery"))
    expect(lines.nth(1)).to_have_text("A *very* bold move, 2 * 3.")


def test_shortcuts_toggle_italics_and_bold_as_single_undo_steps(editor):
    editor.type_text("She read it twice.")
    editor.select_text("read it ")
    editor.press_keys("Control+i")
    assert editor.text == "She *read it* twice."
    editor.select_text("it")
    editor.get_button("Bold").click()
    assert editor.text == "She *read **it*** twice."
    expect(editor.get_button("Bold")).to_have_attribute("aria-pressed", "true")
    editor.press_keys("Control+b", "Control+i")
    assert editor.text == "She *read* it twice."
    editor.press_keys(*["Control+z"] * 3)
    assert editor.text == "She *read it* twice."
    editor.press_keys("Control+z")
    assert editor.text == "She read it twice."


def test_shortcuts_set_the_style_of_text_typed_next(editor):
    for keys, text in [([], "He "), (["Control+i"], "did not "), (["Control+i"], "go ")]:
        editor.press_keys(*keys)
        editor.type_text(text)
    editor.press_keys("Control+b", "Control+b", "Control+b")
    editor.type_text("home\nat all")
    editor.press_keys("Control+Shift+h")
    assert editor.text == "He *did not* go **home**\n# at all"
    editor.set_selection(len("He *did"))
    editor.press_keys("Enter")
    assert editor.text.startswith("He *did*\n*not* go")


def test_italicized_generated_text_keeps_its_colours(editor):
    editor.get_slider("Length").press("Home")
    editor.fill_and_generate()
    expected = {name: "".join(texts) for name, texts in editor.get_highlights().items()}
    editor.textbox.focus()
    editor.press_keys("Control+a", "Control+i")
    assert editor.text.startswith("*It was")
    assert {name: "".join(texts) for name, texts in editor.get_highlights().items()} == expected


def test_paste_converts_rich_text_to_markdown(editor):
    editor.paste_text("One\r\nShe read War and Peace twice, never aloud.", WORD_HTML)
    expected = "# One\nShe read *War and Peace* twice, **never** aloud."
    assert editor.text == expected
    editor.press_keys("Control+a", "Control+x", "Control+v")
    assert editor.text == expected


def test_system_clipboard_preserves_italics_on_copy_and_paste(editor):
    paste_from_clipboard(editor, "a b <c>", "<p>a <span style='font-style:italic'>b</span> &lt;c>")
    assert editor.text == "a *b* <c>"
    editor.press_keys("Control+a", "Control+c")
    other = editor.page.context.new_page()
    other.set_content("<div contenteditable></div>")
    other.press("div", "Control+v")
    expect(other.locator("div").first).to_have_text("a b <c>")
    expect(other.locator("i")).to_have_text("b")


def test_outline_lists_headings_with_word_counts_and_navigates_to_them(editor):
    editor.paste_text(f"# One\n{FILLER}## The *ferry*\n{FILLER}# Two\nIt’s over—done.")
    entries = editor.page.locator("#outline button")
    expect(entries).to_have_text(["One6,003", "The ferry3,002", "Two4"])
    expect(editor.page.locator("#word-count")).to_have_text("6,007 words")
    entries.nth(1).click()
    expect(editor.page.locator(".heading", has_text="ferry")).to_be_in_viewport()
    expect(entries.nth(1)).to_have_attribute("aria-current", "true")
    editor.type_text(" home")
    expect(entries.nth(1)).to_have_text("The ferry home3,003")
    editor.press_keys("Shift+Home")
    expect(editor.page.locator("#word-count")).to_have_text("3 of 6,008 words")


def test_find_and_replace_covers_text_outside_the_viewport(editor):
    original = f"Ann’s (cat)\n{FILLER}ann's (cat) Annie\n{FILLER}The end"
    editor.paste_text(original)
    status = editor.page.locator("#find-status")
    editor.press_keys("Control+f")
    editor.type_text("ann's (")
    expect(status).to_have_text("2 matches")
    editor.press_keys("Enter", "Enter")
    expect(status).to_have_text("2 of 2 matches")
    expect(editor.page.locator(".cm-line", has_text="Annie")).to_be_in_viewport()

    editor.page.get_by_role("textbox", name="Find").fill("ann")
    editor.page.get_by_label("Whole words").check()
    editor.page.get_by_label("Replace with").fill("$& Jo")
    editor.get_button("Replace all").click()
    expect(status).to_have_text("Replaced 2 matches")
    assert editor.text == original.replace("Ann’", "$& Jo’").replace("ann'", "$& Jo'")
    expect(editor.rows).to_have_count(3)
    editor.press_keys("Escape")
    expect(status).to_have_count(0)
    expect(editor.textbox).to_be_focused()
    editor.press_keys("Control+z")
    assert editor.text == original


def test_tab_into_the_text_keeps_the_cursor_in_view(editor):
    editor.paste_text(f"{FILLER}The end")
    last_line = editor.page.locator(".cm-line", has_text="The end")
    expect(last_line).to_be_in_viewport()
    editor.get_button("Colours").focus()
    editor.press_keys("Tab")
    expect(editor.textbox).to_be_focused()
    editor.get_highlights()  # Waits for the next frame.
    expect(last_line).to_be_in_viewport()
    editor.type_text("!")
    assert editor.text == f"{FILLER}The end!"


def test_spelling_checks_are_enabled_for_the_text_and_the_notes(editor):
    for field in [editor.textbox, editor.notes]:
        expect(field).to_have_js_property("spellcheck", True)
