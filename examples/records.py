"""Makes up people for a game, as JSON records that follow a schema. It needs no server.

Run: python examples/records.py [MODEL]
A Hub model such as hf:HuggingFaceTB/SmolLM2-135M knows JSON, and so makes better sense.
"""

import json
import sys

import playground

PERSON = {
    "type": "object",
    "properties": {
        "name": {"enum": ["Hans", "Gretel", "Jack", "Elsie", "Tom", "Rose"]},
        "age": {"type": "integer", "minimum": 18, "maximum": 90},
        "trade": {"enum": ["smith", "miller", "sailor", "thief"]},
        "saying": {"type": "string", "pattern": "^[A-Z][a-z, ]{10,80}[.!]$"},
    },
    "required": ["name", "age", "trade", "saying"],
}

with playground.load(*sys.argv[1:] or ["fairytale"]) as models:
    reply = models.generate(
        "One of the villagers, as JSON:\n", json_schema=PERSON, samples=5, n=200, seed=1
    )

for text, finish in zip(reply.predictions, reply.finishes, strict=True):
    if finish == "stop":  # "length" would mean that n cut the record short.
        print(json.loads(text))
