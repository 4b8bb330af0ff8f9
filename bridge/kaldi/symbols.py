"""A graph's words.txt."""

from pathlib import Path

from bridge.errors import InputError
from bridge.kaldi.text import read_map


class Symbols:
    """Words and their ids."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.words = read_map(path)
        self._by_id = {number: word for word, number in self.words.items()}

    def word(self, number: int | str) -> str:
        """The word with this id."""
        if (word := self._by_id.get(str(number))) is None:
            raise InputError(f"{self._path} has no word {number}: expected the list that the graph was made with")
        return word
