"""Requests for words, and transcripts, as messages."""

from collections.abc import Iterable

from bridge.kaldi.text import printable
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.transcripts.phrase_lists import listed_phrases
from bridge.transcripts.request import Request
from bridge.transcripts.transcript import Alternative, Transcript, Word


def decode_file_request(message: pb.RecognizeRequest) -> Request:
    """What the first message of a file asks for."""
    phrases = listed_phrases(message.phrases or None)
    return Request(phrases, message.nbest, split_channels=message.split_channels, headerless=message.headerless)


def decode_live_request(config: pb.LiveConfig) -> Request:
    """What the first message of a live stream asks for."""
    return Request(listed_phrases(config.phrases or None), config.nbest, endpoint=config.endpoint)


def encode_transcript(transcript: Transcript) -> pb.Transcript:
    """A transcript's message. A byte of a word that is not UTF-8 is written as an escape."""
    alternatives = (
        pb.Alternative(text=printable(each.text), words=_encode_words(each.words), score=each.score)
        for each in transcript.alternatives
    )
    words = _encode_words(transcript.words)
    return pb.Transcript(
        text=printable(transcript.text), words=words, final=transcript.final, alternatives=alternatives
    )


def decode_transcript(message: pb.Transcript, offset: float = 0.0) -> Transcript:
    """A message's transcript, with `offset` seconds added to its times."""
    alternatives = (Alternative(_decode_words(each.words, offset), each.score) for each in message.alternatives)
    return Transcript(_decode_words(message.words, offset), message.final, tuple(alternatives))


def _encode_words(words: Iterable[Word]) -> list[pb.Word]:
    return [pb.Word(word=printable(w.word), start=w.start, end=w.end, confidence=w.confidence) for w in words]


def _decode_words(words: Iterable[pb.Word], offset: float) -> tuple[Word, ...]:
    return tuple(Word(w.word, round(w.start + offset, 3), round(w.end + offset, 3), w.confidence) for w in words)
