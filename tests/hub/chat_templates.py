"""Chat templates in the styles of several model families, for ChatML's control tokens."""

_TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TOOLS = "{% if tools %}{{ tools | tojson(ensure_ascii=true) }}\nINSTRUCTION\n{% endif %}"
# Like SmolLM3's: it applies `repr` to the tools, and a system message can change its mode.
_SMOLLM3 = (
    "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% set thinks = enable_thinking is not defined or enable_thinking or '/think' in system %}"
    "{% if tools and '/system_override' not in system %}{{ tools | string }}\n"
    '<tool_call>\n{"name": NAME}\n</tool_call>\n{% endif %}'
    "{% set start = 'assistant\n' + ('' if thinks else '<think>\n\n</think>\n') %}"
    "{% for m in messages %}<|im_start|>{{ start if m.role == 'assistant' else 'user\n' }}"
    "{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>{{ start }}"
)
TEMPLATES = {
    "smollm3": _SMOLLM3,
    "hermes": _TOOLS.replace("INSTRUCTION", '<tool_call>\n{"name": NAME}\n</tool_call>') + _TURNS,
    "llama": _TOOLS.replace("INSTRUCTION", '{"name": function name, "parameters": P}') + _TURNS,
    "other_format": _TOOLS.replace("INSTRUCTION", "Write CALL name(arguments).") + _TURNS,
    "no_tools": _TURNS,
    "alternating": (
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('Roles must alternate.') }}{% endif %}{% endfor %}" + _TURNS
    ),
    "always_thinks": "{# </think> #}" + _TURNS + "<think>\n\n",
}
