"""Load time and frame times of the page, with a 150,000-word book that has 500 branches.

Run `python -m benchmarks.page`. It fails if a frame takes over 50 ms, or opening over a second.
"""

import itertools
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import BrowserType, Page, sync_playwright

from tests.browser.editor_page import READ_TEXT, EditorPage, build_page, find_chromium
from tests.serving import Server

WORD_COUNT = 150_000
BRANCH_COUNT = 500
BRANCHES_PER_CHAPTER = 10
MAX_FRAME_MS = 50
MAX_OPEN_MS = 1000
STREAM_SECONDS = 3
LEXICON = "the of and to a she he was not her it in that with letter morning sister walked thought"

# Records the interval between animation frames, which is 16.7 ms unless the page blocks one.
FRAME_TIMER_SCRIPT = """() => {
    let previousTime = performance.now();
    const frameTimes = [];
    window.takeFrameTimes = () => frameTimes.splice(0);
    requestAnimationFrame(function recordFrame() {
        const time = performance.now();
        frameTimes.push(time - previousTime);
        previousTime = time;
        requestAnimationFrame(recordFrame);
    });
}"""
# Resolves to the time from the start of navigation to the frame after the text is first painted.
OPEN_TIMER_SCRIPT = """window.openTime = (async () => {
    const isRendered = () => document.querySelector("#text")?.textContent.length > 100;
    while (!isRendered()) await new Promise(requestAnimationFrame);
    await new Promise(requestAnimationFrame);
    return performance.now();
})()"""
STREAM_SCRIPT = """async (seconds) => {
    const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));
    await sleep(1);
    takeFrameTimes();
    document.querySelector("#write").click();
    await sleep(seconds);
    if (document.body.matches(".running")) document.querySelector("#write").click();
    await sleep(0.5);
    return takeFrameTimes();
}"""


def create_document() -> dict:
    """Return a book whose forks each have a typed sentence and two continuations."""
    rng = random.Random(0)
    mix = {"blend": "mixture", "models": [[0.5, "austen"], [0.5, "shakespeare"]]}

    def draw_words(word_count: int) -> list[str]:
        return [f" {word}" for word in rng.choices(LEXICON.split(), k=word_count)]

    def create_passage(word_count: int) -> dict:
        texts = [text for _ in range(4) for text in [*draw_words(word_count // 4), ".\n\n"]]
        tokens = {
            "ends": list(itertools.accumulate(map(len, texts))),
            "logprobs": [round(-rng.expovariate(0.3), 2) for _ in texts],
            "mixOf": [0] * len(texts),
            "leaders": rng.choices([0, 1], k=len(texts)),
            "mixes": [mix],
        }
        return {"text": "".join(texts), "tokens": tokens}

    steps: list[dict] = [{"parent": None, "at": 0, "removed": 0, "text": ""}]
    length = 0
    for index in range(BRANCH_COUNT):
        chapter_index, position = divmod(index, BRANCHES_PER_CHAPTER)
        heading = "" if position else f"# Chapter {chapter_index + 1}\n\n"
        typed = f"{heading}She *never*{''.join(draw_words(18))}."
        steps.append({"parent": len(steps) - 1, "at": length, "removed": 0, "text": typed})
        fork = {"parent": len(steps) - 1, "at": length + len(typed), "removed": 0}
        steps += [fork | create_passage(WORD_COUNT // BRANCH_COUNT - 20) for _ in range(2)]
        length += len(typed) + len(steps[-1]["text"])
    header = {"format": "playground-document", "version": 1, "title": "Benchmark"}
    return header | {"head": len(steps) - 1, "steps": steps}


@contextmanager
def run_chromium(executable: str) -> Iterator[str]:
    """Yield the DevTools URL of a browser that outlives Playwright's connections to it."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        flags = ["--headless", "--no-sandbox", "--window-size=1440,1040"]
        flags += ["--disable-background-networking", "--no-first-run"]
        flags += ["--remote-debugging-port=0", f"--user-data-dir={profile}", "about:blank"]
        with subprocess.Popen([executable, *flags], stderr=subprocess.PIPE, text=True) as process:
            try:
                yield next(m[0] for line in process.stderr if (m := re.search(r"ws://\S+", line)))
            finally:
                process.terminate()


def measure_opening(page: Page, url: str) -> float:
    page.goto("about:blank")
    page.add_init_script(OPEN_TIMER_SCRIPT)
    page.goto(url)
    return page.evaluate("openTime")


def measure_typing(page: Page, navigation_key: str) -> list[float]:
    page.focus("#text")
    page.evaluate("takeFrameTimes()")
    page.keyboard.press(navigation_key)
    page.keyboard.type("She had never been so surprised in her life.\n" * 3, delay=30)
    page.wait_for_timeout(1500)  # Include the frames of the saves that follow.
    return page.evaluate("takeFrameTimes()")


def measure_scrolling(page: Page, selector: str) -> list[float]:
    page.hover(selector)
    page.evaluate("takeFrameTimes()")
    for distance in [120] * 60 + [3000] * 20 + [-3000] * 20:
        page.mouse.wheel(0, distance)
        page.wait_for_timeout(16)
    return page.evaluate("takeFrameTimes()")


def measure_streaming(page: Page, chromium: BrowserType, devtools_url: str) -> list[float]:
    """Playwright disconnects meanwhile, since copying each message to it takes half a core."""
    page.press("#text", "Control+End")
    page.evaluate(f"() => {{ window.frameTimes = ({STREAM_SCRIPT})({STREAM_SECONDS}) }}")
    page.context.browser.close()
    time.sleep(STREAM_SECONDS + 2)
    page = chromium.connect_over_cdp(devtools_url).contexts[0].pages[0]
    word_count = len(page.evaluate(READ_TEXT).split())
    print(f"Streamed at {page.text_content('#speed')}, to {word_count:,} words")
    assert word_count > WORD_COUNT + 1000, f"Only {word_count - WORD_COUNT} words were streamed."
    return page.evaluate("frameTimes")


def main() -> int:
    build_page()
    with (
        Server() as server,
        sync_playwright() as playwright,
        run_chromium(find_chromium(playwright)) as devtools_url,
    ):
        browser = playwright.chromium.connect_over_cdp(devtools_url)
        page = browser.contexts[0].pages[0]
        owner_url = f"{server.url}/#token={server.token}"
        editor = EditorPage(page, owner_url)
        editor.import_file("benchmark.json", json.dumps(create_document()).encode())
        editor.wait_until(f"{READ_TEXT}.length > arg", WORD_COUNT)
        editor.wait_until_saved()
        print(f"Chromium {browser.version}, {len(editor.text.split()):,} words")
        with browser.new_context() as empty_profile:
            open_times = {"from disk": measure_opening(empty_profile.new_page(), owner_url)}
        open_times["from the browser"] = measure_opening(page, page.url)
        for source, milliseconds in open_times.items():
            print(f"Opening {source}: {milliseconds:.0f} ms")
        editor.wait_until_ready()
        # The first generation compiles the kernels and indexes the book for recall.
        assert editor.text != editor.generate(), editor.notice.text_content()
        editor.get_slider("Length").press("End")
        page.evaluate(FRAME_TIMER_SCRIPT)
        results = {
            "Typing at the end": measure_typing(page, "Control+End"),
            "Typing at the start": measure_typing(page, "Control+Home"),
            "Scrolling the text": measure_scrolling(page, "#scroller"),
            "Scrolling the tree": measure_scrolling(page, "#tree"),
            "Streaming": measure_streaming(page, playwright.chromium, devtools_url),
        }
    print(f"{'':<20}{'frames':>8}{'median ms':>12}{'longest ms':>12}")
    for name, frames in results.items():
        print(f"{name:<20}{len(frames):>8}{statistics.median(frames):>12.1f}{max(frames):>12.1f}")
    longest_frame = max(max(frames) for frames in results.values())
    return int(longest_frame > MAX_FRAME_MS or max(open_times.values()) > MAX_OPEN_MS)


if __name__ == "__main__":
    sys.exit(main())
