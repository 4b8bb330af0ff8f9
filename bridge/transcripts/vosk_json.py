"""Results as Vosk writes them, to the last space: some programs slice these strings instead of parsing them."""

import json
from collections.abc import Mapping, Sequence

from bridge.kaldi.text import printable
from bridge.transcripts.transcript import Transcript, Word


def nothing_heard(*, has_alternatives: bool) -> str:
    """The answer when no utterance is in progress. Vosk lays it out unlike the others."""
    return '{"alternatives" : [{"text": "", "confidence" : 1.0}] }' if has_alternatives else '{"text": ""}'


def partial_json(transcript: Transcript, *, has_words: bool) -> str:
    """The words so far. They are those of one path, so each has a confidence of 1."""
    words = [fields | {"conf": 1.0} for fields in _word_fields(transcript.words)] if has_words else []
    return _laid_out({"partial": transcript.text, "partial_result": words})


def result_json(transcript: Transcript, speaker: Mapping[str, object], *, has_words: bool) -> str:
    """An utterance's words, or its alternatives if it has any. `speaker` holds the fields of its x-vector, if any."""
    if transcript.alternatives:
        alternatives = [
            {"text": each.text, "confidence": each.score, "result": _word_fields(each.words if has_words else ())}
            for each in transcript.alternatives
        ]
        return _laid_out({"alternatives": alternatives, **speaker})
    words = transcript.words if has_words else ()
    sure = [fields | {"conf": float(word.confidence)} for fields, word in zip(_word_fields(words), words, strict=True)]
    return _laid_out({"text": transcript.text, "result": sure, **speaker})


def _word_fields(words: Sequence[Word]) -> list[dict[str, object]]:
    return [{"word": word.word, "start": float(word.start), "end": float(word.end)} for word in words]


def _laid_out(value: object, depth: int = 1) -> str:
    """JSON with sorted keys and six decimals. A key whose list is empty is left out."""
    if isinstance(value, dict):
        keys = sorted(key for key in value if value[key] != [])
        lines = ",\n".join(f'{"  " * depth}"{key}" : {_laid_out(value[key], depth + 1)}' for key in keys)
        return f"{{\n{lines}\n{'  ' * (depth - 1)}}}"
    if isinstance(value, list):
        return f"[{', '.join(_laid_out(item, depth + 1) for item in value)}]"
    if isinstance(value, float):
        return f"{value:.6f}"
    return json.dumps(printable(value) if isinstance(value, str) else value, ensure_ascii=False)
