// The working copies in IndexedDB: one header record for each document, and one record for each
// step, so that a save writes only what changed.

/**
 * @typedef {object} Header The document's serialized header, and these fields.
 * @property {string} id
 * @property {string} name
 * @property {number} updated
 * @property {number} revision Changes with every save.
 * @property {string} [syncedTo] The server's directory, if this revision is known to be in it.
 *
 * @typedef {Awaited<ReturnType<typeof beginTransaction>>} Stores
 */

/** @type {Promise<IDBDatabase> | undefined} */
let database;

/** @returns {Promise<Header[]>} */
export async function listHeaders() {
  return awaitRequest((await beginTransaction("readonly")).headers.getAll());
}

/** @param {string} id */
export async function deleteWorkingCopy(id) {
  const stores = await beginTransaction("readwrite");
  stores.headers.delete(id);
  stores.steps.delete(getStepRange(id));
  await awaitTransaction(stores.transaction);
}

/** @param {IDBTransactionMode} mode */
export async function beginTransaction(mode) {
  try {
    database ??= openDatabase();
    const transaction = (await database).transaction(["headers", "steps"], mode);
    const [headers, steps] = [transaction.objectStore("headers"), transaction.objectStore("steps")];
    return { transaction, headers, steps };
  } catch (error) {
    database = undefined; // A browser may close the connection. The next call opens another.
    throw error;
  }
}

/** @param {string} id */
export function getStepRange(id) {
  return IDBKeyRange.bound([id, 0], [id, Infinity]);
}

/**
 * @template T
 * @param {IDBRequest<T>} request
 * @returns {Promise<T>}
 */
export function awaitRequest(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** @param {IDBTransaction} transaction */
export function awaitTransaction(transaction) {
  return new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error ?? new Error("The save was aborted."));
  });
}

async function openDatabase() {
  const request = indexedDB.open("playground", 1);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("headers", { keyPath: "id" });
    request.result.createObjectStore("steps");
  };
  const connection = await awaitRequest(request);
  connection.onversionchange = () => connection.close();
  return connection;
}
