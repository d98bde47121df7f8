"""One training run: start or resume, track the best weights, and write the model."""

import hashlib
import math
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Event

import msgspec
import safetensors.numpy
from msgspec.structs import replace
from torch import Tensor
from tqdm import tqdm

from playground.protocol.errors import BadRequest
from playground.training.batches import IGNORE_INDEX, split_validation
from playground.training.defaults import choose_initial_state
from playground.training.hardware import get_device
from playground.training.loop import run_steps
from playground.training.resume import RunState
from playground.training.settings import Output, Settings
from playground.training.vocabulary import estimate_token_count

_MAX_UNSAVED_SECONDS = 60
_BAR_FORMAT = "{percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left{postfix}"
report = tqdm.write


def run_training(text: str, settings: Settings, output: Output) -> bool:
    """Train on `text` and write the best weights. Return False if a signal interrupted it."""
    path = output.path.resolve()
    resume_file = path.with_name(f".{path.name}.resume")
    fingerprint = hashlib.sha256(msgspec.json.encode((settings, text))).hexdigest()
    state = RunState.read_file(resume_file)
    if resume_file.exists() and not (state and state.fingerprint == fingerprint):
        if not output.force:
            raise BadRequest(
                f"An unfinished run of {path.name} had other text or options, or another release "
                "of Playground. Repeat its command to resume it, or add --force to start again."
            )
        state = None

    text, passages = split_validation(text)
    if state:
        report(f"Resuming after {tqdm.format_interval(state.seconds)} of training.")
    else:
        spec, hyperparameters, weights = choose_initial_state(settings, text, report)
        state = RunState(fingerprint, spec, hyperparameters, safetensors.numpy.save(weights))
    existing_checksum = _hash_weights(path)
    was_written_by_run = existing_checksum is not None and existing_checksum == state.written
    output = replace(output, path=path, force=output.force or was_written_by_run)
    run = _TrainingRun(state, resume_file, text, passages, settings.minutes * 60)
    run.model.check_output(output)

    with _stop_on_signals(run.stop_event):
        run.run_training_loop()
        is_finished = run.progress >= 1
        # An interrupted run never overwrites a model that it did not write.
        if state.best and (is_finished or was_written_by_run or _hash_weights(path) is None):
            run.model.write_model(safetensors.numpy.load(state.best), output)
            state.written = _hash_weights(path)
            report(f"Wrote {path}, at {state.best_score:.3f} bits per byte.")
        if not is_finished:
            state.write_file(resume_file)
            report("Stopped early. Repeat the command to resume.")
            return False
        resume_file.unlink()
    if not state.best:
        raise BadRequest("Training diverged at once. Try a lower --learning-rate.")
    return True


def _hash_weights(directory: Path) -> str | None:
    """Return the SHA-256 of the first weights file in `directory`, or None."""
    for path in sorted(directory.glob("*.safetensors")):
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return None


class _TrainingRun:
    def __init__(
        self, state: RunState, resume_file: Path, text: str, passages: list[str], seconds: float
    ) -> None:
        self.state, self.resume_file = state, resume_file
        self.text, self.passages, self.time_limit = text, passages, seconds
        self.model = state.spec.build_model(
            state.hyperparameters, safetensors.numpy.load(state.latest)
        )
        self.stop_event, self.has_diverged = Event(), False

    @property
    def progress(self) -> float:
        """The fraction of the time limit or of the epoch limit used, whichever is greater."""
        state = self.state
        progress = max(state.seconds / self.time_limit, state.passes / state.hyperparameters.passes)
        return 1 if self.has_diverged else min(progress, 1)

    def run_training_loop(self) -> None:
        hyperparameters = self.state.hyperparameters
        report(
            f"On {get_device()}: batch size {hyperparameters.rows}, learning rate "
            f"{hyperparameters.learning_rate:.2g}, dropout {hyperparameters.dropout:.2f}, lead-ins "
            f"{hyperparameters.lead_in:.0%}, at most {hyperparameters.passes:g} passes over "
            f"{len(self.text):,} characters."
        )
        self.state.write_file(self.resume_file)  # Fail before training if the path is not writable.
        with tqdm(
            total=1, initial=self.progress, bar_format=_BAR_FORMAT, smoothing=0, disable=None
        ) as bar:
            schedule = self._iterate_schedule(bar)
            run_steps(self.model, self._iterate_batches(), hyperparameters.learning_rate, schedule)
        if not self.has_diverged:
            self._validate_and_save_state()

    def _iterate_batches(self) -> Iterator[tuple[Tensor, ...]]:
        """Yield the model's batches. Only loss targets count towards `state.passes`."""
        token_count = estimate_token_count(self.model.tokenizer, self.text)
        for batch in self.model.iterate_batches(self.text):
            yield batch
            self.state.passes += int((batch[-1] != IGNORE_INDEX).sum()) / token_count

    def _iterate_schedule(self, bar: tqdm) -> Iterator[float]:
        """Yield `progress` before each step, and validate periodically."""
        start_time = time.monotonic() - self.state.seconds
        saved_progress, saved_seconds = self.progress, self.state.seconds
        while self.progress < 1 and not self.stop_event.is_set():
            unsaved_seconds = self.state.seconds - saved_seconds
            if self.progress - saved_progress >= 0.1 or unsaved_seconds >= _MAX_UNSAVED_SECONDS:
                self._validate_and_save_state()
                saved_progress, saved_seconds = self.progress, time.monotonic() - start_time
            yield self.progress
            self.state.seconds = time.monotonic() - start_time
            bar.update(self.progress - bar.n)

    def _validate_and_save_state(self) -> None:
        """Validate, save the resume file, and report the score."""
        state = self.state
        score, sample = self.model.evaluate_passages(self.passages)
        if not math.isfinite(score):
            report("Training diverged, so it ends here.")
            self.has_diverged = True
            return
        state.latest = safetensors.numpy.save(self.model.copy_weights())
        if state.best_score is None or score < state.best_score:
            state.best, state.best_score = state.latest, score
        state.write_file(self.resume_file)
        report(
            f"{tqdm.format_interval(state.seconds)}  {state.passes:5.2f} passes  "
            f"{score:.3f} bits per byte  {sample!r}"
        )


@contextmanager
def _stop_on_signals(stop_event: Event) -> Iterator[None]:
    """Set `stop_event` on SIGINT or SIGTERM, so that the current step finishes and is saved."""
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            previous_handler = signal.signal(number, lambda *_: stop_event.set())
            stack.callback(signal.signal, number, previous_handler)
        yield
