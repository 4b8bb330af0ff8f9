"""Check that Kaldi, onnxruntime, the GPU, PATH and the server are as commands need them."""

import itertools
import re
import shutil
import subprocess
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from bridge.client.balancer import query_status
from bridge.client.client import Client
from bridge.dropin import SHIMS
from bridge.errors import BridgeError, ServerError
from bridge.importer.graph_builder import GraphBuilder, floats, make_model, tensor
from bridge.kaldi import programs
from bridge.kaldi.text import to_text
from bridge.model.cuda_driver import Driver
from bridge.model.device import CPU, Device, DeviceChoice, NoGpuError
from bridge.rpc.address import ENVIRONMENT_VARIABLE

# On a GPU, the first needs cuBLAS and the second cuDNN.
_TRIALS = ("MatMul", "Conv")
_SCORE_SCRIPT = Path("local/score.sh")


class Finding(NamedTuple):
    """The result of one check. `state` is ok, FAIL, or note if something optional is missing."""

    state: str
    text: str
    remedy: str = ""


def diagnose(connect: Callable[[], Client], is_server_named: bool) -> dict[str, Finding]:
    """A finding for each part, by name."""
    # The names come first, because looking for Kaldi may change PATH.
    local = {"names": _names(), "kaldi": _kaldi(), "onnxruntime": _onnxruntime(), "gpu": _gpu()}
    recipe = {"scoring": _scoring(_SCORE_SCRIPT)} if _SCORE_SCRIPT.is_file() else {}
    return local | {"server": _server(connect, is_server_named)} | recipe


def _scoring(script: Path) -> Finding:
    text = to_text(script.read_bytes())
    if re.search(r"^[^#\n]*bridge\W* score ", text, re.MULTILINE):
        return Finding("ok", f"{script} runs `kaldi-bridge score`")
    if script.resolve().name.startswith("score_kaldi") or "scoring_kaldi/penalty_" in text:
        lines = """printf '#!/bin/sh\\nexec kaldi-bridge score "$@"\\n'"""
        remedy = f"mv {script} {script}.kaldi; {lines} > {script}; chmod +x {script}"
    elif re.search(r"score_kaldi(_wer)?\.sh", text):
        remedy = f"in {script}, put `kaldi-bridge score` in place of steps/score_kaldi.sh or score_kaldi_wer.sh"
    else:
        remedy = "if it only sweeps language weights for a WER, `kaldi-bridge score` takes the same arguments"
    return Finding("note", f"{script} scores with Kaldi's programs, which can take longer than our decoding", remedy)


def _names() -> Finding:
    places = {shim.name: shutil.which(shim.name) for shim in sorted(SHIMS.iterdir())}
    if not (others := {name: path for name, path in places.items() if not path or Path(path).parent != SHIMS}):
        return Finding("ok", f"{', '.join(places)} lead to kaldi-bridge")
    name, path = next(iter(others.items()))
    remedy = 'make `eval "$(kaldi-bridge env)"` the last line of path.sh, and source that'
    return Finding("note", f"{name} leads to {path or 'nothing'}, not to kaldi-bridge", remedy)


def _kaldi() -> Finding:
    remedy = "set KALDI_PATH to a built Kaldi, or run `kaldi-bridge install-kaldi DIR` and set it to DIR"
    try:
        programs.use_kaldi()
    except programs.NoKaldiError as error:
        return Finding("FAIL", error.problem, remedy)
    decoder = programs.require("latgen-faster-mapped")
    said = subprocess.run([decoder, "--no-such-option"], capture_output=True, text=True, errors="replace").stderr
    if not (version := re.search(r"ERROR \(latgen-faster-mapped(?:\[(.*?)\])?:", said)):
        return Finding("FAIL", f"{decoder} does not run: {programs.first_error(said)}", remedy)
    return Finding("ok", f"Kaldi {version[1] or 'of unknown version'} in {Path(decoder).parent}")


def _onnxruntime() -> Finding:
    wheels = {
        wheel.name: wheel.version
        for wheel in metadata.distributions()
        if wheel.name in ("onnxruntime", "onnxruntime-gpu")
    }
    remedy = "pip uninstall -y onnxruntime onnxruntime-gpu, then install kaldi-bridge again"
    found = " and ".join(f"{name} {version}" for name, version in wheels.items())
    if len(wheels) > 1:
        return Finding("FAIL", f"{found} are both installed, and overwrite each other", remedy)
    try:
        _run_trial(CPU, "MatMul")
    except (ImportError, BridgeError) as error:
        return Finding("FAIL", str(error), remedy)
    return Finding("ok", f"{found or 'onnxruntime'} runs on the CPU")


def _gpu() -> Finding:
    try:
        Driver()
    except NoGpuError as error:
        remedy = "for a GPU, check `nvidia-smi` and CUDA_VISIBLE_DEVICES; until then the CPU is used"
        return Finding("note", f"CUDA is not usable: {error}", remedy)
    try:
        from bridge.engine.gpu import explain, open_gpus

        gpus = open_gpus(DeviceChoice("all"))
    except (ImportError, NoGpuError) as error:
        return Finding("FAIL", str(error), "until then the CPU is used; docs/gpu.md lists the GPUs and drivers")
    for gpu, operator in itertools.product(gpus, _TRIALS):
        try:
            _run_trial(gpu.device, operator)
        except BridgeError as error:
            text = f"{gpu.context.name} cannot run {operator}: {explain(error)}"
            return Finding("FAIL", text, "until then, models that need it run on the CPU")
    return Finding("ok", f"onnxruntime runs on {', '.join(gpu.context.name for gpu in gpus)}")


def _run_trial(device: Device, operator: str) -> None:
    from bridge.model.session import Session

    g = GraphBuilder()
    g.rename(g.op(operator, "x", floats([[[2]]])), "y")
    model = make_model(g.finish([tensor("x", 1, 1, 1)], [tensor("y", 1, 1, 1)]))
    Session(model.SerializeToString(), device).run(["y"], {"x": floats([[[1]]])})


def _server(connect: Callable[[], Client], is_named: bool) -> Finding:
    remedy = "start `kaldi-bridge serve MODEL`, and run the export line that it prints"
    try:
        with connect() as client:
            answers = query_status(client.servers)
    except BridgeError as error:
        return Finding("FAIL", str(error), "correct that setting")
    serving = [
        f"{s.address} serves {len(a.models)} models on {a.device}" for s, a in answers if not isinstance(a, BridgeError)
    ]
    if not is_named:
        others = f" ({serving[0]}, but jobs are not told of it)" if serving else ""
        return Finding("note", f"none is named, so each job runs its own model{others}", f"to share one, {remedy}")
    if errors := [answer for _, answer in answers if isinstance(answer, BridgeError)]:
        is_down = all(isinstance(error, ServerError) for error in errors)
        remedy = f"{remedy}; or unset {ENVIRONMENT_VARIABLE}" if is_down else "check --tls-ca and --token-file"
        return Finding("FAIL", "; ".join(map(str, errors)), remedy)
    return Finding("ok", "; ".join(serving))
