"""Seeded networks of realistic size from Kaldi's own tools, with features for them; and a CTC system."""

import itertools
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bridge.api import open_writer, read_matrices
from bridge.kaldi import programs
from bridge.kaldi.objects import open_object
from bridge.kaldi.text import write_lines
from bridge.kaldi.transition_model import TransitionModel

BRIDGE = (sys.executable, "-P", "-m", "bridge")
DIM, IVECTOR_DIM, PERIOD, PDFS = 40, 100, 10, 6016


@dataclass(frozen=True)
class Workload:
    """A command's name and arguments, without the output."""

    program: str
    arguments: tuple[str, ...]
    frames: int
    multiplies: float
    """For each input frame, with nothing computed twice."""

    def using(self, *options: str) -> "Workload":
        """The same, with more options."""
        return Workload(self.program, (*options, *self.arguments), self.frames, self.multiplies)


def features(name: str, seconds: float) -> int:
    """Write `name`.ark, of utterances of 2 to 12 s, and their online i-vectors. Returns the frames."""
    rng, total = np.random.default_rng(0), 0
    with open_writer(f"ark,scp:{name}.ark,{name}.scp") as write, open_writer(f"ark:{name}.ivectors") as write_ivectors:
        while total < 100 * seconds:
            frames = int(rng.integers(200, 1201))
            write(f"u{total:08}", rng.standard_normal((frames, DIM), np.float32))
            write_ivectors(f"u{total:08}", rng.standard_normal((frames // PERIOD + 1, IVECTOR_DIM), np.float32) / 4)
            total += frames
    return total


def dnn(name: str, sizes: list[int]) -> int:
    """Write an nnet1 network, and splice.nnet to go in front. Returns its multiplies a frame."""
    lines = []
    for inputs, outputs in itertools.pairwise(sizes):
        spread = f"<ParamStddev> {3 / inputs**0.5} <BiasMean> 0 <BiasRange> 1"
        lines += [f"<AffineTransform> <InputDim> {inputs} <OutputDim> {outputs} {spread}"]
        lines += [
            f"<{'Softmax' if len(lines) == 2 * len(sizes) - 3 else 'Sigmoid'}> <InputDim> {outputs} <OutputDim> "
            f"{outputs}"
        ]
    splice = f"<Splice> <InputDim> {DIM} <OutputDim> {11 * DIM} <BuildVector> -5:5 </BuildVector>"
    for file, proto in ((name, lines), ("splice.nnet", [splice])):
        write_lines(Path("proto"), proto)
        programs.run(["nnet-initialize", "proto", file])
    write_lines(Path(f"{name}.counts"), [f"[ {' '.join(map(str, range(1, sizes[-1] + 1)))} ]"])
    return sum(a * b for a, b in itertools.pairwise(sizes))


class _Config:
    """Builds an nnet3 config, and counts multiplies at subsampling 3."""

    def __init__(self, has_ivector: bool) -> None:
        self.lines = [f"input-node name=input dim={DIM}", *[f"input-node name=ivector dim={IVECTOR_DIM}"] * has_ivector]
        self.multiplies, self.rate = 0.0, 1.0
        self.front = (
            f"Append(Offset(input, -1), input, Offset(input, 1){', ReplaceIndex(ivector, t, 0)' * has_ivector})"
        )
        self.front_dim = 3 * DIM + IVECTOR_DIM * has_ivector

    def add(self, kind: str, x: str, settings: str, name: str = "") -> str:
        name = name or f"n{len(self.lines)}"
        self.lines += [f"component name={name} type={kind}Component {settings}"]
        self.lines += [f"component-node name={name} component={name} input={x}"]
        return name

    def linear(self, x: str, inputs: int, outputs: int, offsets: tuple[int, ...] = (0,), name: str = "") -> str:
        self.multiplies += inputs * outputs * len(offsets) * self.rate
        sizes = f"input-dim={inputs} output-dim={outputs} bias-stddev=0.1"
        if offsets == (0,):
            return self.add("NaturalGradientAffine", x, sizes, name)
        return self.add("Tdnn", x, f"{sizes} time-offsets={','.join(map(str, offsets))}")

    def relu(self, x: str, dim: int) -> str:
        return self.add("BatchNorm", self.add("RectifiedLinear", x, f"dim={dim}"), f"dim={dim}")

    def lstm(self, x: str, inputs: int, cell: int, projection: int, delay: int = 3) -> str:
        n = f"lstm{len(self.lines)}"
        gates = self.linear(f"Append({x}, IfDefined(Offset({n}.r, -{delay})))", inputs + projection, 4 * cell)
        step = self.add("LstmNonlinearity", f"Append({gates}, IfDefined(Offset({n}.c, -{delay})))", f"cell-dim={cell}")
        self.linear(f"{n}.m", cell, 2 * projection, name=n)
        for name, source, start, size in (("c", step, 0, cell), ("m", step, cell, cell), ("r", n, 0, projection)):
            self.lines += [f"dim-range-node name={n}.{name} input-node={source} dim-offset={start} dim={size}"]
        return n

    def statistics(self, x: str, dim: int, context: int) -> str:
        """As xconfig's `mean+stddev(-context:3:9:context)`."""
        sums = self.add("StatisticsExtraction", x, f"input-dim={dim} input-period=3 output-period=9")
        window = f"input-period=9 left-context={context} right-context={context} output-stddevs=true"
        return f"Round({self.add('StatisticsPooling', sums, f'input-dim={2 * dim + 1} {window}')}, 9)"

    def write(self, name: str, output: str) -> float:
        """Batch-norm gets the statistics of a ReLU of unit noise, since Kaldi invents random ones otherwise."""
        write_lines(Path("config"), [*self.lines, f"output-node name=output input={output}"])

        def trained(found: re.Match[str]) -> str:
            size = len(found[1].split())
            return f"<Count> 1 <StatsMean> [ {'0.4 ' * size}] <StatsVar> [ {'0.7 ' * size}]"

        text = programs.run(["nnet3-init", "--binary=false", "config", "-"])
        Path("text").write_text(re.sub(r"<Count> 0 <StatsMean>\s+\[([^]]*)\]\s+<StatsVar>\s+\[[^]]*\]", trained, text))
        programs.run(["nnet3-copy", "text", name])
        Path("text").unlink()
        return self.multiplies


def tdnnf(name: str, *, has_ivector: bool) -> float:
    """A TDNN-F of LibriSpeech size: 18M parameters, and 40 frames of context on each side."""
    c = _Config(has_ivector)
    x = c.relu(c.linear(c.front, c.front_dim, 1536), 1536)
    for layer, stride in enumerate([1, 1, 1, 0, *[3] * 12]):
        narrow = c.linear(x, 1536, 160, tuple(sorted({-stride, 0})))
        c.rate = 1 / 3 if layer >= 2 else 1
        wide = c.relu(c.linear(narrow, 160, 1536, tuple(sorted({0, stride}))), 1536)
        x = c.add("NoOp", f"Sum(Scale(0.75, {x}), {wide})", "dim=1536")
    x = c.relu(c.linear(c.linear(x, 1536, 256), 256, 1536), 1536)
    return c.write(name, c.linear(c.add("BatchNorm", c.linear(x, 1536, 256), "dim=256"), 256, PDFS))


def speech_activity(name: str) -> float:
    """A TDNN with two layers of statistics, as in Kaldi's recipe for Aspire."""
    c = _Config(has_ivector=False)
    x = c.relu(c.linear(c.relu(c.linear(c.front, c.front_dim, 256), 256), 256, 256, (-1, 0, 1, 2)), 256)
    c.rate = 1 / 3
    x = c.relu(c.linear(x, 256, 256, (-3, 0, 3, 6)), 256)
    for context, step in ((99, 6), (108, 12)):
        frames = ", ".join(f"Offset({x}, {step * n})" for n in range(-1, 3))
        x = c.relu(c.linear(f"Append({frames}, {c.statistics(x, 256, context)})", 6 * 256, 256), 256)
    return c.write(name, c.linear(x, 256, 3))


def tdnn_lstm(name: str) -> float:
    """A TDNN-LSTM of Switchboard size, with three projected LSTMs."""
    c = _Config(has_ivector=True)
    x = c.relu(c.linear(c.relu(c.linear(c.front, c.front_dim, 1024), 1024), 1024, 1024, (-1, 0, 1)), 1024)
    c.rate = 1 / 3
    x = c.lstm(c.relu(c.linear(x, 1024, 1024, (-1, 0, 1)), 1024), 1024, 1024, 256)
    for _ in range(2):
        x = c.relu(c.linear(c.relu(c.linear(x, 512, 1024, (-3, 0, 3)), 1024), 1024, 1024, (-3, 0, 3)), 1024)
        x = c.lstm(x, 1024, 1024, 256)
    return c.write(name, f"Offset({c.linear(x, 512, PDFS)}, 5)")


def gmm(name: str, transitions: str, features: str, alignments: str, gaussians: int) -> None:
    """Mixtures for a transition model, around each pdf's mean and with the variance of all the frames."""
    frames = np.concatenate([matrix for _, matrix in read_matrices(features)])
    head = programs.run(["copy-transition-model", "--binary=false", transitions, "-"])
    with open_object(transitions) as reader:
        pdfs = TransitionModel.read(reader).pdf_count
    means, precisions = (" ".join(map(str, row / frames.var(axis=0))) for row in (frames.mean(axis=0), 1))
    flat = f"<DiagGMM> <WEIGHTS> [ 1 ] <MEANS_INVVARS> [ {means} ] <INV_VARS> [ {precisions} ] </DiagGMM>"
    write_lines(Path("flat"), [head, f"<DIMENSION> {frames.shape[1]} <NUMPDFS> {pdfs}", *[flat] * pdfs])
    programs.run(["gmm-acc-stats-ali", "flat", features, alignments, "counts"])
    options = ["--update-flags=mw", "--min-gaussian-occupancy=0", "--min-count=0", "--perturb-factor=0.1"]
    programs.run(["gmm-est", *options, f"--mix-up={gaussians}", "flat", "counts", name])


def rnnlm(name: str, dim: int) -> None:
    """A TDNN-LSTM as in Kaldi's language model for Switchboard. With unit embeddings, its scores spread by about 2."""
    c, x, inputs = _Config(has_ivector=False), "input", dim
    c.lines[0] = f"input-node name=input dim={dim}"
    for layer, offset in enumerate((-1, -3, -3)):
        x = c.linear(f"Append({x}, IfDefined(Offset({x}, {offset})))", 2 * inputs, dim)
        x = c.add("Normalize", c.add("RectifiedLinear", x, f"dim={dim}"), f"dim={dim}")
        x, inputs = (c.lstm(x, dim, dim, 256, delay=1), 512) if layer < 2 else (x, dim)
    c.write(name, c.add("NoOp", f"Scale(0.1, {c.linear(x, dim, dim)})", f"dim={dim}"))


def language(rng: np.random.Generator, size: int, bigrams: int) -> tuple[list[str], list[str], NDArray[np.float64]]:
    """Write `tokens` and `arpa`. Returns the tokens, the words and their probabilities."""
    letters = "etaoinshrdlcumwfgypbvkjxqz"
    tokens, frequencies = ["<pad>", "|", *letters], 1 / np.arange(4, 4 + len(letters))
    words: dict[str, None] = {}
    while len(words) < size:
        length = rng.integers(2, 5 + np.log(1 + len(words)) // 1.5)
        words["".join(rng.choice(list(letters), length, p=frequencies / frequencies.sum()))] = None
    zipf = 1 / np.arange(1, size + 1)
    zipf /= zipf.sum()
    write_lines(Path("tokens"), (f"{token} {column}" for column, token in enumerate(tokens)))
    write_lines(Path("arpa"), _arpa(rng, list(words), zipf, bigrams))
    return tokens, list(words), zipf


def ctc_system(folder: str, seconds: float) -> None:
    """A CTC graph of 50,000 words spelled in letters, and in `folder`/scores.ark a model's peaky, noisy output."""
    rng = np.random.default_rng(0)
    tokens, words, zipf = language(rng, 50_000, 500_000)
    shutil.rmtree(folder, ignore_errors=True)
    programs.run([*BRIDGE, "mkgraph", "--tokens=tokens", "--lm=arpa", folder])
    total = 0
    with open_writer(f"ark:{folder}/scores.ark") as write:
        while total < 50 * seconds:
            text = "|".join(rng.choice(words, rng.integers(5, 30), p=zipf)) + "|"
            frames = [at for letter in text for at in [tokens.index(letter), *[0] * rng.integers(1, 4)]]
            logits = 1.5 * rng.standard_normal((len(frames), len(tokens)))
            logits[range(len(frames)), frames] += rng.normal(8, 2.5, len(frames))
            write(f"u{total:08}", (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)).astype(np.float32))
            total += len(frames)


def _arpa(rng: np.random.Generator, words: list[str], zipf: NDArray[np.float64], bigrams: int) -> Iterator[str]:
    pairs = np.unique(rng.choice(len(words), (bigrams, 2), p=zipf), axis=0)
    yield f"\\data\\\nngram 1={len(words) + 2}\nngram 2={len(pairs)}\n\\1-grams:\n-99 <s> 0\n-1.5 </s>"
    yield from (f"{np.log10(p):.3f} {word} -0.5" for word, p in zip(words, zipf, strict=True))
    yield "\\2-grams:"
    yield from (f"{np.log10(zipf[b]) / 2 - 0.5:.3f} {words[a]} {words[b]}" for a, b in pairs)
    yield "\\end\\"
