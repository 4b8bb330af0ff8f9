"""Very many tiny utterances, and very large language models. Each side runs once."""

import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import workloads
from benchmarks.measuring import measure
from benchmarks.report import Row
from benchmarks.suites import ROOT, costs
from benchmarks.workloads import BRIDGE
from bridge.api import open_writer, read_matrices
from bridge.kaldi import programs
from bridge.kaldi.text import write_map

_DEMO = ROOT / "kaldi_recipes/demo"
_UTTERANCES, _WORDS = 100_000, 100_000


class Sizes:
    """Works in the current folder."""

    def tiny(self) -> Iterator[Row]:
        """Pieces of 2 to 5 frames of the demo's speech, with references, so that `decode` also scores and sweeps."""
        programs.run([_DEMO / "features.sh", _DEMO / "system", "tiny"])
        speech, rng = np.concatenate([x for _, x in read_matrices("scp:tiny/feats.scp")]), np.random.default_rng(0)
        keys, speaker = [f"u{number:06}" for number in range(_UTTERANCES)], Path("tiny/cmvn.scp").read_text().split()[0]
        with open_writer("ark,scp:tiny.ark,tiny/feats.scp") as write:
            for key, start in zip(keys, rng.integers(len(speech) - 5, size=len(keys)), strict=True):
                write(key, speech[start : start + rng.integers(2, 6)])
        for name, value in (("utt2spk", speaker), ("text", "the")):
            write_map(Path("tiny", name), ((key, value) for key in keys))
        exp, graph = _DEMO / "system/exp", _DEMO / "system/graph"
        features = "ark:apply-cmvn --utt2spk=ark:tiny/utt2spk scp:tiny/cmvn.scp scp:tiny/feats.scp ark:- |"
        network = [
            f"--feature-transform={exp}/final.feature_transform",
            f"--class-frame-counts={exp}/ali_train_pdf.counts",
        ]
        beams = ["--beam=13", "--lattice-beam=8", "--max-active=7000", "--allow-partial"]
        job = [
            *BRIDGE,
            "nnet3-latgen-faster",
            *network,
            *beams,
            f"--transition-model={exp}/final.mdl",
            f"{exp}/final.nnet",
        ]
        decode = [*BRIDGE, "decode", "--device=cpu", f"--model={exp}", f"--graph={graph}", "--nj=1", "--out=decoded"]
        programs.run([_DEMO / "features.sh", _DEMO / "system", "few"])
        for data in ("few", "tiny"):  # the first fills the cache
            shutil.rmtree("decoded", ignore_errors=True)
            whole = measure(shlex.join([*decode, f"--data={data}"]), cores=1)
        store = "ark:| gzip -c > lat.gz"
        alone = measure(shlex.join([*job, f"{graph}/HCLG.fst", features, store]), cores=1)
        name = f"{_UTTERANCES:,} tiny utterances"
        ratio = whole.cpu_seconds / alone.cpu_seconds
        yield Row(f"{name}: `decode`'s time, against its job's", ratio, 1.25, costs(whole, alone), is_cost=True)
        forward = ["nnet-forward", "--no-softmax", *network, f"{exp}/final.nnet", features, "ark:-"]
        search = ["latgen-faster-mapped", *beams, f"{exp}/final.mdl", f"{graph}/HCLG.fst", "ark:-", store]
        theirs = measure(f"{shlex.join(forward)} | {shlex.join(search)}", cores=1)
        yield Row(
            f"{name}: that job, against Kaldi's", theirs.cpu_seconds / alone.cpu_seconds, None, costs(alone, theirs)
        )

    def mkgraph(self) -> Iterator[Row]:
        """Random words spelled in letters, with five bigrams drawn for each."""
        found = []
        for words in (_WORDS, 10 * _WORDS):
            workloads.language(np.random.default_rng(0), words, 5 * words)
            found.append(measure(shlex.join([*BRIDGE, "mkgraph", "--tokens=tokens", "--lm=arpa", "large"]), cores=1))
            shutil.rmtree("large")
        small, large = found
        name = f"`mkgraph`'s time for {10 * _WORDS:,} words, against {_WORDS:,}"
        yield Row(name, large.cpu_seconds / small.cpu_seconds, 12, costs(large, small), is_cost=True)
