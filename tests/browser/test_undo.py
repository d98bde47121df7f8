"""Undo and redo, and the tree's rows for earlier versions."""

import random

import pytest
from playwright.sync_api import expect

LINES = "It was a fine morning.\nShe walked to the village.\nNobody was there."
# Each call advances the clock by 10 s, so that every edit is a separate undo group.
FAST_CLOCK = "{ let now = 0; performance.now = () => (now += 10000); }"


def choose_alternative(editor, offset):
    editor.set_selection(offset)
    editor.press_keys("Control+k")
    expect(editor.page.locator(".choice").first).to_be_focused()
    editor.press_keys("ArrowUp", "Enter")
    editor.wait_until_ready()


def test_undo_restores_text_replaced_by_an_alternative(editor):
    editor.get_slider("Length").press("Home")
    editor.get_slider("Pace").press("End")
    editor.textbox.focus()
    editor.type_text(LINES)
    for offset in [len("It was a fine"), 1]:
        choose_alternative(editor, offset)
        chosen = editor.text
        assert "morning.\nShe" not in chosen
        editor.press_keys("Control+z")
        assert editor.text == LINES
        editor.reload()
        editor.press_keys("Control+y")
        assert editor.text == chosen
        editor.press_keys("Control+z")

    typed = editor.text
    editor.page.get_by_label("Title").focus()
    editor.press_keys("Control+z", "Control+z")
    assert editor.text == typed


def test_deleted_text_keeps_its_row_and_the_document_name(editor):
    editor.type_text("He was not there.")
    while editor.text:
        editor.press_keys("Control+Backspace")
    expect(editor.rows).to_have_text(["Blank page", "He was not there.", "Deletion"])
    editor.rows.nth(1).click()
    assert editor.text == "He was not there."
    editor.rows.first.click()
    expect(editor.page.locator("#placeholder")).to_contain_text("in the tree")
    editor.wait_until_saved()
    assert editor.list_documents() == ["He was not there."]


@pytest.mark.parametrize("name", ["Notes", "Title"])
def test_undo_in_a_field_does_not_restore_another_documents_text(editor, name):
    field = editor.page.get_by_role("textbox", name=name, exact=True)
    editor.type_text("First")
    field.focus()
    editor.type_text("Kept secret")
    editor.press_keys(*["Backspace"] * 7, "Control+z")
    expect(field).to_have_value("Kept secret")
    editor.press_keys("Control+Shift+z")
    expect(field).to_have_value("Kept")

    editor.create_document("Second")
    field.focus()
    editor.press_keys("Control+z", "Control+z")
    expect(field).to_have_value("")
    editor.type_text("New")
    editor.press_keys(*["Control+z"] * 4)
    expect(field).to_have_value("")
    editor.press_keys(*["Control+y"] * 4)
    expect(field).to_have_value("New")
    assert editor.text == "Second"


def test_replacing_a_short_word_keeps_a_row_for_the_earlier_version(editor):
    editor.type_text("I saw a cat")
    editor.press_keys(*["Backspace"] * 3)
    editor.type_text("dog")
    editor.select_text("saw")
    editor.type_text("met")
    expect(editor.rows).to_have_text(["Blank page", "I saw a cat", "dog", "met"])
    for index, expected in [(1, "I saw a cat"), (2, "I saw a dog"), (3, "I met a dog")]:
        editor.rows.nth(index).click()
        assert editor.text == expected


class RandomSession:
    """Performs random actions in two tabs, and tracks the expected undo and redo stacks."""

    def __init__(self, tabs, seed):
        self.tabs, self.editor, self.rng = tabs, tabs[0], random.Random(seed)
        self.undos, self.redos, self.seen_texts = [], [], {""}

    def record_change(self, action):
        before = self.editor.text
        action()
        if self.editor.text != before:
            self.undos.append(before)
            self.redos.clear()
        self.seen_texts.add(self.editor.text)

    def draw_offset(self):
        return self.rng.randint(0, len(self.editor.text))

    def insert_text(self):
        self.editor.set_selection(self.draw_offset())
        words = self.rng.choice(["She said so. ", " and then", "\nThe end came", "naïve "])
        self.record_change(lambda: self.editor.page.keyboard.insert_text(words))

    def delete_word(self):
        self.editor.set_selection(self.draw_offset())
        self.record_change(lambda: self.editor.press_keys("Control+Backspace"))

    def generate_text(self):
        self.editor.set_selection(self.draw_offset())
        for key in ["Control+Enter", "Control+Shift+Enter"][: self.rng.randint(1, 2)]:
            self.record_change(
                lambda key=key: (self.editor.press_keys(key), self.editor.wait_until_ready())
            )

    def pick_alternative(self):
        if self.editor.text:
            self.record_change(lambda: choose_alternative(self.editor, self.draw_offset()))

    def rewrite_word(self):
        if words := [word for word in self.editor.text.split() if word.isalpha()]:
            self.editor.select_text(self.rng.choice(words))
            self.editor.press_keys("Control+j")
            self.editor.wait_until_ready()
            key = self.rng.choice(["1", "1", "Escape"]) if self.editor.cards.count() else "Escape"
            self.record_change(lambda: self.editor.press_keys(key))

    def traverse_history(self, key, source, other):
        expected = self.editor.text
        if source:
            other.append(expected)
            expected = source.pop()
        self.editor.textbox.focus()
        self.editor.press_keys(key)
        assert self.editor.text == expected

    def undo_edit(self):
        self.traverse_history("Control+z", self.undos, self.redos)

    def redo_edit(self):
        self.traverse_history("Control+y", self.redos, self.undos)

    def reload_page(self):
        text = self.editor.text
        self.editor.reload()
        assert self.editor.text == text

    def switch_tab(self):
        text = self.editor.text
        self.editor.wait_until_saved()
        self.editor = self.tabs[self.editor is self.tabs[0]]
        self.editor.wait_for_text(text)
        self.editor.page.bring_to_front()


def test_random_actions_are_undoable_and_keep_every_version(open_editor):
    first = open_editor(script=FAST_CLOCK)
    first.get_slider("Length").press("Home")
    first.get_slider("Pace").press("End")
    session = RandomSession([first], seed=1)
    session.insert_text()
    first.wait_until_saved()
    session.tabs.append(open_editor(script=FAST_CLOCK))
    first.page.bring_to_front()

    actions = [
        session.insert_text,
        session.generate_text,
        session.undo_edit,
        session.undo_edit,
        session.redo_edit,
    ] * 2
    actions += [
        session.delete_word,
        session.pick_alternative,
        session.rewrite_word,
        session.reload_page,
        session.switch_tab,
    ]
    for _ in range(4):
        for action in session.rng.sample(actions, len(actions)):
            action()
            # pytest shows this trace if the test fails.
            print(action.__name__, repr(session.editor.text))
    session.reload_page()
    assert session.seen_texts <= set(session.editor.get_versions())
    while session.undos:
        session.undo_edit()
    assert len(session.editor.list_documents()) == 1
