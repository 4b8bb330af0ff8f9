"""Helpers for running our commands and Kaldi's, and for building inputs."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from bridge.api import open_writer, read_matrices

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
DEMO = ROOT / "kaldi_recipes" / "demo"
BRIDGE = str(Path(sys.executable).with_name("kaldi-bridge"))


def run(*command, check=True, env=None, **kwargs):
    done = subprocess.run(
        [str(word) for word in command],
        capture_output=True,
        text=True,
        errors="surrogateescape",
        env=os.environ | {name: str(value) for name, value in (env or {}).items()},
        **kwargs,
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert not check or done.returncode == 0, done.stderr
    return done


def shell(script, **kwargs):
    return run("bash", "-c", script, **kwargs)


def bridge(*arguments, **kwargs):
    return run(BRIDGE, *arguments, **kwargs)


def refused(*arguments, **kwargs):
    """The error lines of a command that must fail."""
    done = bridge(*arguments, check=False, **kwargs)
    errors = re.findall(r"^ERROR \S+ (.*)$", done.stderr, re.MULTILINE)
    assert done.returncode != 0, done.stderr
    assert errors, done.stderr
    return "\n".join(errors)


def write_table(wspecifier, table):
    with open_writer(wspecifier) as write:
        for key, value in table.items():
            write(key, value)
    return wspecifier


def read_table(rspecifier):
    return dict(read_matrices(rspecifier))


def random_table(lengths, dim, seed=0):
    rng = np.random.default_rng(seed)
    return {f"u{i:03}": rng.standard_normal((n, dim)).astype(np.float32) for i, n in enumerate(lengths)}


def outputs(*command, **kwargs):
    """The table that `command` writes, given a wspecifier as its last argument."""
    with tempfile.NamedTemporaryFile() as file:
        run(*command, f"ark:{file.name}", **kwargs)
        return read_table(f"ark:{file.name}")


def assert_same(ours, theirs, tolerance=1e-3):
    """The promise to users: within 1e-3, relative above 1."""
    assert theirs
    assert list(ours) == list(theirs)
    for key, expected in theirs.items():
        assert ours[key].shape == expected.shape, key
        error = np.abs(ours[key] - expected) / np.maximum(np.abs(expected), 1)
        assert error.max() <= tolerance, f"{key}: off by {error.max()}"


def nnet1(path, *components, seed=1, binary=True):
    """A random network from Kaldi's nnet-initialize. A component is (marker, inputs, outputs, settings)."""
    proto = "".join(f"<{c[0]}> <InputDim> {c[1]} <OutputDim> {c[2]} {' '.join(c[3:])}\n" for c in components)
    run("nnet-initialize", f"--seed={seed}", f"--binary={binary}", "-", path, input=proto)
    return Path(path)


def dnn(path, inputs=6, pdfs=5, **kwargs):
    return nnet1(
        path,
        ("AffineTransform", inputs, 16, "<ParamStddev> 0.5 <BiasMean> 0"),
        ("Sigmoid", 16, 16),
        ("AffineTransform", 16, pdfs, "<ParamStddev> 1"),
        ("Softmax", pdfs, pdfs),
        **kwargs,
    )


def splice(dim, offsets):
    return ("Splice", dim, dim * len(offsets), f"<ReadVector> [ {' '.join(map(str, offsets))} ]")


def nnet3(path, config, seed=1, binary=True):
    """A random network from Kaldi's nnet3-init, with batch-norm statistics as if it had been trained."""
    rng = np.random.default_rng(seed)

    def statistics(found):
        size = len(found[1].split())
        mean, variance = (" ".join(map(str, v)) for v in (rng.normal(0, 0.5, size), rng.uniform(0.3, 2, size)))
        return f"<Count> 100 <StatsMean> [ {mean} ] <StatsVar> [ {variance} ]"

    text = run("nnet3-init", f"--srand={seed}", "--binary=false", "-", "-", input=config).stdout
    text = re.sub(r"<Count> 0 <StatsMean>\s+\[([^]]*)\]\s+<StatsVar>\s+\[[^]]*\]", statistics, text)
    run("nnet3-copy", f"--binary={binary}", "-", path, input=text)
    return Path(path)


def layer(name, kind, descriptor, settings):
    """The config lines of an nnet3 component and its node."""
    return (
        f"component name={name} type={kind}Component {settings}\n"
        f"component-node name={name} component={name} input={descriptor}\n"
    )


def onnx_model(path, text, opset=17, **constants):
    """An ONNX file from the body of a graph in ONNX's text syntax."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> model {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), k) for k, v in constants.items())
    onnx.save(model, path)
    return Path(path)


def plain_session(path):
    import onnxruntime

    return onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.02)


@contextlib.contextmanager
def running(*command, **kwargs):
    process = subprocess.Popen([str(word) for word in command], **kwargs)
    with process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def server(*arguments, listen=None, **kwargs):
    """A `kaldi-bridge serve` process, with the address that it printed as `.address`."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        where = [] if listen == "" else ["--listen", listen or f"unix:{folder}/s"]
        with running(BRIDGE, "serve", *arguments, *where, stdout=subprocess.PIPE, text=True, **kwargs) as process:
            line = process.stdout.readline()
            process.address = shell(f'{line}printf %s "$KALDI_BRIDGE_SERVER"').stdout
            assert line.startswith("export ")
            yield process


def shared_memory_of(pid):
    return [path for path in Path(f"/proc/{pid}/fd").iterdir() if "memfd:kaldi-bridge" in os.path.realpath(path)]


def processes_in(folder):
    """Every process whose current folder it is, but this one."""
    found = shell(f"find /proc/[0-9]*/cwd -maxdepth 0 -lname '{folder}' 2> /dev/null; true", cwd="/").stdout
    return {int(path.split("/")[2]) for path in found.split()} - {os.getpid()}


def snapshot(*folders):
    files = (path for folder in folders for path in Path(folder).rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files}


def script(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f"#!/bin/bash\n{text}\n")
    Path(path).chmod(0o755)


@contextlib.contextmanager
def http_server(*arguments, host="127.0.0.1", **kwargs):
    """A `server` with an HTTP port, whose address is `.url`, or `.ws` for sockets. Its log is in server.log."""
    with open("server.log", "w") as log, server(*arguments, f"--http={host}:0", stderr=log, **kwargs) as process:
        process.log = Path(log.name).absolute()
        process.url = re.search(r"WebSocket at (\S+)/", process.log.read_text())[1]
        process.ws = process.url.replace("http", "ws", 1)
        yield process
        assert "Traceback" not in process.log.read_text()
