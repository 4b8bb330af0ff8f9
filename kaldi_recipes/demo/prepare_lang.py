"""Write a letter-based lexicon, its symbol tables and its HMM topology for the words of a Kaldi text file."""

import argparse
import math
from collections.abc import Iterable
from pathlib import Path

SILENCE = "sil"
POSITIONS = {"B": "begin", "I": "internal", "E": "end", "S": "singleton"}
# Two states, not the usual three: a word has more letters than sounds, and each state costs a frame.
LETTER_STATES = 2
SILENCE_STATES = 3


def spell(word: str) -> list[str]:
    """Return the word's letters, each marked with its position in the word."""
    letters = word.replace("'", "")
    marks = "S" if len(letters) == 1 else "B" + "I" * (len(letters) - 2) + "E"
    return [f"{letter}_{mark}" for letter, mark in zip(letters, marks, strict=True)]


def lexicon_fst(words: list[str], *, disambiguate: bool) -> list[str]:
    """Return L as a text FST, with optional silence at the start and after each word."""
    boundary, word_start = 0, 1
    half = f"{math.log(2):.6f}"
    lines = [
        f"{boundary} {word_start} <eps> <eps> {half}",
        f"{boundary} {word_start} {SILENCE} <eps> {half}",
        f"{word_start}",
    ]
    if disambiguate:
        lines.append(f"{word_start} {word_start} #0 #0")
    fresh = 2
    for word in words:
        phones = spell(word)
        if disambiguate and "'" in word:
            phones.append("#1")  # "user's" and "users" have the same letters.
        states = [word_start, *range(fresh, fresh + len(phones) - 1), boundary]
        fresh += len(phones) - 1
        for i, phone in enumerate(phones):
            lines.append(f"{states[i]} {states[i + 1]} {phone} {'<eps>' if i else word}")
    return lines


def topology_entry(phone_ids: Iterable[int], states: int) -> list[str]:
    """Return a left-to-right HMM for the phones."""
    return [
        f"<TopologyEntry> <ForPhones> {' '.join(map(str, phone_ids))} </ForPhones>",
        *(
            f"<State> {i} <PdfClass> {i} <Transition> {i} 0.75 <Transition> {i + 1} 0.25 </State>"
            for i in range(states)
        ),
        f"<State> {states} </State> </TopologyEntry>",
    ]


def lang_files(words: list[str]) -> dict[str, list[str]]:
    """Return the lines of each file, by name."""
    letters = sorted(set("".join(words)) - {"'"})
    phones = [f"{letter}_{mark}" for letter in letters for mark in POSITIONS]
    ids = {phone: i for i, phone in enumerate(["<eps>", SILENCE, *phones, "#0", "#1"])}
    by_letter = [" ".join(str(ids[f"{letter}_{mark}"]) for mark in POSITIONS) for letter in letters]
    by_position = [" ".join(str(ids[f"{letter}_{mark}"]) for letter in letters) for mark in POSITIONS]
    sets = [str(ids[SILENCE]), *by_letter]
    return {
        "phones.txt": [f"{phone} {i}" for phone, i in ids.items()],
        "words.txt": [f"{word} {i}" for i, word in enumerate(["<eps>", *words, "#0"])],
        "L.txt": lexicon_fst(words, disambiguate=False),
        "L_disambig.txt": lexicon_fst(words, disambiguate=True),
        "disambig.int": [str(ids["#0"]), str(ids["#1"])],
        "sets.int": sets,
        "roots.int": [f"shared split {phone_set}" for phone_set in sets],
        "position_questions.int": by_position,
        "word_boundary.int": [f"{ids[SILENCE]} nonword", *(f"{ids[p]} {POSITIONS[p[-1]]}" for p in phones)],
        "topo": [
            "<Topology>",
            *topology_entry((ids[phone] for phone in phones), LETTER_STATES),
            *topology_entry([ids[SILENCE]], SILENCE_STATES),
            "</Topology>",
        ],
    }


def main() -> None:
    """Write the files into the output folder."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    words = sorted({word for line in args.text.read_text().splitlines() for word in line.split()[1:]})
    for name, lines in lang_files(words).items():
        (args.out / name).write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
