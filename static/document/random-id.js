/** Create a 64-bit random id. `crypto.randomUUID` is unavailable over plain HTTP. */
export function createRandomId() {
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}
