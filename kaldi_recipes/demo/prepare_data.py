"""Normalise the prompts' transcripts and split them into train/ and test/ data folders."""

import argparse
import gzip
import hashlib
import re
from pathlib import Path

TRANSCRIPTS = "usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz"
RECORDINGS = "usr/share/asterisk/sounds/en_US_f_Allison"
SPEAKER = "allison"
TEST_SENTENCES = 30
TEST_LENGTHS = range(4, 11)
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
SPOKEN = {"*": "star", "#": "pound"} | {str(digit): word for digit, word in enumerate(DIGITS)}


def normalise(transcript: str) -> str:
    """Return the spoken words in lower case, or "" if the transcript doesn't determine them."""
    # Brackets describe tones and silences; longer numbers and dotted names can be read in several ways.
    if re.search(r"[\[(<]|\d\w|\w\d|\w\.\w", transcript):
        return ""
    tokens = re.findall(r"[a-z]+(?:'[a-z]+)?|[\d*#]", transcript.lower())
    return " ".join(SPOKEN.get(token, token) for token in tokens)


def read_prompts(root: Path) -> dict[Path, str]:
    """Map each usable recording to its sentence."""
    prompts = {}
    for line in gzip.decompress((root / TRANSCRIPTS).read_bytes()).decode().splitlines():
        name, _, transcript = line.partition(":")
        recording = root / RECORDINGS / f"{name}.wav"
        if (sentence := normalise(transcript)) and recording.is_file():
            prompts[recording] = sentence
    return prompts


def hold_out(sentences: set[str]) -> set[str]:
    """Choose the test sentences from their text alone, in the order of their SHA-256."""
    test: set[str] = set()
    for sentence in sorted(sentences, key=lambda text: hashlib.sha256(text.encode()).digest()):
        if len(sentence.split()) not in TEST_LENGTHS:
            continue
        if any(f" {sentence} " in f" {other} " for other in sentences - {sentence}):
            continue
        candidate = test | {sentence}
        if vocabulary(candidate) <= vocabulary(sentences - candidate):
            test = candidate
        if len(test) == TEST_SENTENCES:
            break
    return test


def vocabulary(sentences: set[str]) -> set[str]:
    """Return the distinct words of the sentences."""
    return {word for sentence in sentences for word in sentence.split()}


def write_folder(folder: Path, prompts: dict[Path, str], root: Path) -> None:
    """Write text, utt2spk and a wav/ folder of links to the recordings."""
    (folder / "wav").mkdir(parents=True)
    sentences = {}
    for recording, sentence in prompts.items():
        key = "-".join(recording.relative_to(root / RECORDINGS).with_suffix("").parts)
        (folder / "wav" / f"{key}.wav").symlink_to(recording)
        sentences[key] = sentence
    (folder / "text").write_text("".join(f"{key} {sentences[key]}\n" for key in sorted(sentences)))
    (folder / "utt2spk").write_text("".join(f"{key} {SPEAKER}\n" for key in sorted(sentences)))


def main() -> None:
    """Write both folders; every recording of a test sentence stays out of training."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="tree that holds the two unpacked Debian packages")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    root = args.root.resolve()
    prompts = read_prompts(root)
    held_out = hold_out(set(prompts.values()))
    train = {recording: text for recording, text in prompts.items() if text not in held_out}
    test = {min(path for path in prompts if prompts[path] == text): text for text in held_out}
    write_folder(args.out / "train", train, root)
    write_folder(args.out / "test", test, root)


if __name__ == "__main__":
    main()
