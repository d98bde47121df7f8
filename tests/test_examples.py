"""Each program in examples/ runs as a subprocess, and prints the expected generated text."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import requests

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(name, *arguments, stdin=""):
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.check_output(command, input=stdin, encoding="utf-8")


def test_characters_continue_one_scene_each_with_its_own_models(server):
    """Each turn equals a stateless `fill` of the whole scene so far."""
    characters = [
        ("Emma", [[1, "austen"]]),
        ("The inspector", [[1, "holmes"]]),
        ("The ghost", [[0.7, "shakespeare"], [0.3, "scripture"]]),
    ]
    pattern = r"[A-Z][A-Za-z,;' ]{15,120}[.?!]"
    scene, expected = "It was midnight when they met in the library.", []
    for seed, (speaker, models) in enumerate(characters * 2):
        template = f'{scene}\n\n{speaker} answered, "${{line}}"'
        fields = {"template": template, "slots": {"line": {"regex": pattern}}, "ban": ["said"]}
        fields |= {"models": models, "seed": seed}
        filled = requests.post(f"{server.url}/fill", json=fields).json()
        scene, line = filled["text"], filled["slots"]["line"]
        assert re.fullmatch(pattern, line)
        assert not re.search(r"\bsaid\b", line, re.IGNORECASE)
        expected.append(f"{speaker}: {line}")
    assert run_example("characters.py", server.url).splitlines() == expected


def test_records_are_distinct_and_follow_the_schema():
    records = list(map(ast.literal_eval, run_example("records.py").splitlines()))
    assert len({record["saying"] for record in records}) == len(records) == 5
    for record in records:
        assert list(record) == ["name", "age", "trade", "saying"]
        assert record["name"] in ("Hans", "Gretel", "Jack", "Elsie", "Tom", "Rose")
        assert record["age"] in range(18, 91)
        assert record["trade"] in ("smith", "miller", "sailor", "thief")
        assert re.fullmatch("[A-Z][a-z, ]{10,80}[.!]", record["saying"])


def test_chat_replies_to_each_line_with_the_whole_history(server):
    lines, replies = ["Good evening.", "Have you a room?"], []
    system = "You keep an inn, and you answer in a sentence or two."
    messages = [{"role": "system", "content": system}]
    for line in lines:
        messages.append({"role": "user", "content": line})
        fields = {"messages": messages, "temperature": 0.7, "max_tokens": 120, "seed": 1}
        response = requests.post(f"{server.url}/v1/chat/completions", json=fields)
        messages.append(response.json()["choices"][0]["message"])
        replies.append(messages[-1]["content"])
    assert len(set(filter(str.strip, replies))) == 2
    output = run_example("chat.py", server.url, stdin="\n".join(lines) + "\n")
    assert output == "\n".join(replies) + "\n"
