"""Requests for words, and transcripts, as messages."""

from collections.abc import Iterable
from dataclasses import asdict

from bridge.kaldi.text import printable
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.transcripts.phrase_lists import listed_phrases
from bridge.transcripts.request import Request, check_text
from bridge.transcripts.transcript import AlignedWord, Alternative, Phone, Transcript, Word
from bridge.transcripts.vocabulary import check_terms


def decode_file_request(message: pb.RecognizeRequest) -> Request:
    """What the first message of a file asks for."""
    return Request(
        listed_phrases(message.phrases or None),
        message.nbest,
        split_channels=message.split_channels,
        headerless=message.headerless,
        vocabulary=check_terms(message.vocabulary),
        text=check_text(message.text) if message.text else (),
    )


def decode_live_request(config: pb.LiveConfig) -> Request:
    """What the first message of a live stream asks for."""
    phrases, terms = listed_phrases(config.phrases or None), check_terms(config.vocabulary)
    return Request(phrases, config.nbest, endpoint=config.endpoint, vocabulary=terms)


def encode_transcript(transcript: Transcript) -> pb.Transcript:
    """A transcript's message. A byte of a word that is not UTF-8 is written as an escape."""
    alternatives = (
        pb.Alternative(text=printable(each.text), words=_encode_words(each.words), score=each.score)
        for each in transcript.alternatives
    )
    words = _encode_words(transcript.words)
    return pb.Transcript(
        text=printable(transcript.text),
        words=words,
        final=transcript.final,
        alternatives=alternatives,
        alignment=[pb.AlignedWord(**asdict(word)) for word in transcript.alignment],
        seconds=transcript.seconds,
    )


def decode_transcript(message: pb.Transcript, offset: float = 0.0) -> Transcript:
    """A message's transcript, with `offset` seconds added to its times."""
    if message.alignment:
        return Transcript.aligned(map(_decode_aligned, message.alignment), message.seconds)
    alternatives = (Alternative(_decode_words(each.words, offset), each.score) for each in message.alternatives)
    return Transcript(_decode_words(message.words, offset), message.final, tuple(alternatives))


def _decode_aligned(word: pb.AlignedWord) -> AlignedWord:
    if not word.HasField("start"):
        return AlignedWord(word.word)
    phones = tuple(Phone(each.phone, each.start, each.end) for each in word.phones)
    return AlignedWord(word.word, word.start, word.end, word.confidence, phones)


def _encode_words(words: Iterable[Word]) -> list[pb.Word]:
    return [pb.Word(word=printable(w.word), start=w.start, end=w.end, confidence=w.confidence) for w in words]


def _decode_words(words: Iterable[pb.Word], offset: float) -> tuple[Word, ...]:
    return tuple(Word(w.word, round(w.start + offset, 3), round(w.end + offset, 3), w.confidence) for w in words)
