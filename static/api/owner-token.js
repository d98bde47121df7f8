// The owner's token, which the URL that `playground serve` prints has in its fragment.
//
// It is kept in sessionStorage. Any program that later listens on this port gets the same origin,
// and could read localStorage at any time; a cookie would be sent to every port of the host.

import { Signal } from "../signal.js";

const STORAGE_KEY = "playground-token";
/** Matches a URL fragment that holds a token. */
const FRAGMENT_PATTERN = /#token=(.*)$/;

export class OwnerToken {
  changed = new Signal();
  /** The token, or "". */
  value = "";
  /** Whether the server refused the last token. */
  wasRejected = false;
  /**
   * Whether the port is known to be Playground's. Only then is the token given to a new tab,
   * since that tab could otherwise be another program's page.
   */
  isShareable = false;
  #channel = new BroadcastChannel(STORAGE_KEY);

  constructor() {
    try {
      this.value = sessionStorage.getItem(STORAGE_KEY) ?? "";
    } catch {
      // The browser denies access to storage.
    }
    this.#takeFromUrl("");
    addEventListener("hashchange", ({ oldURL }) => this.#takeFromUrl(new URL(oldURL).hash));
    // A message is a token, or null to request one.
    this.#channel.onmessage = ({ data }) => {
      if (data && !this.value) this.setValue(data);
      else if (!data && this.value && this.isShareable) this.#channel.postMessage(this.value);
    };
    if (!this.value) this.#channel.postMessage(null);
  }

  /** @param {string} input A token, or a URL that has one in its fragment. */
  setValue(input) {
    const value = (input.match(FRAGMENT_PATTERN)?.[1] ?? input).replace(/[^!-~]/g, "");
    if (value === this.value) return;
    [this.value, this.wasRejected] = [value, !value];
    try {
      sessionStorage.setItem(STORAGE_KEY, value);
    } catch {
      // The token lasts until the page is reloaded.
    }
    this.changed.emit();
  }

  /**
   * Discard the token if it is still `value`, which the server refused.
   * @param {string} value
   */
  rejectValue(value) {
    if (value === this.value) this.setValue("");
  }

  /** @param {string} replacementHash */
  #takeFromUrl(replacementHash) {
    const { hash, pathname, search } = location;
    if (!FRAGMENT_PATTERN.test(hash)) return;
    history.replaceState(null, "", pathname + search + replacementHash);
    this.setValue(hash);
  }
}
