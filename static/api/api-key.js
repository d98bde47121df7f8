// Stores the server's API key, separately from documents and settings, so that no export has it.

const STORAGE_KEY = "playground-key";

export function loadApiKey() {
  try {
    return localStorage.getItem(STORAGE_KEY) ?? "";
  } catch {
    return "";
  }
}

/** @param {string} apiKey */
export function saveApiKey(apiKey) {
  try {
    localStorage.setItem(STORAGE_KEY, apiKey);
  } catch {
    // The key lasts until the page is reloaded.
  }
}

/**
 * Call `listener` with each key that another tab saves.
 * @param {(apiKey: string) => void} listener
 */
export function watchApiKey(listener) {
  addEventListener("storage", ({ key, newValue }) => {
    if (key === STORAGE_KEY && newValue) listener(newValue);
  });
}
