"""Lookahead graphs, made by Kaldi's and OpenFst's programs."""

import shutil
from pathlib import Path

from bridge.kaldi.programs import require
from bridge.kaldi.text import read_map

from support import DEMO, shell

SYSTEM = DEMO / "system"
FILES = ("HCLr.fst", "Gr.fst", "disambig_tid.int")


def with_fst_types():
    """The environment in which OpenFst finds its lookahead and ngram types."""
    return {"LD_LIBRARY_PATH": Path(require("fstconvert")).resolve().parents[1] / "lib/fst"}


def fst_shell(script, **kwargs):
    return shell(f"set -e -o pipefail\n{script}", env=with_fst_types(), **kwargs)


def demo_lookahead(folder, kind):
    """The demo's graph, with a grammar of type `const`, or `ngram` with the only word list inside it."""
    (folder := Path(folder)).mkdir(parents=True)
    shutil.copytree(SYSTEM / "graph/phones", folder / "phones")
    lang, model, words = SYSTEM / "lang", SYSTEM / "exp/final.mdl", read_map(SYSTEM / "graph/words.txt")
    # With triphones, a lexicon that loops on #0 cannot be determinised. So the grammar backs off on epsilons.
    grammar = f"fstproject --project_type=output {lang}/G.fst"
    fst_shell(
        f"""fstrmsymbols --apply-to-output --remove-arcs <(echo {words["#0"]}) {lang}/L_disambig.fst |
          fstdeterminizestar | fstarcsort |
          fstcomposecontext --read-disambig-syms={lang}/disambig.int contexts | fstarcsort > CL.fst
        make-h-transducer --disambig-syms-out=disambig_tid.int contexts {lang}/tree {model} Ha.fst
        fstarcsort --sort_type=olabel Ha.fst | fstcompose - CL.fst | fstdeterminizestar |
          add-self-loops --disambig-syms=disambig_tid.int --self-loop-scale=0.1 {model} |
          fstarcsort --sort_type=olabel |
          fstconvert --fst_type=olabel_lookahead --save_relabel_opairs=relabel > HCLr.fst
        rm contexts CL.fst Ha.fst""",
        cwd=folder,
    )
    if kind == "const":
        shutil.copy(SYSTEM / "graph/words.txt", folder)
        convert = f"{grammar} | fstrelabel --relabel_ipairs=relabel | fstarcsort | fstconvert --fst_type=const"
        fst_shell(f"{convert} > Gr.fst", cwd=folder)
        return folder
    labels = read_map(folder / "relabel") | {"0": "0"}
    (folder / "symbols").write_text("".join(f"{w} {labels[n]}\n" for w, n in words.items() if n in labels))
    fst_shell(
        f"""{grammar} | fstrelabel --relabel_{{i,o}}pairs=relabel | fstarcsort |
          fstsymbols --{{i,o}}symbols=symbols | fstconvert --fst_type=ngram > Gr.fst""",
        cwd=folder,
    )
    return folder


def expand(folder, path):
    """The whole graph that the halves stand for."""
    fst_shell(
        f"""fstconvert --fst_type=vector {folder}/HCLr.fst | fstarcsort --sort_type=olabel |
          fstcompose - <(fstconvert --fst_type=vector {folder}/Gr.fst | fstsymbols --clear_{{i,o}}symbols) |
          fstrmsymbols {folder}/disambig_tid.int > {path}"""
    )
    return path
