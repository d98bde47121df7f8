import assert from "node:assert/strict";
import { test } from "node:test";
import { convertQuotes, detectQuoteStyle } from "../../static/generation/quotes.js";

test("the most frequent quote style is detected", () => {
  const texts = ["No marks", '"It\'s," she said. “No.”', "“It’s 6' tall.”", "„Geht’s?“ „Ja.“"];
  assert.deepEqual(texts.map(detectQuoteStyle), ["unknown", "straight", "curly", "unknown"]);
});

test("quotes convert in both directions, wherever the text is split into tokens", () => {
  const curly = "“It’s ‘late,’ and I—” he said—“*go*.”\n*“No.”*";
  const straight = convertQuotes(curly, "", "straight");
  assert.equal(straight, `"It's 'late,' and I—" he said—"*go*."\n*"No."*`);
  for (let index = 0; index < curly.length; index++) {
    assert.equal(
      convertQuotes(straight.slice(index), curly.slice(0, index), "curly"),
      curly.slice(index),
    );
  }
});
