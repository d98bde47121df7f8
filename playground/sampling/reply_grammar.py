"""Compile the grammar of a chat reply that has tool calls, or reasoning before a whole output."""

import json
from collections.abc import Mapping

from playground.sampling.grammar import Grammar, compile_grammar
from playground.tokenization.reply_parser import THINK_END, THINK_START, ReplySyntax
from playground.tokenization.tokenizer import Tokenizer

_REASONING_RULES = {"none": "", "optional": "(think_start reasoning)?", "started": "reasoning"}


def compile_reply_grammar(
    tokenizer: Tokenizer,
    syntax: ReplySyntax,
    content: Grammar | None,
    arguments: Mapping[str, Grammar],
) -> Grammar:
    """`arguments` has a grammar for each of `syntax.tool_names`.

    Each is embedded as a rule of its own, so a schema's `$ref` resolves within that schema. A lazy
    lexeme ends at its first match, where TEXT would otherwise continue.
    """
    call_format, first_calls, next_calls = syntax.call_format, [], []
    preamble = "TEXT " if syntax.content == "free" else ""
    rules = [
        "TEXT: /(?s:.*)/",
        rf'think_start[lazy]: /\n?/ "{THINK_START}"',
        f'think_end[lazy]: TEXT "{THINK_END}"',
        r'newlines: "\n" | "\n\n"',
        "reasoning: think_end newlines?",
        f"content: {content.rule if content else 'TEXT'}",
    ]
    for index, name in enumerate(syntax.tool_names):
        trigger = call_format.get_trigger(name)
        header = json.dumps(call_format.get_header(name).removeprefix(trigger))
        rules += [
            f"trigger_{index}[lazy]: {preamble}{json.dumps(trigger)}",
            f"arguments_{index}: {arguments[name].rule}",
            f"call_{index}: {header} arguments_{index} {json.dumps(call_format.footer)}",
        ]
        first_calls.append(f"trigger_{index} call_{index}")
        next_calls.append(f"{json.dumps(trigger)} call_{index}")
    answers = [] if syntax.content == "none" else ["content"]
    if first_calls:
        # The text may end after `newlines`, which would otherwise force another call.
        others = f"(newlines? ({' | '.join(next_calls)}))* newlines?" * syntax.allows_parallel_calls
        answers.append(f"({' | '.join(first_calls)}) {others}")
    start = f"{_REASONING_RULES[syntax.thinking]} ({' | '.join(answers)})"
    return compile_grammar(tokenizer, "tools", "\n".join([start, *rules]))
