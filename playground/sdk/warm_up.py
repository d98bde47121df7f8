"""Fills the disk cache for large models in a subprocess.

Compiling and packing need twice the memory that serving does, and never release all of it.
"""

import logging
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from playground.models.formats.source import ModelSource, WeightsSource
from playground.models.network_loader import choose_device
from playground.models.packed_cache import get_packed_entry_path
from playground.protocol.errors import BadModel, PlaygroundError
from playground.protocol.options import Compute, Precision
from playground.runtime import disk_cache, paths
from playground.runtime.console import configure_output
from playground.sdk.local import Playground

_MIN_PARAMETER_COUNT = 20_000_000


def warm_up(
    directories: Sequence[ModelSource],
    compute: Compute,
    on_progress: Callable[[str, float], None] = lambda message, fraction: None,
) -> None:
    """Pack the large models in `directories`. Loading them retries and reports any failure.

    `on_progress` receives each progress message, which names no model, and the fraction
    of the weights that are packed.
    """
    precision = compute.precision
    for directory in directories:
        with suppress(PlaygroundError):
            base = directory.network_source.base_weights
            if choose_device(compute.device, base) != "cpu":
                continue
            is_large = base.native_config and base.parameters >= _MIN_PARAMETER_COUNT
            if is_large and not disk_cache.is_complete(get_packed_entry_path(base, precision)):
                _pack_in_subprocess(base, precision, on_progress)


def _pack_in_subprocess(
    directory: WeightsSource, precision: Precision, on_progress: Callable[[str, float], None]
) -> None:
    command = [sys.executable, "-P", "-m", __name__]
    environment = os.environ | {"PLAYGROUND_CACHE": str(paths.get_cache_directory())}
    with (
        suppress(BrokenPipeError),
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
        ) as child,
    ):
        assert child.stdin
        assert child.stdout
        pickle.dump((directory, precision), child.stdin)
        child.stdin.flush()
        for line in child.stdout:
            fraction, _, message = line.decode(errors="replace").strip().partition(" ")
            on_progress(message, float(fraction))
        child.wait()  # Keep stdin open while waiting, since the child exits at EOF.


def _exit_with_parent() -> None:
    """Exit at EOF on standard input, which the system closes however the parent terminates."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _run_subprocess() -> None:
    configure_output()
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter("%(fraction).3f %(message)s"))
    logging.getLogger("playground.progress").addHandler(handler)
    with suppress(BadModel, KeyboardInterrupt, EOFError, pickle.UnpicklingError):
        directory, precision = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        Playground([directory], Compute(precision)).close()


if __name__ == "__main__":
    _run_subprocess()
