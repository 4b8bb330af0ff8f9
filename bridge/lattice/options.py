"""The settings of determinisation. They are Kaldi's, under Kaldi's names and with its defaults."""

from dataclasses import dataclass

from bridge.kaldi.options import option


@dataclass
class DeterminizeOptions:
    """Those options of Kaldi's lattice decoders that shape the lattice."""

    lattice_beam: float = option(10.0, "Lattice beam")
    phone_determinize: bool = option(True, "First determinize on phones and words")
    word_determinize: bool = option(True, "Then determinize on words")
    minimize: bool = option(False, "Push and minimize after determinization")
    delta: float = option(2.0**-10, "Tolerance in determinization")
    max_mem: int = option(50_000_000, "Rough limit on memory in determinization, which narrows the beam to keep it")
