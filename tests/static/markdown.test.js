import assert from "node:assert/strict";
import { test } from "node:test";
import {
  computeStyleChanges,
  parseCharacters,
  serializeCharacters,
  stripMarkup,
} from "../../static/editor/markdown.js";
import { OutlineBuilder, countWords } from "../../static/editor/outline.js";
import { convertMarkdownToHtml, convertPasteToMarkdown } from "../../static/editor/rich-text.js";

/** Return a seeded generator of integers below its argument. */
function createRandom(seed) {
  return (limit) => (seed = (seed * 48271) % 2147483647) % limit;
}

function applyStyle(line, span, style, isEnabled) {
  return computeStyleChanges(line, span, style, isEnabled).reduceRight(
    (text, { from, to, insert }) => text.slice(0, from) + insert + text.slice(to),
    line,
  );
}

test("text that only resembles Markdown is displayed unchanged", () => {
  const lines = [
    "* * *",
    "\tIndented",
    "- Yes, she said.",
    "> a",
    "[a](b) <b> &amp; `c`",
    "#1 fan",
  ];
  for (const line of [...lines, "snake_case_name", "2 * 3 * 4", "C:\\Users", "1. One"]) {
    assert.equal(stripMarkup(line), line);
  }
  assert.equal(stripMarkup("\t## A *b*"), "\t## A b");
});

test("style changes put delimiters where Markdown accepts them", () => {
  for (const [marked, style, isEnabled, expected] of [
    ["a[ b ]c", "italic", true, "a *b* c"],
    ["[# Title]", "italic", true, "# *Title*"],
    ["said[“no”]then", "italic", true, "said“*no*”then"],
    ["*a [b] c*", "italic", false, "*a* b *c*"],
    ["**a [b** c]", "italic", true, "**a *b*** *c*"],
    ["[2 * 3]", "bold", true, "**2 \\* 3**"],
    ["[_a_]", "italic", false, "a"],
  ]) {
    const span = { from: marked.indexOf("["), to: marked.indexOf("]") - 1 };
    assert.equal(applyStyle(marked.replace(/[[\]]/g, ""), span, style, isEnabled), expected);
  }
});

for (const unit of ["words", "characters"]) {
  test(`random style changes on ${unit} never alter the displayed text`, () => {
    const random = createRandom(1);
    const words = [
      "She",
      "said,",
      "“no”",
      "it’s",
      "a—b",
      "😀",
      "2",
      "*",
      "x_y",
      "(ok)",
      "\\",
      "end.",
    ];
    for (let trial = 0; trial < 500; trial++) {
      const plain = Array.from({ length: 6 }, () => words[random(words.length)]).join(" ");
      let line = plain;
      for (let change = 0; change < 5; change++) {
        const boundaries = [...line.matchAll(unit === "words" ? /^| |$/g : /(?:)/gu)].map(
          ({ index }) => index,
        );
        const [from, to] = [0, 1]
          .map(() => boundaries[random(boundaries.length)])
          .sort((a, b) => a - b);
        const [style, isEnabled] = [["italic", "bold"][random(2)], random(3) > 0];
        const isSelected = parseCharacters(line).map(({ offset }) => from <= offset && offset < to);
        line = applyStyle(line, { from, to }, style, isEnabled);
        assert.equal(stripMarkup(line), plain, line);
        if (unit === "characters") continue;
        for (const [index, character] of parseCharacters(line).entries()) {
          if (isSelected[index] && /\p{L}/u.test(character.text))
            assert.equal(character[style], isEnabled, line);
        }
      }
      assert.equal(stripMarkup(serializeCharacters(parseCharacters(line))), plain, line);
    }
  });
}

test("pasted HTML supplies the styles, and the plain text supplies the characters", () => {
  const googleDocs = '<b style="font-weight:normal"><span style="font-weight:400">a </span>';
  const pages = "<style>span.s1 {font: 12px Times; font-style: italic}</style>";
  for (const [plainText, html, expected] of [
    [
      "a b",
      `${googleDocs}<span style="font-style:italic;font-weight:700">b</span></b>`,
      "a ***b***",
    ],
    ["a b", `${pages}<p>a <span class="s1">b</span></p>`, "a *b*"],
    ["a b", '<span style="mso-bidi-font-style:italic">a</span> <em>b</em>', "a *b*"],
    ["\ta\n\n\nb", "<i><p>a</p><p>b</p></i>", "\t*a*\n\n\n*b*"],
    ["1. one\n2. two", "<ol><li>one<li><b>two</b></ol>", "1. one\n2. **two**"],
    ["shown text", "<i hidden>omitted</i> shown <i>text</i>", "shown *text*"],
    ["a *b* & c", "a *b* &amp; <i>c</i>", "a \\*b\\* & *c*"],
    ["a *b*", "<p>a *b*</p>", "a *b*"],
    ["# a\n_b_", "<h1>a</h1><i>b</i>", "# a\n_b_"],
    ["* a\n* b", "<li>a<li><i>b</i>", "* a\n\\* *b*"],
    ["Other text", "<b>1234</b>", "Other text"],
  ]) {
    assert.equal(convertPasteToMarkdown(plainText, html), expected);
  }
});

test("Markdown survives a round trip through HTML", () => {
  const markdown = "## One\n\n\t*A **b** <c>* & **d** 😀\n* * *";
  const plainText = markdown.split("\n").map(stripMarkup).join("\n");
  assert.equal(convertPasteToMarkdown(plainText, convertMarkdownToHtml(markdown)), markdown);
});

test("word counts exclude markup, and split at dashes and between Han characters", () => {
  assert.equal(countWords("# *It’s* well-known—so… * * * 3.5 终于到了。"), 8);
});

test("sections follow edits", () => {
  const builder = new OutlineBuilder();
  builder.computeSections("a\n# One\nb c");
  assert.deepEqual(builder.computeSections("## *Two*\nb c\nb c"), [
    { offset: 0, level: 0, title: "", wordCount: 0 },
    { offset: 0, level: 2, title: "Two", wordCount: 5 },
  ]);
});
