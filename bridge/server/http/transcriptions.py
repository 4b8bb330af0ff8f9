"""OpenAI's transcription API, so that its clients and curl can send files."""

import asyncio
import functools
import json
import math
import statistics
import tempfile
import threading
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import grpc
from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from bridge.audio.headerless import headerless_kind
from bridge.errors import InputError, UnknownModelError, error_context
from bridge.kaldi.text import printable
from bridge.rpc.transport import MAX_UTTERANCE_BYTES
from bridge.server import admission
from bridge.server.calls import FailedCallError
from bridge.server.http.work import lease_recogniser, on_thread, recognisers, without_stalls
from bridge.server.registry import Registry
from bridge.server.speech import Speech, add_to_upload
from bridge.transcripts.formats import SUBTITLES, TEXT_GRID, Formatter, word_objects
from bridge.transcripts.request import Request, check_text
from bridge.transcripts.subtitles import cue_words
from bridge.transcripts.transcript import Transcript, Word
from bridge.transcripts.vocabulary import check_terms

_FORMATS = ("json", "text", "srt", "vtt", "verbose_json", TEXT_GRID)
_MOST_FIELDS, _MOST_FIELD_BYTES = 64, 4 << 20
# A caller has STALL_SECONDS for each of these.
_PROGRESS_BYTES = 1 << 14
_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.PERMISSION_DENIED: 403,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.DEADLINE_EXCEEDED: 408,
    grpc.StatusCode.OUT_OF_RANGE: 413,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.UNAVAILABLE: 503,
}


def error_response(failure: FailedCallError) -> web.Response:
    """A failure in the form that OpenAI's clients parse."""
    status = _STATUSES.get(failure.code, 500)
    kind = "invalid_request_error" if status < 500 else "server_error"
    error = {"message": failure.message, "type": kind, "param": None, "code": failure.code.name.lower()}
    return web.json_response({"error": error}, status=status)


def models_response(registry: Registry, name: str) -> web.Response:
    """The list of the models that give words, or the one of that name."""
    names = [_served_name(registry, name)] if name else recognisers(registry)
    models = [{"id": each, "object": "model", "created": 0, "owned_by": "kaldi-bridge"} for each in names]
    return web.json_response(models[0] if name else {"object": "list", "data": models})


async def transcribe(request: web.Request, speech: Speech) -> web.Response:
    """Recognise the file in a form."""
    if (request.content_length or 0) > MAX_UTTERANCE_BYTES + _MOST_FIELD_BYTES:
        raise FailedCallError(grpc.StatusCode.OUT_OF_RANGE, f"expected a file of at most {MAX_UTTERANCE_BYTES} bytes")
    if request.headers.get("Expect", "").lower() == "100-continue":
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    with tempfile.TemporaryFile() as file:
        fields, is_cancelled = await _read_form(request, file), threading.Event()
        if (form := fields.get("response_format") or "json") not in _FORMATS:
            raise InputError(f"response_format is {form[:40]!r}: expected one of {', '.join(_FORMATS)}")
        if form == TEXT_GRID and "text" not in fields:
            raise InputError(f"response_format is {TEXT_GRID}: expected a `text` to align")

        def recognize() -> web.Response:
            terms = check_terms(fields.get("vocabulary", "").splitlines())
            text = check_text(fields["text"]) if "text" in fields else ()
            wanted = Request(headerless=headerless_kind(Path(fields["file"])), vocabulary=terms, text=text)
            name = _served_name(speech.registry, fields.get("model", ""))
            with lease_recogniser(speech.registry, name) as lease, error_context(fields["file"][:200] or "the file"):
                (transcript,), seconds = speech.recognize(
                    lease, wanted, file, lambda: request.transport is not None and not is_cancelled.is_set()
                )
            return _response(form, transcript, seconds, fields)

        return await on_thread(recognize, is_cancelled.set)


def subtitles(form: str, transcript: Transcript) -> web.Response:
    """A transcript as `srt`, `vtt` or `textgrid`."""
    formatter = Formatter(form)
    return web.Response(
        text="".join(f"{printable(n)}\n" for n in (*formatter.header, *formatter.lines("", [transcript])))
    )


def _served_name(registry: Registry, name: str) -> str:
    """The model that a caller means. Clients must name one, so where there is only one, any name will do."""
    if name in (names := recognisers(registry)):
        return name
    if len(names) != 1:
        raise UnknownModelError(f"there is no model {name[:80]!r} that gives words: expected one of {names}")
    return names[0]


async def _read_form(request: web.Request, file: IO[bytes]) -> dict[str, str]:
    """Write the form's `file`, and return its other fields and that file's name."""
    if request.content_type != "multipart/form-data":
        raise InputError("expected multipart/form-data with a `file`, as from `curl -F file=@talk.mp3`")
    fields: dict[str, str] = {}
    count = text_bytes = unrewarded = 0
    try:
        async with without_stalls(f"send {_PROGRESS_BYTES} bytes") as timeout:
            async for part in await request.multipart():
                if not isinstance(part, BodyPartReader) or (count := count + 1) > _MOST_FIELDS:
                    raise InputError(f"expected a plain form of at most {_MOST_FIELDS} fields")
                if part.name == "file" and "file" in fields:
                    raise InputError("expected one `file`")
                value = bytearray()
                while not part.at_eof():
                    chunk = await part.read_chunk(1 << 16)
                    if (unrewarded := unrewarded + len(chunk)) >= _PROGRESS_BYTES:
                        timeout.reschedule(asyncio.get_running_loop().time() + admission.STALL_SECONDS)
                        unrewarded = 0
                    if part.name == "file":
                        add_to_upload(file, chunk)
                    elif (text_bytes := text_bytes + len(chunk)) > _MOST_FIELD_BYTES:
                        raise InputError(f"expected at most {_MOST_FIELD_BYTES} bytes in the fields but `file`")
                    else:
                        value += chunk
                fields[part.name or ""] = (part.filename or "") if part.name == "file" else value.decode("utf-8-sig")
    except (ValueError, AssertionError, RuntimeError, HttpProcessingError, web.RequestPayloadError) as error:
        raise InputError(f"its form is malformed: {str(error)[:200]}") from None
    if "file" not in fields:
        raise InputError("expected a `file` in the form, as from `curl -F file=@talk.mp3`")
    return fields


def _response(form: str, transcript: Transcript, seconds: float, fields: dict[str, str]) -> web.Response:
    text, dumps = printable(transcript.text), functools.partial(json.dumps, ensure_ascii=False)
    if fields.get("stream", "").lower() == "true":
        events = {"type": "transcript.text.delta", "delta": text}, {"type": "transcript.text.done", "text": text}
        return web.Response(text="".join(f"data: {dumps(e)}\n\n" for e in events), content_type="text/event-stream")
    if form in (*SUBTITLES, TEXT_GRID):
        return subtitles(form, transcript)
    if form == "text":
        return web.Response(text=f"{text}\n")
    answer: dict[str, object] = {"text": text, "usage": {"type": "duration", "seconds": math.ceil(seconds)}}
    if form == "verbose_json":
        answer |= {"task": "transcribe", "language": fields.get("language", ""), "duration": round(seconds, 3)}
        answer["segments"] = [_segment(number, words) for number, words in enumerate(cue_words(transcript.words))]
        answer["words"] = word_objects(transcript.alignment or transcript.words)
    return web.json_response(answer, dumps=dumps)


def _segment(number: int, words: Sequence[Word]) -> dict[str, object]:
    """A subtitle's worth of words. The fields that only Whisper's decoder has get neutral values."""
    text = printable(" ".join(word.word for word in words))
    sureness = statistics.fmean(math.log(max(word.confidence, 1e-4)) for word in words)
    ratio = len(text.encode()) / len(zlib.compress(text.encode()))
    fields = {"id": number, "start": words[0].start, "end": words[-1].end, "text": text, "avg_logprob": sureness}
    return fields | {"compression_ratio": ratio, "seek": 0, "tokens": [], "temperature": 0.0, "no_speech_prob": 0.0}
