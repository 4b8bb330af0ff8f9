"""`kaldi-bridge mkgraph`."""

import logging
from pathlib import Path

from bridge.cli.arguments import make_parser
from bridge.ctc.alphabet import Alphabet
from bridge.ctc.graph import graph_files, make_graph
from bridge.errors import error_context
from bridge.kaldi.programs import use_kaldi
from bridge.kaldi.tokens import read_tokens
from bridge.overwrites import OutputGuard

log = logging.getLogger(__name__)


def run(argv: list[str]) -> None:
    parser = make_parser("mkgraph", "kaldi-bridge mkgraph --tokens tokens.txt --lm lm.arpa.gz graph")
    add = parser.add_argument
    add("folder", metavar="DIR", type=Path)
    add("--tokens", required=True, type=Path, metavar="FILE", help="`symbol id` lines, a token a line, or vocab.json")
    add("--lm", required=True, type=Path, metavar="ARPA", help="a word language model; gzipped if it ends in .gz")
    add("--lexicon", type=Path, metavar="FILE", help="`word token token ...` lines (default: spell the words)")
    add("--blank", metavar="SYMBOL", help="default: <blk>, <blank> or <pad>")
    add("--word-mark", metavar="SYMBOL", help="what marks words: ▁, |, ##, @@, ... (default: recognised)")
    args = parser.parse_args(argv[1:])

    OutputGuard(*graph_files(args.folder)).protect(args.tokens, args.lm, args.lexicon)
    use_kaldi()
    tokens = read_tokens(args.tokens)
    with error_context(str(args.tokens)):
        alphabet = Alphabet.recognise(tokens, args.blank, args.word_mark)
    log.info(
        "The blank is %s, in column %d; the word mark is %r", tokens[alphabet.blank], alphabet.blank, alphabet.word_mark
    )
    make_graph(alphabet, args.lm, args.lexicon, args.folder)
    log.info("Built %s", args.folder)
