"""Runs the main browser tests again in Firefox, over WebDriver BiDi."""

# ruff: noqa: F401

import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests.browser.test_branches import test_picking_a_branch_keeps_all_candidates_in_the_tree
from tests.browser.test_editing import (
    test_lines_split_and_join,
    test_random_editing_matches_a_textarea,
)
from tests.browser.test_manuscript import (
    test_find_and_replace_covers_text_outside_the_viewport,
    test_markdown_is_displayed_as_formatting_with_delimiters_only_at_the_cursor,
    test_outline_lists_headings_with_word_counts_and_navigates_to_them,
    test_paste_converts_rich_text_to_markdown,
    test_shortcuts_set_the_style_of_text_typed_next,
)
from tests.browser.test_rewrite import test_space_presses_the_focused_use_button
from tests.browser.test_tabs import test_tabs_merge_each_others_edits_and_preserve_their_cursors
from tests.browser.test_tokens import (
    test_alternative_replaces_only_its_paragraph_and_reports_the_word_count,
)
from tests.browser.test_undo import (
    test_undo_in_a_field_does_not_restore_another_documents_text,
)
from tests.browser.test_writing import (
    test_write_streams_at_the_cursor,
)


@pytest.fixture(scope="module")
def browser(playwright, tmp_path_factory):
    firefox = shutil.which("firefox-esr") or shutil.which("firefox")
    assert firefox, "Neither firefox-esr nor firefox is on PATH. `make test` installs it on Debian."
    command = [sys.executable, str(Path(__file__).with_name("firefox_launcher.py")), firefox]
    launcher = tmp_path_factory.mktemp("firefox") / "launch"
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    launcher.chmod(0o700)
    with playwright.firefox.launch(channel="moz-firefox", executable_path=launcher) as browser:
        yield browser
