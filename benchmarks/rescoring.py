"""Rescoring a real system's lattices with generated language models of a real size, beside Kaldi's programs."""

import shlex
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import workloads
from benchmarks.decodes import VOSK_BEAMS, Decodes
from benchmarks.measuring import alternate, measure
from benchmarks.report import Row
from benchmarks.suites import costs
from benchmarks.workloads import BRIDGE
from bridge.arrays import Array
from bridge.kaldi import programs
from bridge.kaldi.text import read_map, write_lines

_NEW_NGRAMS, _OLD_NGRAMS = 20_000_000, 1_000_000
_EMBEDDING_DIM, _SHARED_FEATURES = 1024, 5000
_OLD = "fstproject --project_type=output lm/G.fst |"


@dataclass
class Rescoring:
    """Works in the current folder. The models are kept there, since they take minutes to make."""

    decodes: Decodes

    def rescoring(self) -> Iterator[Row]:
        """The lattices are those at Vosk's beams."""
        programs.run([*BRIDGE, *self.decodes.decode(VOSK_BEAMS, self.decodes.features), "ark:first.ark"])
        if not Path("lm/final.raw").exists():
            _write_models(read_map(self.decodes.system / "exp/graph/words.txt"))
        subtract = ["lattice-lmrescore", "--lm-scale=-1", "ark:first.ark", _OLD, "ark:-"]
        add = ["lattice-lmrescore-const-arpa", "ark:-", "lm/G.carpa"]
        ours = programs.pipeline([*BRIDGE, *subtract], [*BRIDGE, *add, "ark:ours.ark"])
        theirs = programs.pipeline(subtract, [*add, "ark:kaldi.ark"])
        yield self._row("`lattice-lmrescore`, then `-const-arpa` with 20M n-grams", ours, theirs, 5)
        # Kaldi takes seconds for each lattice.
        programs.run(["lattice-copy", "ark:first.ark", "ark,scp:all.ark,all.scp"])
        programs.run(["lattice-copy", "scp:sed -n 1~6p all.scp |", "ark:first.ark"])
        files = ["final.raw", "word_feats.txt", "feat_embedding.final.mat", "special_symbol_opts.conf"]
        network, features, embedding, config = (f"lm/{name}" for name in files)
        job = [*BRIDGE, "rescore-job", "1", "lm/G.fst", "lm/G.carpa", network, features, embedding, config]
        mix = ["lattice-lmrescore-kaldi-rnnlm-pruned", "--lm-scale=0.5", "--max-ngram-order=4", "--acoustic-scale=1"]
        mix += ["--lattice-compose-beam=3", "--max-arcs=3000", f"--config={config}", "--use-const-arpa", "lm/G.carpa"]
        mix += [f"rnnlm-get-word-embedding {features} {embedding} - |", network, "ark:-", "ark:kaldi.ark"]
        theirs = programs.pipeline(subtract, [*add, "ark:-"], mix)
        ours = f"{shlex.join(job)} < first.ark > ours.ark"
        yield self._row("Those and an RNNLM as Vosk applies them, on every sixth lattice", ours, theirs, 3)
        if (self.decodes.system / "published").exists():
            yield self._share()

    def _row(self, name: str, ours: str, theirs: str, target: float) -> Row:
        measure(ours)
        (cost,), kaldi = alternate(self.decodes.rounds, [ours]), measure(theirs)
        paths, expected = (
            set(programs.run(["lattice-best-path", f"ark:{side}.ark", "ark,t:-"]).splitlines())
            for side in ("ours", "kaldi")
        )
        details = f"{costs(cost, kaldi)}; best paths the same: {len(paths & expected)} of {len(expected)}"
        return Row(name, kaldi.cpu_seconds / cost.cpu_seconds, target, details)

    def _share(self) -> Row:
        shutil.rmtree(folder := Path("rescored"), ignore_errors=True)
        shutil.copytree(published := self.decodes.system / "published", folder)
        (folder / "rescore").mkdir()
        for name in ("G.fst", "G.carpa"):
            (folder / "rescore" / name).symlink_to(Path("lm", name).absolute())
        waves = read_map(self.decodes.system / "data/wav.scp").values()
        sides = [
            [shlex.join([*BRIDGE, "transcribe", "--device=cpu", f"--model={m}", *waves])] for m in (folder, published)
        ]
        measure(*sides[0])
        cost, plain = alternate(self.decodes.rounds, *sides)
        share = 100 * (1 - plain.cpu_seconds / cost.cpu_seconds)
        return Row("The n-gram models' share of `transcribe`", share, 10, costs(cost, plain), is_cost=True, unit="%")


def _write_models(words: dict[str, str]) -> None:
    """Random models in `lm`. Half of the n-grams on likely paths of first.ark are in them, as a real model has many."""
    Path("lm").mkdir(exist_ok=True)
    rng, count = np.random.default_rng(0), max(map(int, words.values())) + 4
    first, last, backoff = range(count - 3, count)
    best = programs.run(
        ["lattice-to-nbest", "--n=200", "ark:first.ark", "ark:-"],
        ["nbest-to-linear", "ark:-", "ark:/dev/null", "ark,t:-"],
    )
    likely = np.array([word for line in best.splitlines() for word in (first, *map(int, line.split()[1:]), last)])
    unigrams = rng.uniform(-5, -4, count)
    symbols = [f"--bos-symbol={first}", f"--eos-symbol={last}"]
    write_lines(Path("lm/words"), (f"{word} {word}" for word in range(count)))
    _write_arpa(rng, unigrams, likely, 3, _OLD_NGRAMS)
    programs.run(
        ["arpa2fst", *symbols, f"--disambig-symbol={backoff}", "--read-symbol-table=lm/words", "arpa", "lm/G.fst"]
    )
    _write_arpa(rng, unigrams, likely, 4, _NEW_NGRAMS)
    programs.run(["arpa-to-const-arpa", *symbols, "arpa", "lm/G.carpa"])
    Path("arpa").unlink()
    write_lines(Path("lm/special_symbol_opts.conf"), symbols)
    shared = np.sort(rng.integers(_SHARED_FEATURES // 10, size=(count, 10)) * 10 + np.arange(10))
    write_lines(Path("lm/word_feats.txt"), (f"{w} {' 0.3 '.join(map(str, row))} 0.3" for w, row in enumerate(shared)))
    rows = rng.normal(size=(_SHARED_FEATURES, _EMBEDDING_DIM)).round(3)
    write_lines(Path("text"), ["[", *(" ".join(map(str, row)) for row in rows), "]"])
    programs.run(["copy-matrix", "text", "lm/feat_embedding.final.mat"])
    workloads.rnnlm("lm/final.raw", _EMBEDDING_DIM)


def _write_arpa(rng: np.random.Generator, unigrams: Array, likely: Array, order: int, size: int) -> None:
    """Write `arpa`. Its last three words are the start, the end and the back-off symbol."""
    first, last = len(unigrams) - 3, len(unigrams) - 2
    grams = [np.unique(np.lib.stride_tricks.sliding_window_view(likely, order), axis=0)]
    grams[0] = grams[0][(rng.random(len(grams[0])) < 0.5) & (grams[0][:, :-1] != last).all(axis=1)]
    grams[0] = np.concatenate([grams[0], rng.integers(1, first, (size // (order - 1), order))])
    for length in range(order, 1, -1):
        keys = np.ravel_multi_index(tuple(grams.pop()[:, :length].T), shape := (len(unigrams),) * length)
        grams += [np.transpose(np.unravel_index(np.unique(keys), shape))] * 2
    grams[-1] = np.arange(1, last + 1)[:, None]
    with Path("arpa").open("w") as file:
        file.write("\\data\\\n" + "".join(f"ngram {n}={len(level)}\n" for n, level in enumerate(grams[::-1], 1)))
        for length, level in enumerate(grams[::-1], 1):
            file.write(f"\n\\{length}-grams:\n")
            scores = unigrams[level[:, -1]] + (length > 1) * rng.uniform(0, 0.5, len(level))
            line = "%.3f\t" + " ".join(["%d"] * length) + "\t-0.1" * (length < order) + "\n"
            file.writelines(line % row for row in zip(scores.tolist(), *level.T.tolist(), strict=True))
        file.write("\n\\end\\\n")
