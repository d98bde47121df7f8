/** Create a function that runs asynchronous tasks one at a time, in the order of submission. */
export function createTaskQueue() {
  /** @type {Promise<unknown>} */
  let tail = Promise.resolve();
  /**
   * @template T
   * @param {() => Promise<T>} task
   */
  function enqueueTask(task) {
    const result = tail.then(task);
    tail = result.catch(() => {});
    return result;
  }
  return enqueueTask;
}
