"""A seeded random walk over edits, tabs, browsers and failures loses no text."""

import json
import os
import random
import sys
lazy import resource

import pytest

from tests.browser.editor_page import READ_TEXT
from tests.documents.builders import replay_steps
from tests.serving import Server

CYCLE_COUNT = int(os.environ.get("FUZZ_EFFORT", "1"))
READ_STATE = f"[document.querySelector('#saving').textContent, {READ_TEXT}]"


class RandomWalk:
    """Edits through two servers on one directory. `unstable_server` gets kills and write errors."""

    def __init__(self, editors, stable_server, unstable_server, directory, seed):
        self.editors, self.editor, self.directory = editors, editors[0], directory
        self.stable_server, self.unstable_server = stable_server, unstable_server
        self.random = random.Random(seed)
        self.is_killed = self.is_disk_full = False
        self.fragments = []  # Each fragment must occur in at least one saved version.
        self.saved_check_count = 0

    @property
    def is_on_unstable_server(self):
        return self.editor.page.url.startswith(f"{self.unstable_server.url}/")

    def create_marker(self):
        self.fragments.append(f"§{len(self.fragments)}§")
        return self.fragments[-1]

    def read_versions(self):
        [path] = self.directory.glob("*.json")
        return replay_steps(json.loads(path.read_bytes()))

    def check_saved_label(self):
        label, text = self.editor.page.evaluate(READ_STATE)
        if label == "Saved":
            assert text in self.read_versions()
            self.saved_check_count += 1

    def open_on_server(self, server):
        self.editor.page.goto("about:blank")
        self.editor.page.goto(f"{server.url}/#token={server.token}")
        self.editor.wait_until_ready()

    def type_marker(self):
        self.editor.textbox.press(self.random.choice(["Control+Home", "Control+End"]))
        self.editor.page.keyboard.insert_text(self.create_marker())

    def generate_text(self):
        if not (self.is_killed and self.is_on_unstable_server):
            self.editor.wait_until_ready()
            self.editor.textbox.press("Control+End")
            self.fragments.append(self.editor.generate().rpartition("§")[2])

    def undo_edit(self):
        self.editor.textbox.press("Control+z")

    def edit_markdown(self):
        with (self.directory / "Walk.md").open("a", encoding="utf-8") as file:
            file.write(self.create_marker())

    def switch_editor(self):
        self.editor = self.random.choice([tab for tab in self.editors if tab is not self.editor])

    def wait_for_save(self):
        is_failing = self.is_on_unstable_server and (self.is_killed or self.is_disk_full)
        self.editor.wait_until("document.querySelector('#saving[aria-busy=false]')")
        if not is_failing:
            self.editor.wait_until_saved()

    def change_port(self):
        is_stable_next = self.is_killed or self.is_on_unstable_server
        self.open_on_server(self.stable_server if is_stable_next else self.unstable_server)

    def toggle_server(self):
        self.unstable_server.start() if self.is_killed else self.unstable_server.kill()
        self.is_killed, self.is_disk_full = not self.is_killed, False

    def toggle_full_disk(self):
        """Toggle an RLIMIT_FSIZE of 100 bytes on `unstable_server`, to simulate a full disk."""
        if not self.is_killed:
            self.is_disk_full = not self.is_disk_full
            limit = 100 if self.is_disk_full else resource.RLIM_INFINITY
            limits = (limit, resource.RLIM_INFINITY)
            resource.prlimit(self.unstable_server.process.pid, resource.RLIMIT_FSIZE, limits)

    def run_round(self):
        actions = [self.type_marker] * 4 + [self.switch_editor, self.wait_for_save] * 2
        actions += [self.generate_text, self.undo_edit, self.edit_markdown]
        for action in self.random.sample(actions, len(actions)):
            action()
            print(action.__name__, self.editors.index(self.editor), repr(self.editor.text))
            self.check_saved_label()


@pytest.mark.skipif(sys.platform != "linux", reason="It sets another process's resource limit.")
def test_random_walk_loses_no_text(
    open_editor, server, documents_directory, allowed_console_errors
):
    allowed_console_errors += ["Failed to load resource"]
    with Server("austen") as unstable_server:
        first = open_editor(unstable_server.url)
        first.page.get_by_label("Title").fill("Walk")
        first.wait_until_saved()
        editors = [first, *(open_editor(unstable_server.url, profile=index) for index in (0, 1))]
        for editor in editors:
            editor.get_slider("Length").press("Home")
        walk = RandomWalk(editors, server, unstable_server, documents_directory, seed=1)
        for _ in range(CYCLE_COUNT):
            walk.run_round()
            walk.toggle_full_disk()
            walk.run_round()
            walk.toggle_server()
            walk.run_round()
            walk.change_port()
            walk.run_round()
            walk.toggle_server()
            walk.run_round()

        # Text typed during an outage stays in that origin's browser storage, so load both origins.
        for walk.editor in editors:
            for origin in [unstable_server, server][:: 1 if walk.is_on_unstable_server else -1]:
                walk.editor.wait_until_saved()
                walk.open_on_server(origin)
                walk.editor.wait_until_saved()
                walk.check_saved_label()
        for editor in editors:
            editor.wait_for_text((documents_directory / "Walk.md").read_text("utf-8"))
            editor.page.close()

    versions = walk.read_versions()
    assert [text for text in walk.fragments if not any(text in v for v in versions)] == []
    assert walk.saved_check_count > 2 * len(editors)
