"""The page object that the browser tests and the page's benchmark use."""

import json
import shutil
import subprocess
from pathlib import Path

from playwright.sync_api import Locator, Page, Playwright, expect

OPENING = "It was a fine morning, and the"
# CodeMirror renders only the lines near the viewport, so read the text from its `EditorView`.
# `VIEW` is equivalent to `EditorView.findFromDOM`.
VIEW = "document.querySelector('#text')?.cmTile.root.view"
READ_TEXT = f"({VIEW}?.state.doc.toString() ?? '')"


def build_page() -> None:
    """Bundle the current sources of static/, installing the npm packages if necessary."""
    npm = shutil.which("npm")
    assert npm, "npm was not found on PATH. Bundling the page needs Node.js 26."
    subprocess.run([npm, "run", "--silent", "build"], cwd=Path(__file__).parents[2], check=True)


def find_chromium(playwright: Playwright) -> str:
    return shutil.which("chromium") or playwright.chromium.executable_path


class EditorPage:
    def __init__(self, page: Page, url: str, wait: bool = True) -> None:
        self.page = page
        self.textbox = page.get_by_role("textbox", name="Text", exact=True)
        self.notes = page.get_by_role("textbox", name="Notes")
        self.direction = page.get_by_role("textbox", name="What happens next?")
        self.rows = page.get_by_role("treeitem")
        self.cards = page.locator(".card")
        self.entries = page.locator(".entry span")
        self.notice = page.locator("#notice")
        page.goto(url)
        if wait:
            self.wait_until_ready()

    @property
    def text(self) -> str:
        return self.page.evaluate(READ_TEXT)

    def get_button(self, name: str) -> Locator:
        return self.page.get_by_role("button", name=name, exact=True)

    def get_slider(self, name: str) -> Locator:
        return self.page.get_by_role("slider", name=name, exact=True)

    def press_keys(self, *keys: str) -> None:
        for key in keys:
            self.page.keyboard.press(key)

    def type_text(self, text: str) -> None:
        self.page.keyboard.type(text)

    def paste_text(self, text: str, html: str = "") -> None:
        """Dispatch the paste event that a clipboard holding `text` and `html` would cause."""
        self.textbox.evaluate(
            """(textbox, contents) => {
                const clipboardData = new DataTransfer();
                for (const [type, data] of contents) if (data) clipboardData.setData(type, data);
                const event = new Event("paste", { bubbles: true, cancelable: true });
                textbox.dispatchEvent(Object.assign(event, { clipboardData }));
            }""",
            [["text/plain", text], ["text/html", html]],
        )

    def select_text(self, words: str) -> None:
        """Select the first occurrence of `words`."""
        start = len(self.text[: self.text.index(words)].encode("utf-16-le")) // 2
        self.set_selection(start, start + len(words.encode("utf-16-le")) // 2)

    def set_selection(self, anchor: int, focus: int | None = None) -> None:
        self.page.evaluate(
            f"""(selection) => {{
                {VIEW}.dispatch({{ selection, scrollIntoView: true }});
                {VIEW}.focus();
            }}""",
            {"anchor": anchor, "head": anchor if focus is None else focus},
        )

    def get_candidates(self) -> list[str]:
        expect(self.cards.first).to_be_visible()
        return self.cards.locator(".words").all_text_contents()

    def wait_until(self, condition: str, argument: object = None) -> None:
        """Poll the JavaScript `condition` on `arg`. `wait_for_function` violates the CSP."""
        self.page.evaluate(
            f"""async (arg) => {{
                for (const deadline = Date.now() + 30000; !({condition}); ) {{
                    if (Date.now() > deadline) throw new Error("Timed out at: " + {READ_TEXT});
                    await new Promise((resolve) => setTimeout(resolve, 20));
                }}
            }}""",
            argument,
        )

    def wait_for_text(self, text: str) -> None:
        self.wait_until(f"{READ_TEXT} === arg", text)

    def wait_for_more_text(self, characters: int = 20) -> None:
        self.wait_until(f"{READ_TEXT}.length >= arg", len(self.text) + characters)

    def wait_until_ready(self) -> None:
        """Wait until the websocket is open and no generation is running."""
        # `expect` would retry at intervals of up to 500 ms.
        self.wait_until(
            "document.querySelector('#write[aria-disabled=false] span')?.textContent === 'Write'"
        )

    def wait_until_saved(self, state: str = "disk") -> None:
        """Wait until the document is saved to `state`: "disk", or "browser" for browser storage."""
        self.wait_until(f"document.querySelector('#saving[aria-busy=false][data-state={state}]')")

    def reload(self) -> None:
        self.page.reload()
        self.wait_until_ready()

    def open_more_options(self) -> None:
        if not self.get_button("Compare").is_visible():
            self.page.get_by_text("More options").click()

    def set_option(self, label: str, value: str) -> None:
        field = self.page.get_by_label(label, exact=True)
        self.open_more_options()
        field.fill(value)
        # In Firefox, a blur after `fill` fires no change event.
        field.evaluate("(field) => field.dispatchEvent(new Event('change'))")
        field.blur()

    def generate(self, name: str = "Write") -> str:
        """Click the button `name` with no rate limit, and return the final text."""
        self.get_slider("Pace").press("End")
        if name == "Compare":
            self.open_more_options()
        self.get_button(name).click()
        self.wait_until_ready()
        return self.text

    def fill_and_generate(self, opening: str = OPENING) -> str:
        self.textbox.fill(opening)
        return self.generate()

    def start_streaming(self, name: str = "Write") -> None:
        """Start a generation with no token limit."""
        self.textbox.fill(OPENING)
        self.get_slider("Length").press("End")
        self.get_slider("Pace").fill("5")
        self.textbox.focus()
        self.get_button(name).click()
        if name == "Write":
            self.wait_for_more_text()

    def set_colouring(self, mode: str = "Model", includes_typed_text: bool = True) -> None:
        self.get_button("Colours").click()
        self.page.get_by_role("radio", name=mode).check()
        self.page.get_by_label("Also colour typed text").set_checked(includes_typed_text)
        self.get_button("Colours").click()
        self.textbox.focus()

    def get_highlights(self) -> dict[str, list[str]]:
        """Return the highlighted texts by their classes, such as "generated model-0"."""
        return self.page.evaluate(
            """async () => {
                await new Promise(requestAnimationFrame);
                const spans = document.querySelectorAll(
                    "#text :is(.generated, .typed, .inspected, .rewrite-target)"
                );
                const groups = Map.groupBy(spans, (span) => span.className);
                return Object.fromEntries(
                    [...groups].map(([name, group]) => [name, group.map((x) => x.textContent)])
                );
            }"""
        )

    def wait_for_highlight(self, prefix: str) -> None:
        self.wait_until("document.querySelector(`#text [class^='${arg}']`)", prefix)

    def get_coordinates(self, offset: int) -> tuple[float, float]:
        """Return the viewport coordinates of the centre of the character at `offset`."""
        return self.page.evaluate(
            f"""(offset) => {{
                const {{ left, right, top, bottom }} = {VIEW}.coordsForChar(offset);
                return [(left + right) / 2, (top + bottom) / 2];
            }}""",
            offset,
        )

    def export_document(self, choice: str = "Save with all branches") -> bytes:
        self.get_button("Export").click()
        with self.page.expect_download() as download:
            self.page.get_by_role("button", name=choice).click()
        return Path(download.value.path()).read_bytes()

    def export_library(self) -> bytes:
        self.get_button("Documents").click()
        with self.page.expect_download() as download:
            self.get_button("Export all").click()
        return Path(download.value.path()).read_bytes()

    def list_documents(self) -> list[str]:
        """Open the Documents dialog, and return the names in it."""
        self.get_button("Documents").click()
        expect(self.get_button("New document")).to_be_visible()
        return self.entries.all_text_contents()

    def create_document(self, text: str = "") -> None:
        self.get_button("Documents").click()
        self.get_button("New document").click()
        self.type_text(text)

    def delete_document(self, name: str) -> None:
        """Delete the document `name` in the open Documents dialog."""
        if self.page.locator("#visitor-storage").is_visible():
            self.page.once("dialog", lambda dialog: dialog.accept())
        self.get_button(f"Delete {name}").click()
        expect(self.get_button(f"Delete {name}")).to_be_hidden()

    def get_versions(self) -> list[str]:
        """Return the text at every step of the tree."""
        texts = [b""]
        for step in self.get_steps()[1:]:
            parent, start = texts[step["parent"]], 2 * step["at"]
            rest = parent[start + 2 * step["removed"] :]
            texts.append(parent[:start] + step["text"].encode("utf-16-le") + rest)
        return [text.decode("utf-16-le") for text in texts]

    def get_steps(self) -> list[dict]:
        return json.loads(self.export_document())["steps"]

    def get_last_mix(self) -> dict:
        return self.get_steps()[-1]["tokens"]["mixes"][-1]

    def copy_request_as(self, language: str) -> str:
        self.open_more_options()
        self.get_button(f"Copy as {language}").click()
        expect(self.page.get_by_role("dialog")).to_contain_text("Copied")
        self.press_keys("Escape")
        return self.page.evaluate("navigator.clipboard.readText()")

    def import_file(self, name: str, contents: bytes) -> None:
        if not self.get_button("Import a file…").is_visible():
            self.get_button("Documents").click()
        with self.page.expect_file_chooser() as chooser:
            self.get_button("Import a file…").click()
        chooser.value.set_files({"name": name, "mimeType": "text/plain", "buffer": contents})
