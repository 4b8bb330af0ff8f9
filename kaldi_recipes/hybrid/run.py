"""Train a small hybrid model in PyTorch on a Kaldi recipe's alignments, export it, and decode with it."""

import argparse
import contextlib
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bridge.api import Corpus

CONTEXT = 7
HIDDEN = 256
EPOCHS = 8
BATCH_FRAMES = 256


def train(corpus: Corpus, pdfs: int) -> Any:
    """A network from spliced, normalised frames to logits."""
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(
        *(nn.Linear((2 * CONTEXT + 1) * corpus.features.shape[1], HIDDEN), nn.ReLU(), nn.Dropout(0.2)),
        *(nn.Linear(HIDDEN, HIDDEN), nn.ReLU(), nn.Dropout(0.2)),
        nn.Linear(HIDDEN, pdfs),
    )
    optimiser = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, EPOCHS)
    for epoch in range(EPOCHS):
        losses = []
        for batch in corpus.frames(BATCH_FRAMES, epoch, context=(CONTEXT, CONTEXT), flatten=True):
            loss = nn.functional.cross_entropy(model(torch.from_numpy(batch.features)), torch.from_numpy(batch.labels))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        schedule.step()
        print(f"epoch {epoch + 1} of {EPOCHS}: cross-entropy {np.mean(losses):.3f}", flush=True)
    return model.eval()


def main() -> None:
    """The model's folder gets the files that tell `decode` how to prepare features and where the priors are."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("recipe", type=Path, help="the folder that the scp files' paths start from")
    parser.add_argument("out", type=Path)
    parser.add_argument("--train", default="data/train", help="in the recipe, as are the next four")
    parser.add_argument("--alignments", default="ark:data/train/ali_pdf.ark", help="of pdfs, as from ali-to-pdf")
    parser.add_argument("--transition-model", default="exp/dnn/final.mdl", help="the one they were made with")
    parser.add_argument("--graph", default="exp/dnn/graph", help="built for that model")
    parser.add_argument("--test", default="data/test", help="the data to decode")
    args = parser.parse_args()
    out = args.out.absolute()
    out.mkdir(parents=True, exist_ok=True)

    def run(*command: str | Path) -> str:
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    with contextlib.chdir(args.recipe):
        (out / "cmvn_opts").write_text("--norm-means=true\n")
        tables = [f"--utt2spk=ark:{args.train}/utt2spk", f"scp:{args.train}/cmvn.scp", f"scp:{args.train}/feats.scp"]
        features = f"ark:{shlex.join(['apply-cmvn', '--norm-means=true', *tables, 'ark:-'])} |"
        run("compute-cmvn-stats", features, out / "global_cmvn")
        corpus = Corpus(
            f"{features} apply-cmvn --norm-vars {shlex.quote(str(out / 'global_cmvn'))} ark:- ark:- |", args.alignments
        )
        pdfs = int(run("am-info", args.transition_model).split("number of pdfs")[1].split()[0])
        counts = np.bincount(corpus.labels, minlength=pdfs) + 0.5
        (out / "ali_train_pdf.counts").write_text(f"[ {' '.join(map(str, counts))} ]\n")

        example = torch.zeros(2, 50, (2 * CONTEXT + 1) * corpus.features.shape[1])
        shapes = ({0: "batch", 1: "time"},)
        torch.onnx.export(train(corpus, pdfs), (example,), out / "exported.onnx", dynamic_shapes=shapes, verbose=False)

        bridge = (sys.executable, "-P", "-m", "bridge")
        front = (f"--global-cmvn={out / 'global_cmvn'}", f"--splice={CONTEXT}")
        run(*bridge, "import", out / "exported.onnx", out / "model.onnx", *front)
        system = (f"--model={out}", f"--transition-model={args.transition_model}", f"--graph={args.graph}")
        print(run(*bridge, "decode", *system, f"--data={args.test}", f"--out={out / 'decode'}"), end="")


if __name__ == "__main__":
    main()
