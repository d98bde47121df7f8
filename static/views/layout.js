// Binds the theme button, the panel buttons of narrow layouts, and dialog backdrops.

import { getElement } from "./dom.js";

/** @param {import("../generation/settings.js").Settings} settings */
export function bindTheme(settings) {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const getSystemTheme = () => (system.matches ? "dark" : "light");
  const isDark = () => (settings.values.theme || getSystemTheme()) === "dark";
  function render() {
    document.documentElement.dataset.theme = settings.values.theme;
    getElement("theme").ariaPressed = String(isDark());
  }
  getElement("theme").onclick = () => {
    // Selecting the system's theme clears the override.
    const theme = isDark() ? "light" : "dark";
    settings.update({ theme: theme === getSystemTheme() ? "" : theme });
  };
  settings.changed.listen(render);
  system.addEventListener("change", render);
  render();
}

/** @param {import("../editor/editor.js").Editor} editor */
export function bindPanels(editor) {
  const panels = ["branches", "notes", "mixer"];
  for (const panel of panels) {
    getElement(`show-${panel}`).onclick = () => {
      const openPanel = document.body.dataset.panel === panel ? "" : panel;
      document.body.dataset.panel = openPanel;
      for (const other of panels)
        getElement(`show-${other}`).ariaExpanded = String(other === openPanel);
      editor.scrollIntoView();
    };
  }
  for (const dialog of document.querySelectorAll("dialog")) {
    // The dialog element is the target only for clicks on its backdrop.
    dialog.addEventListener("click", ({ target }) => target === dialog && dialog.close());
  }
}
