"""Transcripts as messages."""

from bridge.forward.transcript import Transcript, Word
from bridge.kaldi.text import printable
from bridge.rpc.generated import kaldi_bridge_pb2 as pb


def encode_transcript(transcript: Transcript) -> pb.Transcript:
    """Its message. A byte of a word that is not UTF-8 is written as an escape."""
    words = [
        pb.Word(word=printable(w.word), start=w.start, end=w.end, confidence=w.confidence) for w in transcript.words
    ]
    return pb.Transcript(text=printable(transcript.text), words=words, final=transcript.final)


def decode_transcript(message: pb.Transcript, offset: float = 0.0) -> Transcript:
    """The transcript, with `offset` seconds added to its times."""
    words = (Word(w.word, round(w.start + offset, 3), round(w.end + offset, 3), w.confidence) for w in message.words)
    return Transcript(tuple(words), message.final)
