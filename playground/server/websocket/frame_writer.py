"""Buffers a websocket's outgoing frames, which one greenlet writes to the socket in batches."""

import socket
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress

import gevent
import gevent.event

from playground.protocol.limits import Limits

_FINAL_TEXT_FRAME = 0x81
_BACKPRESSURE_BYTES = 256 << 10  # Above this many buffered bytes, the connection's jobs are paused.


class FrameWriter:
    """A send buffer that aborts at `limits.unsent` or `limits.stall`. Only `close` blocks."""

    def __init__(self, client: socket.socket, limits: Limits, abort: Callable[[], None]) -> None:
        self._socket, self._limits, self._abort_connection = client, limits, abort
        self._unsent = bytearray()
        self._wake_sender = gevent.event.Event()
        self._is_finished = False
        self.backpressure = False
        self.on_backpressure: Callable[[bool], None] | None = None
        self._sender = gevent.spawn(self._send_queued_frames)

    def send_text(self, messages: Iterable[bytes]) -> None:
        """Queue a text frame per UTF-8 message, bypassing simple-websocket's slower encoder."""
        frames = bytearray()
        for message in messages:
            size = len(message)
            if size < 126:
                frames += bytes((_FINAL_TEXT_FRAME, size))
            elif size < 1 << 16:
                frames += struct.pack("!BBH", _FINAL_TEXT_FRAME, 126, size)
            else:
                frames += struct.pack("!BBQ", _FINAL_TEXT_FRAME, 127, size)
            frames += message
        self.send_frames(frames)

    def send_frames(self, frames: bytes | bytearray) -> None:
        if self._is_finished:
            return
        if len(self._unsent) > self._limits.unsent:
            self._discard_frames_and_abort()
            return
        self._unsent += frames
        self._wake_sender.set()
        self._set_backpressure(len(self._unsent) > _BACKPRESSURE_BYTES)

    def finish_writing(self) -> None:
        """Ignore further frames, and half-close the TCP connection once the buffer is flushed."""
        self._is_finished = True
        self._wake_sender.set()

    def close(self) -> None:
        self.finish_writing()
        self._sender.join()
        self.on_backpressure = None

    def _send_queued_frames(self) -> None:
        try:
            while self._unsent or not self._is_finished:
                self._wake_sender.wait()
                self._wake_sender.clear()
                while self._unsent:
                    data, self._unsent = self._unsent, bytearray()
                    self._write_all_bytes(memoryview(data))
                self._set_backpressure(False)
        except OSError:
            self._discard_frames_and_abort()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def _write_all_bytes(self, data: memoryview) -> None:
        while data:
            with gevent.Timeout(self._limits.stall, TimeoutError):
                data = data[self._socket.send(data) :]

    def _discard_frames_and_abort(self) -> None:
        self._unsent.clear()
        self.finish_writing()
        self._abort_connection()

    def _set_backpressure(self, backpressure: bool) -> None:
        if backpressure != self.backpressure:
            self.backpressure = backpressure
            if self.on_backpressure:
                self.on_backpressure(backpressure)
