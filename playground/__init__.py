"""Blend small language models and generate text with them.

`load` runs models in this process, and `Client` calls a server. Both have the same methods.
"""

# The imports are lazy so that a client never loads Numba.
lazy from playground.models.formats.source import ImportOptions
lazy from playground.protocol.errors import PlaygroundError
lazy from playground.protocol.limits import Limits
lazy from playground.sdk.client import Client
lazy from playground.sdk.local import Playground, load
lazy from playground.sdk.session import Session

__all__ = ["Client", "ImportOptions", "Limits", "Playground", "PlaygroundError", "Session", "load"]
__version__ = "0.2.0"
