"""Fuzz a parser with atheris: fuzz.py TARGET [libFuzzer options]

The targets are those of tests/parsers.py. Anything but a BridgeError is a finding, and so is a hang or a large
allocation. Compiled code checks its indices. Kaldi must be on PATH, for the seeds. Findings become cases in
tests/test_fuzz_findings.py.
"""

import logging
import os
import random
import sys
import tempfile
from pathlib import Path

import atheris

os.environ["KALDI_BRIDGE_CHECKED"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1]))
# numba cannot compile instrumented functions.
with atheris.instrument_imports(
    include=["bridge"],
    exclude=[
        ".".join(path.relative_to(Path(__file__).parents[2]).with_suffix("").parts)
        for path in Path(__file__).parents[2].glob("bridge/**/*.py")
        if "bridge.compiled" in path.read_text() or "generated" in path.parts
    ],
):
    import parsers

from support import dnn, layer, nnet1, nnet3, onnx_model, random_table, run, splice, write_table


def seeds(target):
    """Well-formed inputs to start from."""
    write_table("ark,scp:a.ark,a.scp", random_table([2, 9], 3))
    if target == "tables":
        for options in (["--compress"], ["--compress", "--compression-method=5"], []):
            for kind in ("ark", "ark,t"):
                run("copy-feats", *options, "ark:a.ark", f"{kind}:b.ark")
                yield Path("b.ark").read_bytes()
        yield b"a \0B\4\1\0\0\0\4\7\0\0\0b 1 2\nv \0BFV \4\1\0\0\0\0\0\0\0"
    if target == "scp":
        yield Path("a.scp").read_bytes() + b"r a.ark:5[0:1,1:2]\n"
    if target == "models":
        from importer.test_nnet3 import EACH, INPUT, gru, lstm, odd_recurrence, output, spliced

        for binary in (True, False):
            yield dnn("m", 2, 2, binary=binary).read_bytes()
            yield nnet1("n", splice(2, [-1, 1]), ("LstmProjected", 4, 2, "<CellDim> 2"), binary=binary).read_bytes()
            pooling = ("MaxPoolingComponent", 4, 2, "<PoolSize> 2 <PoolStep> 2 <PoolStride> 1")
            convolution = ("ConvolutionalComponent", 2, 2, "<PatchDim> 1 <PatchStep> 1 <PatchStride> 2")
            parallel = ("ParallelComponent", 4, 4, "<NestedNnetFilename> m n </NestedNnetFilename>")
            yield nnet1(
                "p", parallel, pooling, convolution, ("Copy", 2, 1, "<ReadVector> [ 2 ]"), binary=binary
            ).read_bytes()
            for kind, settings in EACH:
                yield nnet3(
                    "m", INPUT + layer("c", kind, "input", settings) + output("Append(c, input)"), binary=binary
                ).read_bytes()
        for family in (gru, lstm, odd_recurrence, spliced):
            yield nnet3("m", INPUT + family("n", "input", random.Random(0)) + output("n")).read_bytes()
        yield onnx_model("m", "(float[T,2] x) => (float[T,2] y) { y = Softmax(x) }").read_bytes()
    if target == "requests":
        yield from parsers.sample_requests()
    if target == "graphs":
        yield from parsers.originals(parsers.GRAPH_FILES)
        yield b"\0" + run("copy-transition-model", "--binary=false", "final.mdl", "-").stdout.encode()
        for kind in ("const", "vector"):
            run("fstconvert", f"--fst_type={kind}", "G.fst", "m")
            yield from (bytes([number]) + Path("m").read_bytes() for number in (1, 2, 3))
    if target == "lattices":
        yield from parsers.originals(parsers.LATTICE_FILES)
    if target == "folders":
        yield from parsers.originals([f"vosk/{name}" for name in parsers.FOLDER_FILES])
    if target == "audio":
        yield from parsers.sample_audio()
    if target == "mixtures":
        yield from parsers.originals(parsers.MIXTURE_FILES)
    if target == "words":
        yield from parsers.SAMPLE_WORDS
    if target == "web":
        yield from parsers.sample_web()


target, *options = sys.argv[1:]
findings = Path.cwd()
logging.disable(logging.CRITICAL)
with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    os.environ["KALDI_BRIDGE_CACHE"] = scratch
    Path("corpus").mkdir()
    parse = parsers.TARGETS[target]()
    for number, seed in enumerate(seeds(target)):
        Path("corpus", str(number)).write_bytes(seed)
        parse(seed)  # compiles what it needs, before the clock runs
    limits = [
        "-timeout=10",
        "-rss_limit_mb=1500",
        "-max_len=131072",
        "-keep_seed=1",
        "-len_control=0",
        f"-artifact_prefix={findings}/{target}-",
    ]
    atheris.Setup([sys.argv[0], "corpus", *limits, *options], parse)
    atheris.Fuzz()
