"""Starts a stock Firefox for Playwright, and relays their WebDriver BiDi messages.

Playwright sends `emulation.setMediaFeaturesOverride` for every new context, and fails if the
browser lacks that command, as Firefox ESR 153 does. The relay acknowledges it without forwarding
it, so `color_scheme` has no effect in Firefox. Usage: `firefox_launcher.py EXECUTABLE ARGUMENT...`
"""

import asyncio
import contextlib
import json
import re
import sys

import websockets

UNSUPPORTED_COMMAND = "emulation.setMediaFeaturesOverride"
BANNER = "WebDriver BiDi listening on "


async def relay_messages(client, browser_url):
    async with websockets.connect(browser_url, max_size=None, ping_interval=None) as browser:

        async def forward_commands():
            async for message in client:
                command = json.loads(message)
                if command["method"] == UNSUPPORTED_COMMAND:
                    reply = {"type": "success", "id": command["id"], "result": {}}
                    await client.send(json.dumps(reply))
                else:
                    await browser.send(message)

        async def forward_replies():
            async for message in browser:
                await client.send(message)
            await client.close()

        with contextlib.suppress(websockets.ConnectionClosed):
            await asyncio.gather(forward_commands(), forward_replies())


async def main():
    firefox = await asyncio.create_subprocess_exec(*sys.argv[1:], stderr=asyncio.subprocess.PIPE)
    async for line in firefox.stderr:
        sys.stderr.buffer.write(line.replace(BANNER.encode(), b""))
        if match := re.search(rf"{BANNER}(\S+)", line.decode(errors="replace")):
            break
    else:
        sys.exit("Firefox exited before it opened its WebDriver BiDi port.")
    async with websockets.serve(
        lambda client: relay_messages(client, f"{match[1]}/session"),
        "127.0.0.1",
        0,
        max_size=None,
        ping_interval=None,
    ) as server:
        print(f"{BANNER}ws://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
        await firefox.communicate()


if __name__ == "__main__":
    asyncio.run(main())
