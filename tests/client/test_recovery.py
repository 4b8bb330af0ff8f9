"""Whatever dies, nothing is lost, doubled or silently wrong."""

import os
import random
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import grpc
import numpy as np
import pytest

from bridge.api import BridgeError, Client, Utterance
from bridge.client.balancer import query_status
from bridge.forward.profile import Profile
from bridge.forward.request import Options
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.rpc.transport import MAX_STREAMS
from bridge.server.admission import FREE_BYTES, FeatureMemory

from support import (
    BRIDGE,
    assert_same,
    bridge,
    dnn,
    nnet1,
    onnx_model,
    outputs,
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

FEATS = "ark:feats.ark"
DECODE = ["decode", "--model=exp", "--graph=graph", "--data=data", "--out=out"]


def status(address):
    with Client(address) as client:
        return query_status(client.servers)[0][1]


def test_servers_and_clients_killed_at_random():
    rng = random.Random(6)
    table = random_table([rng.choice([1, 40, 300, 2100]) for _ in range(12)], 6)
    expected = outputs(BRIDGE, "nnet-forward", dnn("net", pdfs=60), write_table(FEATS, table))
    records = [Path(write_table(f"ark:{key}", {key: x})[4:]).read_bytes() for key, x in table.items()]
    with ExitStack() as stack:
        log = stack.enter_context(Path("log").open("a"))
        servers = [stack.enter_context(server("net", listen="127.0.0.1:0")) for _ in range(2)]
        # One goes by name, as on a cluster.
        addresses = f"{servers[0].address},{servers[1].address.replace('127.0.0.1', 'localhost')}"
        command = [BRIDGE, "nnet-forward", f"--server={addresses}", "--server-wait=60"]
        clients = {
            job: stack.enter_context(
                running(
                    *command,
                    f"--shared-memory={job % 2}",
                    "net",
                    "ark:-",
                    f"ark:out{job}",
                    stdin=subprocess.PIPE,
                    stderr=log,
                )
            )
            for job in range(32)
        }
        wait_for(lambda: sum(status(each.address).open_streams for each in servers) == 32, 120)
        assert all(status(each.address).open_streams for each in servers)
        killed = []
        for record in records:
            for client in clients.values():
                client.stdin.write(record)
                client.stdin.flush()
            time.sleep(rng.uniform(0, 0.05))
            if rng.random() < 0.5:
                clients.pop(job := rng.choice(list(clients))).kill()
                killed.append(job)
            victims = rng.choice([[0], [1], [0, 1]])
            for index in victims:
                servers[index].kill()
                servers[index].wait()
            for index in victims:
                servers[index] = stack.enter_context(server("net", listen=servers[index].address))
        for client in clients.values():
            client.stdin.close()
        assert [client.wait() for client in clients.values()] == [0] * len(clients)
    assert Path("log").read_text().count("Will send the unanswered utterances again") > len(clients)
    for job in clients:
        assert run("feat-to-len", f"ark:out{job}", "ark,t:-").stdout.split()[::2] == list(table)
        assert_same(read_table(f"ark:out{job}"), expected, 1e-5)
    assert killed
    for job in killed:
        assert run("copy-feats", f"ark:out{job}", "ark:/dev/null", check=False).returncode != 0


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_server_that_dies_inside_an_utterance(shared_memory):
    table = random_table([20_000], 6)
    expected = outputs("nnet-forward", dnn("net", pdfs=2000), write_table(FEATS, table))
    with server("net", listen="unix:s") as first, Client("unix:s", wait=60, shared_memory=shared_memory) as client:
        results = client.model().stream([Utterance("u000", table["u000"])], Options(), Profile())
        output = next(results)
        blocks = [next(output.blocks).copy()]
        first.kill()
        first.wait()
        with server("net", listen="unix:s"):
            blocks += [block.copy() for block in output.blocks]
            assert list(results) == []
            assert status("unix:s").utterances == 1
    assert_same({"u000": np.concatenate(blocks)}, expected)


def paused_job(stack, address, *options):
    """A job that has had one utterance answered, and is waiting for its input to go on."""
    write_table(FEATS, random_table([9], 6))
    command = [BRIDGE, "nnet-forward", f"--server={address}", *options, "net", "ark:-", "ark,f:out"]
    job = stack.enter_context(running(*command, stdin=subprocess.PIPE, stderr=subprocess.PIPE))
    job.stdin.write(Path("feats.ark").read_bytes())
    job.stdin.flush()
    wait_for(lambda: Path("out").exists() and Path("out").stat().st_size > 100)
    return job


def test_other_weights_never_continue_a_job():
    with ExitStack() as stack:
        first = stack.enter_context(server(dnn("net"), listen="unix:s"))
        job = paused_job(stack, "unix:s", "--server-wait=60")
        first.kill()
        first.wait()
        stack.enter_context(server(dnn("other", seed=2), listen="unix:s"))
        assert b"cannot go on with other weights" in job.communicate(Path("feats.ark").read_bytes())[1]
        assert job.returncode == 1


def test_the_wait_for_a_server_is_bounded_and_covers_its_start():
    with ExitStack() as stack:
        served = stack.enter_context(server(dnn("net"), listen="unix:s"))
        job = paused_job(stack, "unix:s", "--server-wait=0.5")
        served.kill()
        assert job.wait() == 1
        early = stack.enter_context(
            running(BRIDGE, "nnet-forward", "--server=unix:s", "--server-wait=60", "net", FEATS, "ark:out")
        )
        stack.enter_context(server("net", listen="unix:s"))
        assert early.wait() == 0


def test_sigterm_drains_and_makes_way_for_a_successor():
    with ExitStack() as stack:
        old = stack.enter_context(server(dnn("net"), "--drain-seconds=200", listen="unix:s"))
        job = paused_job(stack, "unix:s", "--server-wait=0")
        old.terminate()
        wait_for(lambda: not Path("s.lock").exists())
        stack.enter_context(server("net", listen="unix:s"))
        assert old.poll() is None
        assert b"Done 2 files" in job.communicate(Path("feats.ark").read_bytes())[1]
        assert (job.returncode, old.wait(), status("unix:s").utterances) == (0, 0, 0)


def test_200_streams_at_once_beside_a_stalled_one():
    table = random_table([30, 200], 6)
    expected = outputs("nnet-forward", dnn("net", pdfs=500), write_table(FEATS, table))
    everyone = threading.Barrier(200, timeout=120)

    def utterances():
        yield Utterance("u000", table["u000"])
        everyone.wait()
        yield Utterance("u001", table["u001"])

    with server("net") as served, Client(served.address) as client, ThreadPoolExecutor(200) as threads:
        model = client.model()
        stalled = model.forward(Utterance(str(i), np.ones((2000, 6), np.float32)) for i in range(10**6))
        next(stalled)
        for result in threads.map(lambda _: dict(model.forward(utterances())), range(200)):
            assert_same(result, expected)
        assert status(served.address).profile.pieces < 400 + 20
        stalled.close()


def test_a_stream_beyond_the_limit_is_refused_and_status_still_answers():
    finished = threading.Event()

    def requests():
        yield pb.StreamRequest(setup=pb.Setup())
        finished.wait()

    with server(dnn("net")) as served, Client(served.address) as client:
        stub = client.servers[0].stub
        calls = [stub.ForwardStream(requests()) for _ in range(MAX_STREAMS)]
        wait_for(lambda: status(served.address).open_streams == MAX_STREAMS)
        with pytest.raises(grpc.RpcError, match="limit of 512 streams"):
            list(stub.ForwardStream(requests()))
        finished.set()
        assert [list(call) for call in calls] == [[]] * MAX_STREAMS


def test_limits_on_an_utterance():
    attention = "(float[T,2] x) => (float[T,2] y) { t = Transpose(x)  s = MatMul(x, t)  y = MatMul(s, x) }"
    nnet1("wide", ("RecurrentComponent", 2, 2), ("LinearTransform", 2, 9000))
    with server(onnx_model("m.onnx", attention), "wide") as served, Client(served.address) as client:
        for model, shape, message in (
            ("m.onnx", (18_001, 2), "lasts 180.01 s: expected at most 180 s"),
            ("wide", (60_000, 2), "bytes of output at once"),
            ("wide", (1_440_001, 2), "expected at most 14400 s"),
            ("wide", (2**27 + 1, 2), "expected at most 1073741824 bytes"),
        ):
            with pytest.raises(BridgeError, match=message):
                client.model(model).compute(np.zeros(shape, np.float32))


def test_long_utterances_wait_for_memory_and_short_ones_do_not():
    memory, order = FeatureMemory(2 * FREE_BYTES), []

    def second():
        with memory.utterance(lambda: not order.append("waited")) as hold:
            hold(2 * FREE_BYTES)
            order.append("second")

    with ThreadPoolExecutor() as threads, memory.utterance(bool) as hold:
        hold(4 * FREE_BYTES)
        threads.submit(second)
        wait_for(lambda: order)
        with memory.utterance(bool) as hold_short:
            hold_short(FREE_BYTES)
            order.append("short")
        hold(FREE_BYTES)
    assert [step for step in order if step != "waited"] == ["short", "second"]


@pytest.fixture
def gated(demo, tmp_path, monkeypatch):
    """The demo's first six utterances, with a feature program that holds up job 2 while the file `hold` exists."""
    shell("head -6 data/feats.scp > few; mv few data/feats.scp; mkdir -p kaldi/bin; touch hold")
    shell('ln -s "$(command -v latgen-faster-mapped)" kaldi/bin')
    real = shell("command -v subsample-feats").stdout.strip()
    gate = Path("kaldi/bin/subsample-feats")
    gate.write_text(
        f'#!/bin/bash\n[[ "$*" == *jobs/2/* ]] && while [ -e hold ]; do sleep 0.1; done\nexec {real} "$@"\n'
    )
    gate.chmod(0o755)
    monkeypatch.setenv("KALDI_PATH", str(tmp_path / "kaldi"))


def stamps():
    return {path.name: path.stat().st_mtime_ns for path in Path("out").glob("lat.*.gz")}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_decode_leaves_no_process_and_resumes(gated, tmp_path, number):
    with running("env", "--default-signal=INT", BRIDGE, *DECODE, "--nj=3") as decode:
        wait_for(lambda: len(stamps()) == 2)
        assert "another decode is writing" in refused(*DECODE, "--nj=3")
        decode.send_signal(number)
        assert decode.wait() == 128 + number
    wait_for(lambda: not processes_in(tmp_path), 5)
    before = stamps()
    Path("hold").unlink()
    assert "2 of 3 jobs are already done" in bridge(*DECODE, "--nj=3").stderr
    assert before.items() < stamps().items()
    bridge(*DECODE[:-1], "--out=undisturbed")
    for name in ("text", "ctm", "wer"):
        assert Path("out", name).read_text() == Path("undisturbed", name).read_text()


def test_results_from_other_inputs_are_never_reused(gated):
    Path("hold").unlink()
    bridge(*DECODE, "--nj=2")

    def redone(*options):
        before = stamps()
        bridge(*DECODE, "--nj=2", *options)
        return sorted(name for name, _ in stamps().items() - before.items())

    both = ["lat.1.gz", "lat.2.gz"]
    assert redone() == []
    os.truncate("out/lat.2.gz", 10)
    assert redone() == ["lat.2.gz"]
    archive = Path("data/feats.scp").read_text().split()[1].rpartition(":")[0]
    for name in (archive, "graph/HCLG.fst", "exp/ali_train_pdf.counts"):
        shell(f"cp -p {name} copy; cp -p copy {name}")
        assert redone() == both
    shell("nnet-copy --binary=false exp/final.nnet copy; mv copy exp/final.nnet")
    assert redone() == both
    assert redone("--beam=12") == both


LAUNCHER = """#!/bin/bash
# Kaldi's convention, with jobs that outlive it and get none of its environment, as on a cluster.
[[ $1 == --mem ]] && shift 2
range=${1#JOB=} log=$2; shift 2
for job in $(seq ${range/:/ }); do setsid env -i PATH=/usr/bin:/bin "${@//JOB/$job}" > "${log//JOB/$job}" 2>&1 & done
wait
"""


def test_a_launcher_with_and_without_servers(gated, tmp_path):
    Path("queue.pl").write_text(LAUNCHER)
    Path("queue.pl").chmod(0o755)
    Path("hold").unlink()
    expected = bridge(*DECODE, "--nj=2", "--cmd=./queue.pl --mem 4G").stdout
    assert "in this process" in Path("out/log/decode.2.log").read_text()
    with server("exp", listen="127.0.0.1:0") as served:
        done = bridge(*DECODE, "--nj=3", "--cmd=./queue.pl", f"--server=unix:down,{served.address}")
        assert (done.stdout, status(served.address).utterances) == (expected, 6)
        # A stopped server holds the jobs up, so that they are running when the decode is interrupted.
        with running(BRIDGE, *DECODE, "--nj=2", "--cmd=./queue.pl", f"--server={served.address}") as decode:
            wait_for(lambda: list(Path("out").glob("jobs/2/run-*")))
            served.send_signal(signal.SIGSTOP)
            wait_for(lambda: "nnet3-latgen-faster" in shell("cat out/log/decode.2.log", check=False).stdout)
            decode.terminate()
            decode.wait()
        wait_for(lambda: processes_in(tmp_path) == {served.pid}, 15)
