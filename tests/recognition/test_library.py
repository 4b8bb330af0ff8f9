"""`Recognizer` in other people's programs: after a fork, beside their numpy, and under their settings for numba."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest

from bridge.lattice.lattice import ARC, Lattice, find_backward_costs

from speech_systems import DEMO_MODEL, SYSTEM, WAVS, add_rescoring, copy_demo, flat_layout
from support import run, server

ONE_KERNEL = """import logging, numpy as np; logging.basicConfig(level="INFO")
from bridge.lattice.lattice import *
arcs = np.array([(FINAL, 1, 2, 3, 0, 0)], ARC)
print(backward_costs(Lattice(np.array([0, 1, 1], "u4"), arcs, np.zeros(0, "i4"))))"""


@pytest.mark.parametrize("is_served", [False, True])
def test_a_recognizer_works_in_forked_children_and_then_in_the_parent(is_served):
    add_rescoring(copy_demo())
    with server(SYSTEM / "exp", DEMO_MODEL[1]) as served:
        opened = f"Client('{served.address}').recognizer()" if is_served else "Recognizer('model')"
        code = f"""import multiprocessing, os, sys
from bridge.api import Client, Recognizer
recognizer = {opened}
def hear(path): return recognizer.transcribe(path).text, list(recognizer.stream([open(path, "rb").read()], 8000))
before = list(map(hear, sys.argv[1:]))
os.chdir("/")
with multiprocessing.get_context("fork").Pool(2) as pool: print(pool.map(hear, sys.argv[1:]) == before, flush=True)
for is_used in (False, True):
    if not os.fork(): sys.exit(is_used and hear(sys.argv[1]) != before[0])
    print(os.wait()[1], flush=True)
print(list(map(hear, sys.argv[1:])) == before, all(map(all, before)))"""
        assert run(sys.executable, "-c", code, *WAVS[:3], timeout=120).stdout == "True\n0\n0\nTrue True\n"


def test_numpys_threads_stay_asleep_and_stay_the_callers():
    Path(flat_layout("model"), "mfcc.conf").write_text(
        "--sample-frequency=8000\n--use-energy=false\n--frame-length=250\n"
    )
    code = f"""import os, pathlib, time, numpy as np, threadpoolctl
threadpoolctl.threadpool_limits(2)
workers = set(os.listdir("/proc/self/task")) - {{str(os.getpid())}}
def switches():
    time.sleep(1)
    return [pathlib.Path(f"/proc/self/task/{{n}}/status").read_text().split("voluntary")[1] for n in sorted(workers)]
from bridge.api import Recognizer
with Recognizer("model", threads=1) as recognizer:
    before = switches()
    recognizer.transcribe("{WAVS[0]}")
    after = switches()
np.ones((500, 500)) @ np.ones((500, 500))
print(before == after != switches())"""
    assert run(sys.executable, "-c", code, env={"OPENBLAS_NUM_THREADS": 2}).stdout == "True\n"


@pytest.mark.parametrize("setting", ["NUMBA_DISABLE_JIT=1", "NUMBA_BOUNDSCHECK=1", "NUMBA_OPT=0"])
def test_settings_for_numba_do_not_reach_our_loops(setting):
    environment = dict([setting.split("=")], KALDI_BRIDGE_CACHE="cache")
    assert run(sys.executable, "-c", ONE_KERNEL, env=environment).stdout == "[5. 0.]\n"


def test_another_numba_numpy_or_python_compiles_again():
    def compiles(change="", **environment):
        done = run(sys.executable, "-c", change + ONE_KERNEL, env={"KALDI_BRIDGE_CACHE": "cache", **environment})
        return "Compiling" in done.stderr

    assert (compiles(), compiles()) == (True, False)
    assert compiles("import numpy; numpy.__version__ += '.post1'\n")
    assert compiles("import sys; sys.version += ' other'\n")
    version = Path(shutil.copytree(Path(numba.__file__).parent, "other/numba"), "_version.py")
    version.write_text(version.read_text().replace(numba.__version__, f"{numba.__version__}.post1"))
    assert compiles(PYTHONPATH="other")


def test_a_kernel_takes_keywords():
    lattice = Lattice(np.array([0, 1, 1], "u4"), np.array([(-1, 1, 2, 3, 0, 0)], ARC), np.zeros(0, "i4"))
    find_backward_costs(costs=(costs := np.empty(2)), lattice=lattice)
    assert costs.tolist() == [5, 0]
    with pytest.raises(TypeError, match="beam"):
        find_backward_costs(lattice, costs, beam=1)


def test_the_checked_mode_turns_an_overrun_into_an_error():
    code = ONE_KERNEL.replace("(FINAL, 1,", "(FINAL, 2,")
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, env=os.environ | {"KALDI_BRIDGE_CHECKED": "1"}
    )
    assert done.stderr.rstrip().endswith(b"find_backward_costs went outside an array")
    assert run(sys.executable, "-c", ONE_KERNEL, env={"KALDI_BRIDGE_CHECKED": 1}).stdout == "[5. 0.]\n"
