// Defines a colour for each model beyond those that the style sheets name.

const STATIC_COLOR_COUNT = 11;
/** The hues begin past yellow, which marks recall, and span the rest of the circle. */
const [FIRST_HUE, HUE_SPAN] = [125, 310];
const GOLDEN_RATIO = (1 + Math.sqrt(5)) / 2;

/** @param {import("../generation/settings.js").Settings} settings */
export function bindModelColors(settings) {
  const sheet = new CSSStyleSheet();
  document.adoptedStyleSheets.push(sheet);
  let index = STATIC_COLOR_COUNT;
  function defineColors() {
    for (; index <= Math.max(...Object.values(settings.values.colorIndexes)); index++) {
      const hue = Math.round(FIRST_HUE + HUE_SPAN * ((index * GOLDEN_RATIO) % 1));
      // Darker or lighter than the static colours.
      const [light, dark] = index % 2 ? [0.45, 0.6] : [0.74, 0.87];
      const color = `light-dark(oklch(${light} 0.12 ${hue}), oklch(${dark} 0.12 ${hue}))`;
      sheet.insertRule(`:root { --model-${index}: ${color} }`);
      sheet.insertRule(`.model-${index} { --color: var(--model-${index}) }`);
    }
  }
  settings.changed.listen(defineColors);
  defineColors();
}
