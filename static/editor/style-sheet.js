import { StyleModule } from "style-mod";

/**
 * Make CodeMirror install its CSS as a constructed style sheet. Outside a shadow root it would add
 * a <style> element, which the Content-Security-Policy blocks. The cascade layer lets the page's
 * own rules take precedence.
 */
export function useAdoptedStyleSheet() {
  const sheet = new CSSStyleSheet();
  document.adoptedStyleSheets.push(sheet);
  StyleModule.mount = (_root, modules) => {
    const rules = [modules].flat().map((module) => module.getRules());
    sheet.replaceSync(`@layer codemirror { ${rules.join("\n")} }`);
  };
}
