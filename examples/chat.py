"""A chat through the `openai` client. Type a line to get a reply, and Ctrl-D to leave.

Start `playground serve hf:HuggingFaceTB/SmolLM2-135M-Instruct`, then: python examples/chat.py [URL]
"""

import sys

from openai import OpenAI

url = sys.argv[1] if sys.argv[1:] else "http://127.0.0.1:8000"
client = OpenAI(base_url=f"{url}/v1", api_key="unused")
model = client.models.list().data[0].id
messages = [{"role": "system", "content": "You keep an inn, and you answer in a sentence or two."}]

for line in sys.stdin:
    messages.append({"role": "user", "content": line.strip()})
    reply = ""
    for chunk in client.chat.completions.create(
        model=model, messages=messages, temperature=0.7, max_tokens=120, seed=1, stream=True
    ):
        reply += (text := chunk.choices[0].delta.content or "")
        print(text, end="", flush=True)
    print()
    messages.append({"role": "assistant", "content": reply})
