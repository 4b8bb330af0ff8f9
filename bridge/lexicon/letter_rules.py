"""Letter-to-sound rules, learnt from a lexicon: an n-gram model of pairs of a letter and the sounds that it makes."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bridge.arrays import Array
from bridge.compiled.kernels import inline, kernel
from bridge.kaldi.fst import running_total
from bridge.lexicon.phones import Sounds

NODE = np.dtype([("first", "i4"), ("pair", "i4"), ("shorter", "i4"), ("cost", "f4"), ("back_off", "f4")], align=True)
GUESS = np.dtype([("node", "i4"), ("before", "i4"), ("pair", "i4"), ("cost", "f4")], align=True)

_ORDER, _DISCOUNT = 7, 0.85
_ROUNDS, _TABLE_SIZE = 6, 1 << 21
# Pairs 0 and 1 are the start and the end of a word. They stand for letters that no word has.
_START, _END = 0, 1
_GUESSES, _BEAM = 12, 9.0
_MOST_SOUNDS = 4


class LetterRules(NamedTuple):
    """The model. A node is an n-gram, and its children follow each other in the order of their last pairs."""

    letters: Array
    """Each pair's code point, in rising order."""
    sounds: Array
    """[pairs * _MOST_SOUNDS]: each pair's sounds, and then zeros."""
    nodes: Array

    def guess(self, words: Sequence[str], count: int, beam: float) -> list[list[tuple[Sounds, float]]]:
        """For each word, up to `count` pronunciations, with their costs above the best. It ignores new letters."""
        known, sounds = set(map(chr, self.letters[2:].tolist())), self.sounds.reshape(-1, _MOST_SOUNDS).tolist()
        by_pair, found = [tuple(filter(None, row)) for row in sounds], []
        seen = np.zeros(len(self.letters), np.int64)
        for word in words:
            codes = np.array([*(ord(letter) for letter in plain_letters(word) if letter in known), _END])
            guesses, pairs = np.empty((len(codes) + 1, _GUESSES), GUESS), np.empty((_GUESSES, len(codes)), np.int32)
            seen.fill(0)
            ranked: dict[Sounds, float] = {}
            total = _search(
                self.nodes,
                self.letters.searchsorted(codes),
                self.letters.searchsorted(codes, "right"),
                seen,
                guesses,
                pairs,
            )
            for row, cost in zip(pairs[:total].tolist(), (costs := guesses["cost"][-1, :total].tolist()), strict=True):
                if (
                    cost <= costs[0] + beam
                    and len(ranked) < count
                    and (spoken := sum(map(by_pair.__getitem__, row), ()))
                ):
                    ranked.setdefault(spoken, cost - costs[0])
            found.append(list(ranked.items()))
        return found

    def lacking(self, word: str) -> str:
        """The letters and digits of a word that the lexicon never had. Accents and punctuation do not count."""
        letters = np.array(
            [ord(letter) for letter in plain_letters(word) if unicodedata.category(letter)[0] in "LNS"], int
        )
        return "".join(map(chr, letters[self.letters.take(self.letters.searchsorted(letters), mode="clip") != letters]))

    def usual_letters(self) -> dict[int, str]:
        """For each sound, the letter that most often makes it alone."""
        unigrams, sounds = self.nodes[1 : self.nodes["first"][1]], self.sounds.reshape(-1, _MOST_SOUNDS)
        pairs = unigrams["pair"][(-unigrams["cost"]).argsort(kind="stable")]
        alone = pairs[(sounds[pairs, 0] > 0) & (sounds[pairs, 1] == 0)]
        return {int(sounds[pair, 0]): letter for pair in alone if (letter := chr(self.letters[pair])).isalpha()}


def plain_letters(word: str) -> str:
    """A word in lower case, with its accents and Korean syllables taken apart."""
    return unicodedata.normalize("NFD", word.lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))


def learn_rules(lexicon: Sequence[tuple[str, Sounds]]) -> LetterRules:
    """The rules of some words and their sounds."""
    words = [plain_letters(word) for word, _ in lexicon]
    letters = np.array([ord(letter) for word in words for letter in word], np.int64)
    sounds = np.array([sound for _, spoken in lexicon for sound in spoken], np.int64)
    bounds = (running_total(np.array(list(map(len, each)), np.int64)) for each in (words, [s for _, s in lexicon]))
    most = _MOST_SOUNDS if len(sounds) > 1.2 * len(letters) else 2
    corpus = _Corpus(letters, next(bounds), sounds, next(bounds), most)
    taken, base = _align(corpus, max(map(len, words), default=0)), int(sounds.max(initial=0)) + 1
    is_aligned = np.repeat(taken[corpus.letter_bounds[:-1]] >= 0, lengths := np.diff(corpus.letter_bounds))
    offsets = running_total(taken * is_aligned)
    starts = offsets[:-1] + np.repeat(corpus.sound_bounds[:-1] - offsets[corpus.letter_bounds[:-1]], lengths)
    keys = letters
    for place in range(_MOST_SOUNDS):
        keys = keys * base + np.where(place < taken, sounds.take(starts + place, mode="clip"), 0)
    keys, pairs = np.unique(np.append([_START, _END * base**_MOST_SOUNDS], keys[is_aligned]), return_inverse=True)
    ends = lengths[is_aligned[corpus.letter_bounds[:-1]]].cumsum()
    text = np.insert(pairs[2:], np.repeat(ends, 2), np.tile([_END, _START], len(ends)))
    digits = keys[:, None] // base ** np.arange(_MOST_SOUNDS - 1, -1, -1) % base
    return LetterRules(keys // base**_MOST_SOUNDS, digits.ravel(), _estimate(np.append(_START, text[:-1]), len(keys)))


class _Corpus(NamedTuple):
    letters: Array
    letter_bounds: Array
    sounds: Array
    sound_bounds: Array
    most: int
    """The sounds that one letter may make."""


def _align(corpus: _Corpus, longest: int) -> Array:
    """How many sounds each letter makes, by expectation maximisation; -1 at a word that has too many."""
    chances, taken = np.ones(_TABLE_SIZE), np.zeros(len(corpus.letters), np.int64)
    tables = np.empty((2, longest + 1, int(np.diff(corpus.sound_bounds).max(initial=0)) + 1))
    for _ in range(_ROUNDS):
        _count_pairs(corpus, chances, counts := np.zeros(_TABLE_SIZE), tables, taken)
        chances = (counts + 1e-6) * (30 / max(len(corpus.letters), 1))
    return taken


@inline
def _slot(corpus: _Corpus, letter: int, start: int, count: int) -> int:
    code = corpus.letters[letter]
    for sound in corpus.sounds[start : start + count]:
        code = (code * 40_503 + sound + (1 << 21)) % 2_147_483_629
    return int(code * 7919 % 2_147_483_629 % _TABLE_SIZE)


@inline
def _chance(corpus: _Corpus, chances: Array, letter: int, start: int, count: int) -> float:
    """A letter that makes no sound, or several, must earn that."""
    return float(chances[_slot(corpus, letter, start, count)] * (1.0 if count == 1 else 0.1 if count else 0.5))


@kernel
def _count_pairs(corpus: _Corpus, chances: Array, counts: Array, tables: Array, taken: Array) -> None:
    """Add each pair's expected number to `counts`, and note the likeliest way through each word in `taken`."""
    forward, backward = tables[0], tables[1]
    for word in range(len(corpus.letter_bounds) - 1):
        letter, sound = corpus.letter_bounds[word], corpus.sound_bounds[word]
        rows, columns = corpus.letter_bounds[word + 1] - letter, corpus.sound_bounds[word + 1] - sound
        for row in range(rows, -1, -1):
            for column in range(columns + 1):
                forward[row, column], total = 0.0, 1.0 if row == rows and column == columns else 0.0
                for count in range(min(corpus.most, columns - column) + 1 if row < rows else 0):
                    if backward[row + 1, column + count]:
                        total += (
                            _chance(corpus, chances, letter + row, sound + column, count)
                            * backward[row + 1, column + count]
                        )
                backward[row, column] = total
        if not 1e-250 < backward[0, 0] < 1e250:
            taken[letter] = -1
            continue
        forward[0, 0], on_best = 1 / backward[0, 0], 0
        for row in range(rows):
            best = -1.0
            for column in range(columns + 1):
                for count in range(min(corpus.most, columns - column) + 1 if forward[row, column] else 0):
                    step = forward[row, column] * _chance(corpus, chances, letter + row, sound + column, count)
                    forward[row + 1, column + count] += step
                    share = step * backward[row + 1, column + count]
                    counts[_slot(corpus, letter + row, sound + column, count)] += share
                    if column == on_best and share > best:
                        best, taken[letter + row] = share, count
            on_best += taken[letter + row]


def _estimate(text: Array, size: int) -> Array:
    """The NODEs of an interpolated Kneser-Ney model of words between _START and _END. Node 0 has no history."""
    depth = np.arange(len(text)) - np.maximum.accumulate(np.where(text == _START, np.arange(len(text)), 0))
    at, levels, total = np.zeros(len(text), np.int64), [np.zeros((5, 1), np.int64)], 1
    for order in range(_ORDER):
        places = np.flatnonzero(depth >= order)
        keys, one, which, counts = np.unique(at[places - (order > 0)] * size + text[places], True, True, True)
        is_whole = (depth[places[one]] == order) | (order == _ORDER - 1)
        levels.append(
            np.array([keys // size, keys % size, at[places[one]], counts * is_whole, np.full(len(keys), order + 1)])
        )
        at[places], total = total + which, total + len(keys)
    parents, pairs, shorter, counts, orders = np.hstack(levels)
    counts = np.where(counts, counts, np.bincount(shorter, minlength=total)) * (pairs != _START)
    sums, kinds = (np.bincount(parents, each, total) for each in (counts, counts > 0))
    left_over, chances = np.where(sums, _DISCOUNT * kinds / np.maximum(sums, 1), 1), np.full(total, 1 / size)
    for level in (orders == order for order in range(1, _ORDER + 1)):
        own = np.maximum(counts[level] - _DISCOUNT, 0) / np.maximum(sums[parents[level]], 1)
        chances[level] = own + left_over[parents[level]] * chances[shorter[level]]
    nodes = np.zeros(total + 1, NODE)
    nodes["first"] = 1 + parents[1:].searchsorted(np.arange(total + 1))
    for name, values in {
        "pair": pairs,
        "shorter": shorter,
        "cost": -np.log(chances),
        "back_off": -np.log(left_over),
    }.items():
        nodes[name][:-1] = values
    return nodes


@kernel
def _search(nodes: Array, lows: Array, highs: Array, seen: Array, guesses: Array, pairs: Array) -> int:
    """Find the best `pairs` for a word whose letters have the pairs from `lows` to `highs`. Returns how many."""
    guesses[0, 0].node, guesses[0, 0].cost, count, stamp = 1, 0, 1, 0
    for place in range(len(lows)):
        found, row = 0, guesses[place + 1]
        for before in range(count):
            node, cost, stamp = guesses[place, before].node, guesses[place, before].cost, stamp + 1
            while not found or cost < row[0].cost + _BEAM:
                child, end = nodes[node].first, nodes[node + 1].first
                high = end
                while child < high:
                    middle = (child + high) >> 1
                    child, high = (middle + 1, high) if nodes[middle].pair < lows[place] else (child, middle)
                while child < end and nodes[child].pair < highs[place]:
                    if seen[nodes[child].pair] != stamp:  # else a longer history has given its cost
                        seen[nodes[child].pair] = stamp
                        found = _insert(row, found, child, before, nodes[child].pair, cost + nodes[child].cost)
                    child += 1
                if not node:
                    break
                node, cost = nodes[node].shorter, cost + nodes[node].back_off
        count = found
    for rank in range(count):
        index = rank
        for place in range(len(lows) - 1, -1, -1):
            pairs[rank, place], index = guesses[place + 1, index].pair, guesses[place + 1, index].before
    return count


@inline
def _insert(row: Array, count: int, node: int, before: int, pair: int, cost: float) -> int:
    """Put a guess in its place among the `count` cheapest, and return how many there are now."""
    if count == len(row) and cost >= row[count - 1].cost:
        return count
    at = min(count, len(row) - 1)
    while at and row[at - 1].cost > cost:
        row[at] = row[at - 1]
        at -= 1
    row[at].node, row[at].before, row[at].pair, row[at].cost = node, before, pair, cost
    return min(count + 1, len(row))
