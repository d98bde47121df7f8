// Shows where the open document is stored, why a save failed, and the form for the owner's token.

import { getElement, setText } from "./dom.js";

/**
 * @import {DocumentStore} from "../document/document-store.js"
 * @import {App} from "../main.js"
 */

const STATE_LABELS = {
  blank: "",
  saving: "Saving…",
  disk: "Saved",
  browser: "Browser only",
  failed: "Not saved",
  deleted: "Deleted",
};
const VISITOR_NOTICE =
  "Your documents are kept in this browser only, and not on the server's disk.";
const CONFLICT_NOTICE =
  "This document was changed here and elsewhere at once. The other version is a branch in the tree.";

/** @param {App} app */
export function showStorageStatus({ store, token }) {
  const indicator = getElement("saving");
  const tokenField = getElement("owner-token", HTMLInputElement);
  const dismissedNotices = new Set();
  let notice = "";

  function render() {
    const state = getStorageState(store);
    setText(indicator, STATE_LABELS[state]);
    indicator.dataset.state = state;
    indicator.ariaBusy = String(state !== "disk" && !store.current.isInBrowser);
    indicator.classList.toggle("fault", state === "failed" || state === "deleted");

    const saveError = getSaveError(store);
    getElement("save-fault").hidden = !saveError;
    setText(getElement("save-cause"), saveError);

    notice = listNotices(store).find((text) => !dismissedNotices.has(text)) ?? "";
    getElement("storage-notice").hidden = !notice;
    getElement("show-token-form").hidden = notice !== VISITOR_NOTICE;
    setText(getElement("storage-message"), notice);

    const { listing } = store.synchronizer;
    getElement("visitor-storage").hidden = store.client.hasToken;
    getElement("owner-storage").hidden = !store.client.hasToken;
    setText(getElement("documents-directory"), listing?.directory ?? "the documents directory");
    setText(getElement("token-fault"), token.wasRejected ? "The server refused that token." : "");
  }

  getElement("dismiss-storage-notice").onclick = () => {
    if (notice === CONFLICT_NOTICE) store.current.disk.hasConflict = false;
    else dismissedNotices.add(notice);
    render();
  };
  getElement("show-token-form").onclick = () => getElement("show-documents").click();
  getElement("token-form").onsubmit = (event) => {
    event.preventDefault();
    token.setValue(tokenField.value);
    tokenField.value = "";
    getElement("new").focus();
  };
  store.changed.listen(render);
  store.statusChanged.listen(render);
  render();
}

/**
 * @param {DocumentStore} store
 * @returns {keyof typeof STATE_LABELS}
 */
function getStorageState({ current, client }) {
  if (current.isDeleted) return "deleted";
  if (current.tree.isBlank && !current.tree.editCount) return "blank";
  if (client.hasToken && current.isOnDisk) return "disk";
  if (client.hasToken && !current.diskError) return "saving";
  return current.browserError ? "failed" : "browser";
}

/**
 * Describe the first failed save of any document, or return "".
 * @param {DocumentStore} store
 */
function getSaveError({ current, client, synchronizer }) {
  for (const stored of [current, ...synchronizer.pending]) {
    const { browserError, isOnDisk, isDeleted, tree } = stored;
    const diskError = client.hasToken ? stored.diskError : null;
    const subject = stored === current ? "Your changes are" : `“${tree.name}” is`;
    if (isOnDisk || isDeleted) continue;
    if (browserError && (diskError || !client.hasToken)) {
      const isFull = browserError.name === "QuotaExceededError";
      const cause = isFull ? "This browser's storage is full." : "This browser refuses storage.";
      return `${subject} not saved. ${diskError?.message ?? ""} ${cause}`;
    }
    // The connection's notice reports an unreachable server.
    if (diskError && diskError.code !== "disconnected") {
      return `${subject} in this browser only, until a save to disk succeeds. ${diskError.message}`;
    }
  }
  return "";
}

/**
 * List the dismissible notices, most urgent first.
 * @param {DocumentStore} store
 */
function listNotices({ current, client, synchronizer }) {
  const notices = (synchronizer.listing?.unreadable ?? []).map(
    ({ file, message }) => `${file} cannot be read, and is left as it is. ${message}`,
  );
  if (current.disk.hasConflict) notices.unshift(CONFLICT_NOTICE);
  if (!client.hasToken && !current.browserError) notices.push(VISITOR_NOTICE);
  return notices;
}
