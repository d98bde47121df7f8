"""Renders a conversation as plain text, for a model that has no chat template."""

from collections.abc import Sequence

import msgspec

from playground.tokenization.chat import Message, RenderOptions

_MAX_SPEAKER_COUNT = 12  # The number of recent speakers whose names become stop strings.


def format_transcript(messages: Sequence[Message], options: RenderOptions) -> str:
    """Return one paragraph per message. A system message is narration, with no speaker."""
    rewritten = options.tools.rewrite_messages(msgspec.to_builtins(messages))
    turns = [
        message.content
        if message.role == "system"
        else f"{_get_speaker(message)}: {message.content}"
        for message in msgspec.convert(rewritten, list[Message])
    ]
    last_turn = turns.pop() if options.continues else "Assistant: "
    return "\n\n".join([*filter(None, map(str.strip, turns)), last_turn])


def get_turn_stops(messages: Sequence[Message], has_line_breaks: bool) -> list[str]:
    """Return the stop strings that end the assistant's turn in a transcript."""
    latest_first = list(dict.fromkeys(map(_get_speaker, reversed(messages))))
    speakers = ["User", "Assistant", *latest_first[:_MAX_SPEAKER_COUNT]]
    names = [form for name in speakers for form in (name, name.lower())]
    separator = "\n" if has_line_breaks else " "
    return ["\n\n", *dict.fromkeys(f"{separator}{name}:" for name in names)]


def _get_speaker(message: Message) -> str:
    return message.name or message.role.title()
