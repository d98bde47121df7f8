/** An event with no payload. Listeners read the new state themselves. */
export class Signal {
  /** @type {Set<() => void>} */
  #listeners = new Set();

  /** @param {() => void} listener */
  listen(listener) {
    this.#listeners.add(listener);
  }

  emit() {
    for (const listener of this.#listeners) listener();
  }
}

/**
 * Return a function that runs `callback` once, `delay` ms after the first of a burst of calls.
 * @param {number} delay
 * @param {() => void} callback
 */
export function coalesceWithTimer(delay, callback) {
  return coalesce((run) => setTimeout(run, delay), callback);
}

/**
 * Return a function that runs `callback` once, `delay` ms after the last of a burst of calls.
 * @param {number} delay
 * @param {() => void} callback
 */
export function debounce(delay, callback) {
  let timer = 0;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(callback, delay);
  };
}

/**
 * Return a function that runs `callback` once before the next paint, however often it is called.
 * @param {() => void} callback
 */
export function coalescePerFrame(callback) {
  return coalesce((run) => requestAnimationFrame(run), callback);
}

/**
 * @param {(run: () => void) => void} schedule
 * @param {() => void} callback
 */
function coalesce(schedule, callback) {
  let isScheduled = false;
  return () => {
    if (isScheduled) return;
    isScheduled = true;
    schedule(() => {
      isScheduled = false;
      callback();
    });
  };
}
