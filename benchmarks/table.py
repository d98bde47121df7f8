"""Times contenders in interleaved rounds, and prints each result beside its target."""

import statistics
import time


def measure_rates(contenders, rounds):
    """Return each contender's median rate. A contender returns the units that it processed."""
    samples = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, run in contenders.items():
            time.sleep(0.05)  # Let the previous contender's threads stop spinning.
            start = time.perf_counter()
            samples[name].append(run() / (time.perf_counter() - start))
    return {name: statistics.median(values[1:]) for name, values in samples.items()}


def measure_seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


class Table:
    def __init__(self):
        self.failed_labels = []

    def check_minimum(self, label, value, target, detail=""):
        self._print_row(label, value, f"≥ {target:g}", value >= target, detail)

    def check_maximum(self, label, value, target, detail=""):
        self._print_row(label, value, f"≤ {target:g}", value <= target, detail)

    def record(self, label, value, detail=""):
        self._print_row(label, value, "", True, detail)

    def _print_row(self, label, value, target, is_met, detail):
        if not is_met:
            self.failed_labels.append(label)
        print(
            f"{label:58} {value:9.3g} {target:8} {'' if is_met else 'MISS':4} {detail}", flush=True
        )

    def exit_with_status(self):
        raise SystemExit(
            f"Short of the target: {'; '.join(self.failed_labels)}" if self.failed_labels else 0
        )
