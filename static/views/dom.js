// DOM helpers. Text is always inserted as text nodes, never as markup.

/**
 * @template {Element} [T=HTMLElement]
 * @param {string} id
 * @param {new () => T} [type]
 * @returns {T}
 */
export function getElement(id, type) {
  const element = /** @type {unknown} */ (document.getElementById(id));
  if (!(element instanceof (type ?? HTMLElement)))
    throw new Error(`No element of the expected type has the id ${id}.`);
  return /** @type {T} */ (element);
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {NoInfer<Partial<HTMLElementTagNameMap[Tag]>>} properties
 * @param {(Node | string)[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function createElement(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, properties);
  element.append(...children);
  return element;
}

/**
 * Set `--color` on `target` to the style sheet's colour named `color`.
 * @template {HTMLElement} T
 * @param {T} target
 * @param {string} color
 */
export function setColor(target, color) {
  target.style.setProperty("--color", `var(--${color})`);
  return target;
}

/** @param {string} color */
export function createSwatch(color) {
  return setColor(createElement("span", { className: "swatch" }), color);
}

/**
 * Set the text of `target` if it differs, so that a live region is not announced again.
 * @param {Element} target
 * @param {string} text
 */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/**
 * Bind the radio group `name` to the setting `name`.
 * @param {import("../generation/settings.js").Settings} settings
 * @param {"blend" | "colouring"} name
 */
export function bindRadios(settings, name) {
  for (const radio of document.getElementsByName(name)) {
    if (!(radio instanceof HTMLInputElement)) continue;
    const render = () => (radio.checked = radio.value === settings.values[name]);
    radio.onchange = () => settings.update({ [name]: radio.value });
    settings.changed.listen(render);
    render();
  }
}

/**
 * Set the value of `slider`, and fill its track from zero to `value`.
 * @param {HTMLInputElement} slider
 * @param {number} value
 * @param {string} valueText
 */
export function setSlider(slider, value, valueText) {
  const [min, max] = [Number(slider.min), Number(slider.max)];
  const getFraction = (/** @type {number} */ position) => String((position - min) / (max - min));
  slider.valueAsNumber = value;
  slider.ariaValueText = valueText;
  slider.style.setProperty("--from", getFraction(Math.min(value, 0)));
  slider.style.setProperty("--to", getFraction(Math.max(value, 0)));
}

/**
 * Open `dialog` with the focus on `target`. An `autofocus` attribute would also apply to the page's
 * first frame, and Chromium logs a message if the editor is focused by then.
 * @param {HTMLDialogElement} dialog
 * @param {HTMLElement} target
 */
export function openDialog(dialog, target) {
  if (dialog.open) return;
  dialog.showModal();
  target.focus();
}

/** @param {EventTarget | null} target */
export function isTextField(target) {
  if (target instanceof HTMLTextAreaElement) return true;
  return target instanceof HTMLInputElement && target.type === "text";
}

/** @param {DragEvent} event */
export function hasFiles({ dataTransfer }) {
  return dataTransfer?.types.includes("Files") ?? false;
}

/**
 * Save `contents` as a download named `name`.
 * @param {string} name
 * @param {string | Blob} contents
 */
export function downloadFile(name, contents) {
  const href = URL.createObjectURL(new Blob([contents]));
  createElement("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/**
 * Return `count` followed by `noun`, such as "1,200 words".
 * @param {number} count
 * @param {string} noun
 */
export function formatCount(count, noun, plural = `${noun}s`) {
  return `${count.toLocaleString("en")} ${count === 1 ? noun : plural}`;
}

/** @param {unknown} error */
export function getErrorMessage(error) {
  return error instanceof Error ? error.message : String(error);
}

export const IS_APPLE = /Mac|iPhone|iPad/.test(navigator.userAgent);
