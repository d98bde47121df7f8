"""The New voice dialog."""

import io
import os

import docx
import pytest
from playwright.sync_api import expect

from tests.browser.test_access import assert_accessible
from tests.browser.test_key import KEY, submit_key
from tests.browser.test_recall import NAMES, STORY
from tests.hub.test_larger_voices import bundled, hub, serve  # noqa: F401
from tests.serving import Server

DROP = """([name, text]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([text], name));
    const drop = new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true });
    document.querySelector("#channels").dispatchEvent(drop);
}"""


@pytest.fixture(scope="module")
def models_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("voices")


@pytest.fixture(scope="module")
def server(private_directories, models_directory):
    environment = os.environ | {"PLAYGROUND_MODELS": str(models_directory)}
    with Server("general", "austen", "--api-key", KEY, env=environment) as running:
        yield running


@pytest.fixture
def editor(open_editor, allowed_console_errors):
    allowed_console_errors += [
        "HTTP Authentication failed",
        "Failed to load resource",
    ]
    opened = open_editor(wait=False, is_owner=False)
    submit_key(opened, KEY)
    opened.wait_until_ready()
    return opened


def test_voice_from_the_document_is_soloed_and_removable(editor, models_directory):
    editor.fill_and_generate()
    earlier = editor.get_last_mix()
    editor.import_file("Flour.txt", STORY.encode())
    editor.wait_for_text(STORY)
    editor.get_button("New voice").click()
    assert_accessible(editor)
    editor.type_text("Zoë's own")
    editor.press_keys("Enter")
    expect(editor.page.locator(".channel").first).to_contain_text("Your voice, from Flour")
    expect(editor.textbox).to_be_focused()
    assert (models_directory / "Zoë's own/text.txt").read_text("utf-8").strip() == STORY.strip()

    editor.create_document()
    editor.get_slider("Length").fill("7")
    editor.set_option("Seed", "1")
    assert NAMES.search(editor.fill_and_generate('"Where is the flour?" said'))
    assert editor.get_last_mix()["models"] == [[1, "Zoë's own"]]
    editor.page.once("dialog", lambda dialog: dialog.accept())
    editor.get_button("Remove Zoë's own").click()
    expect(editor.page.locator(".channel")).to_have_count(2)
    assert not (models_directory / "Zoë's own").exists()
    editor.generate("Again")
    assert editor.get_last_mix() == earlier


def test_voice_errors_name_their_cause_and_preserve_the_form(editor, models_directory):
    error, name = editor.page.locator("#voice-fault"), editor.page.get_by_label("Name", exact=True)
    editor.get_button("New voice").click()
    editor.page.keyboard.insert_text(STORY[:500])
    editor.get_button("Make the voice").click()
    expect(error).to_contain_text("2,000")
    editor.page.get_by_label("Your writing").fill(STORY)
    for bad, cause in [("Austen", "taken"), ("a/b", "The name has")]:
        name.fill(bad)
        editor.get_button("Make the voice").click()
        expect(error).to_contain_text(cause)
    name.fill("pasted")
    editor.page.get_by_label("Built on").select_option("austen")
    editor.get_button("Make the voice").click()
    expect(editor.get_button("Solo pasted")).to_have_attribute("aria-pressed", "true")
    assert '"austen"' in (models_directory / "pasted/instant.json").read_text()


def test_voice_is_created_from_dropped_and_selected_files(editor, models_directory):
    editor.page.evaluate(DROP, ["first.md", "The first file."])
    document, saved = docx.Document(), io.BytesIO()
    document.add_paragraph(STORY)
    document.save(saved)
    files = {"NOVEL.DOCX": saved.getvalue(), "old.txt": "Café.\r\n".encode("cp1252"), "x.txt": b"x"}
    with editor.page.expect_file_chooser() as chooser:
        editor.get_button("Choose files…").click()
    chooser.value.set_files([{"name": k, "mimeType": "", "buffer": v} for k, v in files.items()])
    editor.get_button("Leave out x.txt").click()
    editor.get_button("Make the voice").click()
    expect(editor.page.locator("#encoding-hint")).to_contain_text("old.txt")
    editor.get_button("Cancel").click()
    expect(editor.page.locator("#voice-fault")).to_contain_text("old.txt")
    assert_accessible(editor)
    editor.get_button("Make the voice").click()
    editor.get_button("Use this encoding").click()
    expect(editor.get_button("Solo my voice")).to_have_attribute("aria-pressed", "true")
    text = (models_directory / "my voice/text.txt").read_text("utf-8")
    assert text.split() == f"The first file. {STORY} Café.".split()


def test_voice_creation_is_disabled_without_authorization(open_editor, serve):  # noqa: F811
    with serve("general", "--behind-proxy") as server:
        editor = open_editor(server.url, is_owner=False)
        editor.get_button("New voice").click()
        expect(editor.page.locator("#voice-fault")).to_contain_text("with its token")
        expect(editor.get_button("Make the voice")).to_be_disabled()
        expect(editor.page.locator("#show-bases")).to_be_hidden()
        editor.page.close()
