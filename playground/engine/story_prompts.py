"""The chat in which a base continues a story: its instructions and worked examples.

The story is the assistant's turn, so only a control token can end it. In the user's turn, a model
that continues the story would go on to copy the instruction that follows each example's story.
"""

import re
from collections.abc import Collection, Mapping

from playground.models.model import Model
from playground.tokenization.chat import Message
from playground.tokenization.chat_frame import SLOT

_OPENING = Message("user", "Write a passage from a novel.")
_SAME_STYLE = "in the same style and tense"
_MIN_NAMED_STRENGTH, _MAX_STYLE_CHARACTERS = 0.4, 100
# Truncates a description such as "Jane Austen's letters, and…", whose tail would leak as content.
_STYLE_END = re.compile(r"['’]s |[,:;]|\.$")


def list_styles(strengths: Mapping[Model, float]) -> dict[Model, str]:
    """Return the start of the description of each voice that is strong enough to be named."""
    return {
        voice: _STYLE_END.split(voice.info.description[:_MAX_STYLE_CHARACTERS])[0]
        for voice, strength in strengths.items()
        if strength >= _MIN_NAMED_STRENGTH and voice.info.description and not voice.voice_ngrams
    }


def format_styles(styles: Collection[str]) -> str:
    return f"in the language of {' and '.join(styles)}" if styles else ""


def format_instruction(styles: Collection[str] = (), direction: str = "", suffix: str = "") -> str:
    # A model that is told only an author's name brings in that author's characters.
    manner = f"with the same characters, {format_styles(styles)}" if styles else _SAME_STYLE
    instruction = f"Write the next lines, {manner}."
    if direction:
        instruction += f" Show this happening at once: {direction}"
    if suffix:
        instruction += f"\nWrite only what is missing before the scene goes on with: {suffix}"
    return instruction


def _build_turns(story: str, instruction: str) -> tuple[Message, ...]:
    return _OPENING, Message("assistant", story), Message("user", instruction)


TURNS = _build_turns(SLOT, SLOT)
# Without examples, a small model writes stock phrases, and repeats or postpones the direction.
# They have no names, which it would reuse. Each reply starts by echoing the end of its story.
EXAMPLES = (
    *_build_turns(
        "I had been at the counter for ten minutes. The clerk was reading my form again.",
        format_instruction(direction="He refuses the permit, and the narrator gets angry."),
    ),
    Message(
        "assistant",
        'The clerk was reading my form again.\n\n"I can\'t give you this," he said, and slid it '
        'back. "Wrong colour ink."\n\nIt was his pen. I held it up where he could see it. "Get '
        'your manager," I said.',
    ),
    *_build_turns(
        "The last train had gone. He read the timetable twice, then sat down on his suitcase and",
        format_instruction(direction="A stranger offers him a lift."),
    ),
    Message(
        "assistant",
        "then sat down on his suitcase and counted his money. A car pulled up by the fence, and "
        'the window came down.\n\n"There\'s nothing till five," the driver said. "I\'m going into '
        "town, if that's any use.\"",
    ),
    *_build_turns(
        'Her aunt has been drying the same plate since the phone rang.\n\n"Who was that?" the '
        'girl says.\n\n"Nobody."',
        format_instruction(direction="The aunt admits that she has sold the house."),
    ),
    Message(
        "assistant",
        '"Nobody."\n\n"It was a long call, for nobody."\n\nHer aunt puts the plate in the rack. '
        '"It was the agent. We have to be out by June." She picks up another plate. "I did mean '
        'to tell you."',
    ),
)
