"""vosk-server's WebSocket protocol. Each frame of audio gets exactly one answer, and nothing is sent unasked."""

import asyncio
import contextlib
import functools
import json
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future
from dataclasses import replace
from typing import Any

import grpc
from aiohttp import WSCloseCode, WSMsgType, web

from bridge.audio import wav
from bridge.audio.packets import PAUSE_SECONDS
from bridge.audio.samples import check_rate
from bridge.errors import InputError
from bridge.recognition.vosk_stream import VoskSettings, VoskStream
from bridge.server.calls import FailedCallError
from bridge.server.http.work import finished, lease_recogniser, on_thread, without_stalls
from bridge.server.speech import LiveCall, Speech
from bridge.transcripts.phrase_lists import check_grammar
from bridge.transcripts.request import Request, check_nbest
from bridge.transcripts.vocabulary import check_terms
from bridge.transcripts.vosk_json import nothing_heard

MOST_FRAME_BYTES = 16 << 20
_MOST_REASON_BYTES = 120
_CLOSE_CODES = {
    grpc.StatusCode.RESOURCE_EXHAUSTED: WSCloseCode.TRY_AGAIN_LATER,
    grpc.StatusCode.INVALID_ARGUMENT: WSCloseCode.POLICY_VIOLATION,
    grpc.StatusCode.NOT_FOUND: WSCloseCode.POLICY_VIOLATION,
}


class VoskSocket:
    """One caller's socket. Its stream is opened with its first audio."""

    def __init__(self, request: web.Request, speech: Speech, default_rate: int) -> None:
        self._http, self._speech, self._default_rate = request, speech, default_rate
        # Asterisk insists on the subprotocol. Samples do not compress.
        self._socket = web.WebSocketResponse(protocols=["ws"], compress=False, max_msg_size=MOST_FRAME_BYTES, timeout=1)
        self._model, self._rate, self._request, self._settings = "", 0, Request(), VoskSettings(words=True)
        self._opened: tuple[LiveCall, VoskStream] | None = None
        self._stack, self._is_wanted = contextlib.ExitStack(), True

    @property
    def is_open(self) -> bool:
        """Whether the handshake has been made."""
        return self._socket.prepared

    async def serve(self) -> web.WebSocketResponse:
        """Answer the caller until one side ends the call."""
        if not self._socket.can_prepare(self._http):
            raise InputError("expected a WebSocket handshake")
        await self._socket.prepare(self._http)
        try:
            with self._stack:
                while await self._answer_next():
                    pass
        except asyncio.CancelledError:
            await self._close(WSCloseCode.GOING_AWAY, "the server is stopping")
            raise
        await self._close(WSCloseCode.OK, "")
        return self._socket

    async def fail(self, failure: FailedCallError) -> web.WebSocketResponse:
        """Close the socket with the reason. A text frame would be taken for a result."""
        await self._close(_CLOSE_CODES.get(failure.code, WSCloseCode.INTERNAL_ERROR), failure.message)
        return self._socket

    async def _close(self, code: WSCloseCode, reason: str) -> None:
        whole_characters = reason.encode()[:_MOST_REASON_BYTES].decode(errors="ignore")
        await self._socket.close(code=code, message=whole_characters.encode(), drain=False)

    async def _answer_next(self) -> bool:
        """Take one frame. Returns whether more may come."""
        loop = asyncio.get_running_loop()
        rest = loop.call_later(PAUSE_SECONDS, self._opened[0].rest) if self._opened else None
        try:
            message = await self._socket.receive()
        finally:
            if rest:
                rest.cancel()
        if message.type is WSMsgType.ERROR:
            raise InputError(f"its WebSocket frame is malformed, or over {MOST_FRAME_BYTES} bytes")
        if message.type not in (WSMsgType.BINARY, WSMsgType.TEXT):
            return False
        answer, goes_on = await (self._hear if message.type is WSMsgType.BINARY else self._obey)(message.data)
        if answer and self._is_active():  # Asterisk leaves after `eof`, without reading
            with contextlib.suppress(ConnectionError):
                async with without_stalls("read a result"):
                    await self._socket.send_str(answer)
        return goes_on

    def _give_up(self) -> None:
        self._is_wanted = False

    def _is_active(self) -> bool:
        return self._is_wanted and self._http.transport is not None

    async def _hear(self, audio: bytes) -> tuple[str, bool]:
        call, stream = self._opened or await on_thread(functools.partial(self._open, audio))

        def steps() -> Iterator[str | None]:
            for _ in stream.hear(audio):
                if not self._is_active():
                    raise CancelledError
                yield None
            yield stream.ended() if stream.has_ended else stream.partial()

        if len(audio) < call.lacking_bytes and not stream.has_ended:  # so little work is not worth another thread
            return "".join(filter(None, call.counted(steps()))), True
        return await self._answer_of(call.submit(steps())), True

    async def _answer_of(self, work: Future[list[str]]) -> str:
        (answer,) = await finished(asyncio.wrap_future(work), self._give_up)
        return answer

    async def _obey(self, text: str) -> tuple[str, bool]:
        """The answer to a text frame, which is empty for a config, and whether more may come."""
        try:
            fields = json.loads(text, strict=False)
        except (ValueError, RecursionError):
            fields = None
        match fields:
            case {"config": dict(config)}:
                await on_thread(functools.partial(self._configure, config))
                return "", True
            case {"eof": _} | {"reset": _}:
                if not self._opened:
                    return nothing_heard(has_alternatives=bool(self._settings.alternatives)), "eof" not in fields
                call, stream = self._opened
                return await self._answer_of(call.submit(_final(stream), is_urgent=True)), "eof" not in fields
        raise InputError('expected audio in binary frames, or JSON with "config", "eof" or "reset"')

    def _configure(self, config: dict[str, Any]) -> None:
        """Take what a config says. Vosk would pass over most of one that comes after audio; here it takes effect."""
        try:
            rate = float(config.get("sample_rate", self._rate))
            alternatives = int(config.get("max_alternatives", self._settings.alternatives))
        except (TypeError, ValueError, OverflowError):
            raise InputError("expected numbers as sample_rate and max_alternatives") from None
        if "sample_rate" in config:
            check_rate(rate)
        check_nbest(alternatives)
        model, request = str(config.get("model", self._model)), self._request
        if "vocabulary" in config:
            request = replace(request, vocabulary=check_terms(config["vocabulary"]))
        if "phrase_list" in config:
            request = replace(request, grammar=check_grammar(config["phrase_list"] or []))
        self._settings.alternatives, self._settings.words = (
            alternatives,
            bool(config.get("words", self._settings.words)),
        )
        if self._opened and model != self._model:  # as in Vosk, another model starts afresh
            self._stack.close()
            self._opened = None
        if self._opened and "sample_rate" in config and round(rate) != self._rate:
            raise InputError(f"its audio began at {self._rate} Hz: expected no other sample_rate after that")
        if self._opened and request != self._request:
            self._opened[1].set_grammar(request)
        self._model, self._rate, self._request = model, round(rate), request

    def _open(self, audio: bytes) -> tuple[LiveCall, VoskStream]:
        header = wav.SIGNATURE.match(audio) and wav.read_header(lambda at, size: audio[at : at + size])
        self._rate = self._rate or (header.rate if header else self._default_rate)
        lease = self._stack.enter_context(lease_recogniser(self._speech.registry, self._model))
        call = self._stack.enter_context(LiveCall(self._speech, lease, self._rate, self._request))
        self._opened = call, VoskStream(call.system, call.stream, self._settings)
        return self._opened


def _final(stream: VoskStream) -> Iterator[str]:
    yield stream.final()
