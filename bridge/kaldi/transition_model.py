"""What a decoder needs of Kaldi's transition model: each transition-id's pdf, and where phones begin."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bridge.arrays import Array
from bridge.errors import InputError
from bridge.kaldi.objects import ObjectReader

# For each state of a phone's HMM, the states that its transitions lead to.
Hmm = list[list[int]]


@dataclass(frozen=True, eq=False)
class TransitionModel:
    """A transition model, as arrays indexed by transition-id. Index 0 stands for epsilon."""

    pdfs: Array
    phones: Array
    entered_phones: Array
    """The phone, for a transition that leaves its first state; else 0."""
    has_loop_pdfs: bool
    """Whether self-loops have pdfs of their own, as in a chain model."""
    log_probs: Array
    """float32."""
    self_loops: Array
    """The transition-id that stays in the same state of the HMM, which may be this one; 0 if none does."""
    firsts: Array
    """The first transition-id out of the same state of the HMM, with the same pdfs."""
    states: Array
    targets: Array
    """The states of its phone's HMM that it leads from and to. The target is -1 where it leaves the phone."""

    @property
    def pdf_count(self) -> int:
        """The columns that scores must have."""
        return int(self.pdfs.max()) + 1

    def costs(self, transition_scale: float, self_loop_scale: float) -> Array:
        """What each transition-id adds to a training graph. The choice to stay in a state or not has its own scale."""
        is_loop = self.self_loops == np.arange(len(self.pdfs))
        with np.errstate(all="ignore"):  # a graph with a weight that is not a number is refused
            staying = np.where(self.self_loops, np.exp(self.log_probs[self.self_loops], dtype=float), 0)
            leaving = np.log(np.maximum(1 - staying, 1e-10))
            onward = self_loop_scale * leaving + transition_scale * (self.log_probs - leaving)
            return np.append(0, -np.where(is_loop, self_loop_scale * self.log_probs, onward)[1:])

    @classmethod
    def read(cls, reader: ObjectReader) -> Self:
        """Read the start of a .mdl file."""
        reader.expect("<TransitionModel>")
        reader.expect("<Topology>")
        hmms = _binary_topology(reader) if reader.binary else _text_topology(reader)
        if (form := reader.token()) not in ("<Triples>", "<Tuples>"):
            raise InputError(f"expected <Triples> or <Tuples>, found {form[:40]!r}")
        pdfs, phones, entered, loops, firsts, states, ends = ([0] for _ in range(7))
        width = 4 if form == "<Tuples>" else 3
        for phone, state, forward_pdf, *rest in (
            reader.many_integers(width * reader.integer()).reshape(-1, width).tolist()
        ):
            loop_pdf = rest[0] if rest else forward_pdf
            if not 0 <= state < len(hmms.get(phone, ())) or min(forward_pdf, loop_pdf) < 0:
                raise InputError(f"its transition model is damaged at state {state} of phone {phone}")
            targets = hmms[phone][state]
            loops += [len(pdfs) + targets.index(state) if state in targets else 0] * len(targets)
            firsts += [len(pdfs)] * len(targets)
            states += [state] * len(targets)
            ends += [target if target < len(hmms[phone]) - 1 else -1 for target in targets]
            pdfs += [loop_pdf if target == state else forward_pdf for target in targets]
            phones += [phone] * len(targets)
            entered += [phone if state == 0 and target != state else 0 for target in targets]
        reader.expect(form.replace("<", "</"))
        reader.expect("<LogProbs>")
        if (count := len(log_probs := reader.array(1))) != len(pdfs):
            raise InputError(f"its transition model has {len(pdfs) - 1} transitions, but {count - 1} probabilities")
        pdf_of, phone_of, entered_by, *others = np.array([pdfs, phones, entered, loops, firsts, states, ends], np.int32)
        return cls(pdf_of, phone_of, entered_by, form == "<Tuples>", log_probs, *others)


def _binary_topology(reader: ObjectReader) -> dict[int, Hmm]:
    reader.integers()
    entry_of_phone = reader.integers()
    # A count of -1 announces that each state has a second pdf class, for its self-loop.
    has_loop_classes = (count := reader.integer()) == -1

    def read_transition() -> int:
        target, _ = reader.integer(), reader.real()
        return target

    def read_state() -> list[int]:
        for _ in range(2 if has_loop_classes else 1):
            reader.integer()
        return [read_transition() for _ in range(reader.integer())]

    entries = [
        [read_state() for _ in range(reader.integer())] for _ in range(reader.integer() if has_loop_classes else count)
    ]
    reader.expect("</Topology>")
    return {phone: entries[entry] for phone, entry in enumerate(entry_of_phone) if 0 <= entry < len(entries)}


def _text_topology(reader: ObjectReader) -> dict[int, Hmm]:
    hmms: dict[int, Hmm] = {}
    hmm: Hmm = []
    while (token := reader.token()) != "</Topology>":
        if token == "<ForPhones>":
            hmm = []
            while reader.peek() != b"<":
                hmms[reader.integer()] = hmm
        elif token == "<State>":
            hmm.append([])
        elif token == "<Transition>" and hmm:
            hmm[-1].append(reader.integer())
    return hmms
