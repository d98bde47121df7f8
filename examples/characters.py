"""Three characters, each with a voice of their own, take turns in one scene.

Start `playground serve`, then: python examples/characters.py [URL]
"""

import sys

import playground

VOICES = {
    "Emma": {"austen": 1},
    "The inspector": {"holmes": 1},
    "The ghost": {"shakespeare": 0.7, "scripture": 0.3},
}
LINE = r"[A-Z][A-Za-z,;' ]{15,120}[.?!]"  # One sentence, with no quotation mark to end it early.

with (
    playground.Client(*sys.argv[1:]) as client,
    client.session("It was midnight when they met in the library.", ban=["said"]) as scene,
):
    for seed, speaker in enumerate([*VOICES, *VOICES]):
        turn = scene.fill(
            f'\n\n{speaker} answered, "${{line}}"',
            {"line": {"regex": LINE}},
            models=VOICES[speaker],
            seed=seed,  # Without it, each run writes another scene.
        )
        print(f"{speaker}: {turn.slots['line']}")
