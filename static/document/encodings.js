// Decodes text files, and lists the legacy encodings in which a file is valid.

/** @typedef {{encoding: string, label: string, preview: string}} EncodingOption */

/** Keyed by WHATWG name, with the most common first. */
const LEGACY_ENCODING_LABELS = {
  "windows-1252": "Western European (Windows-1252)",
  macintosh: "Western European (Mac OS Roman)",
  "windows-1250": "Central European (Windows-1250)",
  "iso-8859-2": "Central European (ISO 8859-2)",
  "windows-1251": "Cyrillic (Windows-1251)",
  "koi8-r": "Cyrillic (KOI8-R)",
  "windows-1253": "Greek (Windows-1253)",
  "windows-1254": "Turkish (Windows-1254)",
  "windows-1255": "Hebrew (Windows-1255)",
  "windows-1256": "Arabic (Windows-1256)",
  "windows-1257": "Baltic (Windows-1257)",
  "windows-1258": "Vietnamese (Windows-1258)",
  "windows-874": "Thai (Windows-874)",
  shift_jis: "Japanese (Shift JIS)",
  "euc-jp": "Japanese (EUC-JP)",
  gb18030: "Simplified Chinese (GB 18030)",
  big5: "Traditional Chinese (Big5)",
  "euc-kr": "Korean (EUC-KR)",
};
const UTF16_LABELS = {
  "utf-16le": "Unicode (UTF-16 little-endian)",
  "utf-16be": "Unicode (UTF-16 big-endian)",
};
/** @type {Record<string, string | undefined>} */
const ENCODING_BY_BOM = { "255,254": "utf-16le", "254,255": "utf-16be" };
/** A word with a non-ASCII character, between one word and up to three. */
const EXCERPT = /(?:\S{1,20} )?\S{0,20}[^\0-\x7f]\S{0,20}(?: \S{1,20}){0,3}/gu;
const PREVIEW_EXCERPT_COUNT = 3;

/**
 * Return `bytes` as text, or null if they are not valid text in `encoding`.
 * @param {Uint8Array} bytes
 * @param {string} [encoding] Defaults to that of the byte-order mark, or else UTF-8.
 */
export function decodeText(bytes, encoding = ENCODING_BY_BOM[bytes.slice(0, 2).join()] ?? "utf-8") {
  try {
    const text = new TextDecoder(encoding, { fatal: true }).decode(bytes);
    return /[\0-\x08]/.test(text) ? null : text;
  } catch {
    return null;
  }
}

/**
 * Return the encodings in which `bytes` are valid text, each with a preview.
 * @param {Uint8Array} bytes
 * @returns {EncodingOption[]}
 */
export function listEncodingOptions(bytes) {
  const labels = bytes.includes(0) ? UTF16_LABELS : LEGACY_ENCODING_LABELS;
  return Object.entries(labels).flatMap(([encoding, label]) => {
    const text = decodeText(bytes, encoding);
    // An unassigned byte decodes to a C1 control character, which no text contains.
    if (text === null || /[\x80-\x9f]/.test(text)) return [];
    return [{ encoding, label, preview: createPreview(text) }];
  });
}

/**
 * Return excerpts around the first non-ASCII characters of `text`, where encodings differ.
 * @param {string} text
 */
function createPreview(text) {
  const start = Math.max(text.search(/[^\0-\x7f]/) - 50, 0);
  const matches = text.slice(start, start + 20_000).matchAll(EXCERPT);
  const excerpts = [...matches].slice(0, PREVIEW_EXCERPT_COUNT).map(([excerpt]) => excerpt);
  return excerpts.join(" … ") || text.slice(0, 100);
}
