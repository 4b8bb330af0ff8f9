"""What a decode is to do, and so which commands its jobs run."""

from dataclasses import dataclass

from bridge.model.folder import Rescoring
from bridge.system.discovery import DecodeOverrides
from bridge.system.setup import DecodeSetup


@dataclass(frozen=True)
class Plan:
    """A system, and the recogniser that a data folder goes through."""

    setup: DecodeSetup
    overrides: DecodeOverrides
    like: str
    """`decode` for that of Kaldi's recipes; else `transcribe` or `live`."""
    from_audio: bool

    @property
    def uses_streams(self) -> bool:
        """Whether jobs push audio into streams. If not, features go through Kaldi's programs to the network."""
        return self.from_audio and self.setup.search == "bridge" and not self.setup.ivectors

    @property
    def rescoring(self) -> Rescoring | None:
        """What is left to rescore a job's lattices. Streams rescore their own."""
        return None if self.uses_streams else self.setup.rescoring
