/** Create a seeded generator of integers below `limit` (the Park-Miller generator). */
export function createRandomInteger(seed) {
  let state = seed;
  return (limit) => (state = (state * 48271) % 2147483647) % limit;
}
