"""Match stop strings across the chunks of a stream."""

from collections.abc import Sequence


class StopMatcher:
    def __init__(self, stops: Sequence[str]) -> None:
        self.has_matched = False
        self._stops = [stop for stop in stops if stop]
        self._initials = {stop[0] for stop in self._stops}
        self.held_text = ""

    def feed_text(self, text: str) -> str:
        """Append `text`, and return the prefix that can no longer be part of a stop string."""
        if self.has_matched:
            return ""
        text = self.flush() + text
        if self._initials.isdisjoint(text):
            return text
        if offsets := [text.index(stop) for stop in self._stops if stop in text]:
            self.has_matched = True
            return text[: min(offsets)]
        for offset, character in enumerate(text):
            if character in self._initials:
                tail = text[offset:]
                if any(stop.startswith(tail) for stop in self._stops):
                    self.held_text = tail
                    return text[:offset]
        return text

    def flush(self) -> str:
        held_text, self.held_text = self.held_text, ""
        return held_text
