"""The page on which a person tries the served models, and the one call that only it needs."""

import base64
import functools
import hashlib
import json
import re
from pathlib import Path

from aiohttp import web

from bridge.errors import InputError
from bridge.server.http.transcriptions import subtitles
from bridge.server.http.work import on_thread, without_stalls
from bridge.transcripts.formats import SUBTITLES
from bridge.transcripts.transcript import Transcript, Word

# Enough for the words of the longest recording that a server takes by default.
_MOST_BYTES, _MOST_WORD_CHARACTERS, _LATEST_SECONDS = 8 << 20, 1000, 1e7


def page_response() -> web.Response:
    """The page. The browser is told to run only the page's own script, and to load nothing from elsewhere."""
    text, policy = _page()
    return web.Response(text=text, content_type="text/html", headers={"Content-Security-Policy": policy})


async def subtitles_response(request: web.Request) -> web.Response:
    """Lay out the words that the page shows, so that its subtitles have just those."""
    if (form := request.query.get("format", "")) not in SUBTITLES or not 0 < (
        request.content_length or 0
    ) <= _MOST_BYTES:
        raise InputError(f"expected ?format=srt or vtt, and at most {_MOST_BYTES} bytes of words")
    async with without_stalls("send the words"):
        body = await request.content.read()
    return await on_thread(lambda: subtitles(form, Transcript(_read_words(body))))


def _read_words(body: bytes) -> tuple[Word, ...]:
    try:
        words = tuple(
            Word(" ".join(w["word"].split()), float(w["start"]), float(w["end"]), 0) for w in json.loads(body)
        )
        if all(0 < len(w.word) <= _MOST_WORD_CHARACTERS and 0 <= w.start <= w.end < _LATEST_SECONDS for w in words):
            return words
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        pass
    raise InputError("expected a JSON list of objects with word, start and end")


@functools.cache
def _page() -> tuple[str, str]:
    text = Path(__file__).with_name("page.html").read_text("utf-8")
    (script,) = re.findall(r"(?s)<script>(.*?)</script>", text)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    sources = f"script-src 'sha256-{digest}' blob:; style-src 'unsafe-inline'; connect-src 'self'; media-src blob:"
    return text, f"default-src 'none'; {sources}; img-src data:; frame-ancestors 'none'"
