"""Nothing of the user's is lost or exposed, and nothing hangs or lingers."""

import os
import queue
import signal
import subprocess
from pathlib import Path

import grpc
import numpy as np
import pytest

from bridge.api import Client, Options
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.rpc.generated.kaldi_bridge_pb2_grpc import BridgeStub

from support import (
    BRIDGE,
    bridge,
    dnn,
    layer,
    nnet3,
    processes_in,
    random_table,
    read_table,
    refused,
    run,
    running,
    server,
    shell,
    wait_for,
    write_table,
)
from test_ctc import lay_out

DECODE = ["decode", "--model=exp", "--graph=graph", "--data=data", "--out=out", "--lattice-beam=2"]
LATGEN = [
    *("nnet3-latgen-faster", "--beam=5", "--lattice-beam=1", "--allow-partial", "--transition-model=exp/final.mdl"),
    *("--feature-transform=exp/final.feature_transform", "--word-symbol-table=graph/words.txt"),
]
NOBODY = 65534


def snapshot(*folders):
    files = (path for folder in folders for path in Path(folder).rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files}


def results():
    return {
        path.name: path.read_bytes() for path in Path("out").glob("[!.]*") if path.is_file() and path.name != "skipped"
    }


def script(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f"#!/bin/bash\n{text}\n")
    Path(path).chmod(0o755)


@pytest.mark.parametrize("search", ["bridge", "kaldi"])
def test_a_full_disk_behind_the_stock_scripts_pipe(few, search):
    nnet3(
        "raw",
        "input-node name=input dim=13\noutput-node name=output input=a\n"
        + layer("a", "Affine", "input", "input-dim=13 output-dim=288"),
    )
    run("nnet3-am-init", "exp/final.mdl", "raw", "final.mdl")
    command = [
        "nnet3-latgen-faster",
        "--beam=2",
        "--allow-partial",
        "final.mdl",
        "graph/HCLG.fst",
        "scp:head -1 data/feats.scp |",
    ]
    output = "ark:|lattice-scale ark:- ark:- | gzip -c >/dev/full"
    assert "cannot write to |lattice-scale" in refused(*command, output, env={"KALDI_BRIDGE_SEARCH": search})


def test_old_results_stay_until_new_ones_are_whole(few):
    bridge(*DECODE, "--nj=3")
    before = results()
    script("half.pl", 'bash "${4//JOB/1}" > "${2//JOB/1}" 2>&1')
    for launcher in ("slrum.pl", "false", "./half.pl"):
        refused(*DECODE, "--beam=14", "--nj=2", f"--cmd={launcher}")
        assert results() == before
    assert "3 of 3 jobs are already done" in bridge(*DECODE, "--nj=3").stderr
    assert results() == before
    assert not Path("out/skipped").exists()
    bridge(*DECODE, "--beam=14", "--nj=2")
    bridge(*DECODE, "--beam=14", "--nj=2", "--out=fresh")
    assert results() == {name: Path("fresh", name).read_bytes() for name in before if name != "lat.3.gz"}


@pytest.mark.parametrize("name", ["text", "ctm", "wer", "lat.7.gz", "log/decode.1.log", "jobs/1/notes"])
def test_decode_leaves_a_folder_that_is_not_its_own(few, name):
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_text("mine")
    assert "that `decode` did not make" in refused(*DECODE)
    assert snapshot("out") == {Path("out", name): b"mine"}


def test_no_output_replaces_an_input(few):
    shell(
        "copy-feats scp:data/feats.scp ark,scp:f.ark,f.scp; gzip -k f.ark; cp f.ark iv\n"
        "ln -s f.ark link; ln f.ark hard\n"
        "echo --beam=5 > conf; compute-cmvn-stats ark:f.ark stats; echo cat f.ark > make.sh; echo a 0 > tokens"
    )
    forward = ["nnet-forward", "--feature-transform=exp/final.feature_transform", "exp/final.nnet"]
    latgen = [*LATGEN, "--config=conf", "exp/final.nnet", "graph/HCLG.fst", "scp:f.scp"]
    before = snapshot(".")
    for command in (
        [*forward, "ark:cat f.ark |", "ark:f.ark"],
        [*forward, "ark:cat f.a?k|", "ark:link"],
        [*forward, "ark,s,cs:copy-feats scp:f.scp ark:- | add-deltas --delta-order=0 ark:- ark:- |", "ark:hard"],
        [*forward, "scp:head -2 f.scp |", "ark,scp:new,f.ark"],
        [*forward, "ark:gunzip -c <f.ark.gz |", "ark:| gzip -c >f.ark.gz"],
        [*forward, "ark:f.ark", "ark:| copy-feats ark:- ark,t:f.ark"],
        [*forward, "ark:sh make.sh |", "ark:f.ark"],
        [*forward, "ark:f.ark", "ark:exp/final.feature_transform"],
        [*forward, "ark:f.ark", "ark:exp/final.mdl"],
        [*forward[:2], "--greedy-path=f.scp", forward[2], "scp:f.scp", "ark:new"],
        [*forward[:2], "nnet-copy exp/final.nnet - |", "ark:f.ark", "ark:exp/final.nnet"],
        ["nnet3-compute", "--ivectors=ark:iv", "exp/final.nnet", "ark:f.ark", "ark:iv"],
        [*latgen, "ark:graph/HCLG.fst"],
        [*latgen, "ark:new", "ark,t:graph/words.txt"],
        [*latgen, "ark:new", "", "ark:f.ark"],
        [*latgen, "ark:conf"],
        ["latgen-faster-mapped", "exp/final.mdl", "cat graph/HCLG.fst |", "ark:f.ark", "ark:graph/HCLG.fst"],
        ["import", "exp", "exp/final.mdl"],
        ["import", "exp", "exp/cmvn_opts"],
        ["import", "exp/final.nnet", "stats", "--global-cmvn=stats"],
        ["import", "exp/final.nnet", "tokens", "--tokens=tokens"],
    ):
        assert "is both the input and the output" in refused(*command), command
        Path("new").unlink(missing_ok=True)
        assert snapshot(".") == before, command
    for pipeline in ("{} < f.ark", "cat f.ark | {}"):
        assert shell(pipeline.format(" ".join([BRIDGE, *forward, "ark:- ark:f.ark"])), check=False).returncode
    assert "named for two outputs" in refused(*latgen, "ark:new", "ark:./new")
    assert snapshot(".") == before


def test_mkgraph_and_import_keep_their_inputs():
    options, _ = lay_out("characters")
    bridge("mkgraph", *options, "graph")
    Path("tokens.txt").replace("graph/phones.txt")
    before = snapshot(".")
    assert "both the input" in refused("mkgraph", "--tokens=graph/phones.txt", "--lm=lm.arpa", "graph")
    assert "both the input" in refused("import", "model.onnx", "model.onnx", "--frame-shift=0.02")
    assert snapshot(".") == before


@pytest.mark.parametrize("wspecifier", ["ark:old", "ark,scp:old,old.scp", "ark,scp:old,new.scp"])
def test_a_table_is_replaced_only_by_a_whole_one(wspecifier):
    write_table("ark,scp:old,old.scp", random_table([3], 2))
    Path("old").chmod(0o600)
    forward, feats = ["nnet-forward", dnn("net")], write_table("ark:feats", random_table([4, 5], 6))
    before = snapshot(".")
    refused(*forward, "ark:cat feats; false |", wspecifier)
    assert snapshot(".") == before
    with running(BRIDGE, *forward, "ark:-", wspecifier, stdin=subprocess.PIPE) as job:
        wait_for(lambda: list(Path().glob(".old.*")))
        job.terminate()
        assert job.wait() == 128 + signal.SIGTERM
    assert snapshot(".") == before
    bridge(*forward, feats, wspecifier)
    assert len(read_table(f"scp:{wspecifier.split(',')[2]}" if "scp" in wspecifier else wspecifier)) == 2
    assert Path("old").stat().st_mode & 0o777 == 0o600


def test_no_copy_of_a_private_model_is_more_readable():
    dnn("net").chmod(0o600)
    Path("cache").mkdir(0o755)
    bridge("info", "net", env={"KALDI_BRIDGE_CACHE": "cache"}, umask=0o022)
    bridge("import", "net", "net.onnx", umask=0o022)
    assert [path.stat().st_mode & 0o777 for path in Path().rglob("*.onnx")] == [0o600, 0o600]


@pytest.mark.skipif(os.getuid() != 0, reason="only root can act as another user")
@pytest.mark.parametrize("options", [[], ["--insecure"]])
def test_a_loopback_port_is_its_owners(options):
    with server(dnn("net"), *options, listen="127.0.0.1:0") as served:
        with Client(served.address) as client:
            assert client.model().compute(np.zeros((2, 6))).shape == (2, 5)
        code = (
            "import os, encodings.idna, numpy; from bridge.api import Client\n"
            f"os.setuid({NOBODY})\n"
            f"try: print(Client('{served.address}').model().compute(numpy.zeros((2, 6))).shape)\n"
            "except Exception as error: print(error)"
        )
        said = run(Path(BRIDGE).with_name("python"), "-c", code).stdout
    assert ("(2, 5)" if options else "for its owner alone") in said


def announce(stub, frames):
    """A stream that sends one frame of an utterance, and then nothing."""
    requests = queue.SimpleQueue()
    requests.put(pb.StreamRequest(setup=pb.Setup()))
    block = pb.Block(key=b"k", total_rows=frames, rows=pb.Matrix(rows=1, cols=200, data=bytes(800)))
    requests.put(pb.StreamRequest(block=block))
    call = stub.ForwardStream(iter(requests.get, None))
    call.add_done_callback(lambda _: requests.put(None))
    return call


def test_stalled_streams_hold_only_what_they_sent_and_time_out():
    with (
        server(dnn("net", inputs=200), "--max-seconds=13000") as served,
        grpc.insecure_channel(served.address) as channel,
    ):
        stub = BridgeStub(channel)
        too_long = announce(stub, 1_340_000)
        wait_for(too_long.done, 10)
        assert "expected at most 13000 s" in too_long.details()
        stalled = [announce(stub, 1_290_000) for _ in range(8)]
        wait_for(lambda: stub.Status(pb.StatusRequest()).open_streams == 8)
        with Client(served.address) as client:
            assert len(client.model().compute(np.zeros((300_000, 200), np.float32))) == 300_000
        assert not any(call.done() for call in stalled)
        wait_for(lambda: all(call.done() for call in stalled) and not stub.Status(pb.StatusRequest()).open_streams)


def test_sigterm_never_unwinds_through_grpc():
    """The signal is made to arrive while the main thread is in gRPC, and a `cancel` to hang as it then might."""
    Path("sitecustomize.py").write_text(
        "import os, time, grpc._channel as c\n"
        "c._MultiThreadedRendezvous.__next__ = lambda self: (os.kill(os.getpid(), 15), time.sleep(99))\n"
        "c._MultiThreadedRendezvous.cancel = lambda self: self.done() or time.sleep(99)\n"
    )
    feats = write_table("ark:feats", random_table([5], 6))
    with server(dnn("net")) as served:
        arguments = ["nnet-forward", f"--server={served.address}", "net", feats, "ark:out"]
        path = os.pathsep.join([os.getcwd(), os.environ.get("PYTHONPATH", "")])
        assert bridge(*arguments, env={"PYTHONPATH": path}, check=False, timeout=15).returncode == 143


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("command", ["mkgraph", "decode"])
def test_children_end_and_the_next_run_reclaims_the_files(request, tmp_path, command, number):
    if command == "decode":
        request.getfixturevalue("few")
    arguments = DECODE if command == "decode" else ["mkgraph", *lay_out("characters")[0], "graph"]
    script(f"kaldi/bin/{'gzip' if command == 'decode' else 'fstminimizeencoded'}", "touch started; sleep 99")
    shell('ln -s "$(command -v latgen-faster-mapped)" kaldi/bin')
    with running("env", f"KALDI_PATH={tmp_path}/kaldi", BRIDGE, *arguments) as process:
        wait_for(Path("started").exists)
        opened = [Path(os.path.realpath(path)) for path in Path(f"/proc/{process.pid}/fd").iterdir()]
        folders = [path.parent for path in opened if path.name == "server.sock.lock"] + list(Path("graph").glob(".b*"))
        process.send_signal(number)
        process.wait()
    wait_for(lambda: not processes_in(tmp_path), 10)
    bridge(*arguments)
    assert folders
    assert not any(folder.exists() for folder in folders)


# As Kaldi's slurm.pl and queue.pl do, it writes one script beside the log, and the cluster reads that a moment later.
QUEUE = """
options=(); while [[ $1 == --* ]]; do options+=("$1 $2"); shift 2; done; echo "${options[*]}" >> options
range=${1#JOB=} log=$2; shift 2
q=$(dirname "$log")/q; q=${q/\\/log\\/q/\\/q}; mkdir -p "$q"
echo "echo \\$1 >> ran; ${*//JOB/\\$1} > ${log//JOB/\\$1} 2>&1; touch $q/done.$$.\\$1" > "$q/decode.sh"; sleep 1
for job in $(seq ${range/:/ }); do bash "$q/decode.sh" $job & done; wait
for job in $(seq ${range/:/ }); do [[ -e $q/done.$$.$job ]] || { echo lost $job >> ran; exit 1; }; done
"""


def test_jobs_that_are_not_neighbours_resume_through_a_queue(few):
    script("queue.pl", QUEUE)
    expected = bridge(*DECODE, "--nj=3").stdout
    for number in (1, 3):
        Path(f"out/lat.{number}.gz").unlink()
    assert bridge(*DECODE, "--nj=3", "--cmd=./queue.pl").stdout == expected
    assert sorted(Path("ran").read_text().split()) == ["1", "3"]
    assert "Done 2 utterances" in Path("out/log/decode.3.log").read_text()


def test_jobs_reserve_what_they_take(few):
    script("queue.pl", QUEUE)
    for options in ([], ["--threads=2"], ["--device=cuda"], ["--cmd=./queue.pl --gpu 1"]):
        bridge(
            *DECODE,
            "--nj=1",
            "--cmd=./queue.pl",
            *options,
            f"--out=out{len(Path('options').read_text()) if options else 0}",
            check=False,
        )
    assert Path("options").read_text().splitlines() == ["", "--num-threads 2", "--gpu 1", "--gpu 1"]
    assert "--use-gpu=no" in Path("out0/jobs/1/run.sh").read_text()


def test_a_server_keeps_the_model_that_it_loaded():
    config = "input-node name=input dim=2\noutput-node name=output input=a\n"
    config += layer("a", "Affine", "input", "input-dim=2 output-dim=3")
    x = np.random.default_rng(0).standard_normal((12, 2))
    with server(nnet3("net", config)) as served, Client(served.address) as client:
        expected = client.model().compute(x)
        Path("net").write_bytes(nnet3("other", config, seed=2).read_bytes())
        assert np.allclose(client.model().compute(x, Options(frame_subsampling_factor=3)), expected[::3])
