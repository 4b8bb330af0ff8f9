"""The HTTP port, with real clients: vosk-server's protocol and its clients' quirks, OpenAI's API, and who gets in."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import socket
import ssl
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import openai
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from bridge.api import Client, Recognizer
from bridge.audio.wav import wav_bytes
from bridge.kaldi.text import read_map
from bridge.rpc.generated import kaldi_bridge_pb2 as pb

from lookahead_graphs import demo_lookahead
from speech_systems import RATE, SYSTEM, WAVS, demo_folder, packets, samples
from support import bridge, dnn, http_server, refused, run, running, wait_for

TEXTS = read_map(SYSTEM / "test/text")
SPEECH, SAID = samples(WAVS[3]), TEXTS[WAVS[3].stem]
THREE = np.concatenate([SPEECH, np.zeros(3 * RATE, np.int16)] * 3)
EOF = '{"eof" : 1}'
FORM = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\n%s\r\n--x--\r\n'
UPLOAD = {"Content-Type": "multipart/form-data; boundary=x"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    shutil.copytree(SYSTEM / "exp", folder := tmp_path_factory.mktemp("http") / "demo")
    demo_lookahead(folder / "graph", "ngram")
    return folder


@pytest.fixture(scope="module")
def served(folder):
    with contextlib.ExitStack() as stack:
        with contextlib.chdir(folder.parent):
            process = stack.enter_context(http_server(dnn("net"), folder, "--allow-origin=https://friend.example"))
        yield process


def ask(served, method, path, body=None, headers=None, context=None):
    address = urlsplit(served.url).netloc
    link = http.client.HTTPSConnection(address, context=context) if context else http.client.HTTPConnection(address)
    with contextlib.closing(link):
        link.request(method, path, body, headers or {})
        response = link.getresponse()
        return response.status, response.read().decode(), response.headers


def exchange(link, frames):
    """Each frame's one answer."""
    return [json.loads(link.send(frame) or link.recv(30)) for frame in frames]


def texts(answers):
    return [answer["text"] for answer in answers if answer.get("text")]


def closing_of(link):
    with pytest.raises(ConnectionClosed) as closed:
        link.recv(30)
    return closed.value.rcvd.code, closed.value.rcvd.reason


def status(served):
    with Client(served.address) as client:
        return client.servers[0].stub.Status(pb.StatusRequest())


def test_each_frame_gets_one_answer_and_the_words_are_a_live_streams(served, folder):
    with Recognizer(folder) as local:
        expected = [result for result in local.stream([THREE], RATE) if result.final]
    with connect(f"{served.ws}/any/path", proxy=None) as link:
        link.send('{ "config" : { "sample_rate" : 8000.000000 } }')
        answers = exchange(link, [b"", *packets(THREE), '{"reset" : 1}', EOF])
        assert closing_of(link) == (1000, "")
    assert answers[:2] == [{"partial": ""}] * 2
    assert all(("partial" in answer) != ("text" in answer) for answer in answers)
    assert answers[-2:] == [{"text": ""}] * 2
    found = [(w["word"], w["start"], w["end"], w["conf"]) for answer in answers for w in answer.get("result", ())]
    assert found == [(w.word, w.start, w.end, w.confidence) for result in expected for w in result.words]


def test_the_config(served):
    backwards = " ".join(SAID.split()[::-1])
    with connect(served.ws, proxy=None) as link:
        link.send(
            json.dumps({"config": {"sample_rate": "16000", "words": 0, "model": "demo", "phrase_list": [backwards]}})
        )
        assert exchange(link, [SPEECH.repeat(2).tobytes(), '{"reset" : 1}'])[-1] == {"text": SAID}
        link.send('{"config": {"max_alternatives": 3, "phrase_list": []}}')
        result = exchange(link, [samples(WAVS[5]).repeat(2).tobytes(), EOF])[-1]
    assert [set(each) for each in result["alternatives"]] == [{"confidence", "text"}] * 3
    assert set(result["alternatives"][0]["text"].split()) - set(SAID.split())


def test_asterisk_keeps_a_silent_socket_and_leaves_without_reading(served):
    errors = dict(status(served).errors)
    with connect(served.ws, subprotocols=["ws"], proxy=None, ping_interval=None) as link:
        assert link.subprotocol == "ws"
        assert texts(exchange(link, packets(THREE[: len(THREE) // 3], 3200))) == [SAID]
        assert status(served).live_streams == 1
        wait_for(lambda: not status(served).live_streams)  # it rests, and costs no place
        assert texts(exchange(link, packets(THREE[: len(THREE) // 3], 3200))) == [SAID]
        link.send(EOF)
        link.socket.shutdown(socket.SHUT_RDWR)
    wait_for(lambda: not status(served).open_streams)
    assert dict(status(served).errors) == errors


def test_freeswitch_is_sent_nothing_unasked_not_even_a_ping(served):
    with socket.create_connection((url := urlsplit(served.url)).netloc.split(":")) as link:
        key = "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13"
        upgrade = "Upgrade: websocket\r\nConnection: Upgrade"
        link.sendall(f"GET / HTTP/1.1\r\nHost: {url.netloc}\r\n{upgrade}\r\n{key}\r\n\r\n".encode())
        assert link.recv(9999).startswith(b"HTTP/1.1 101")
        link.sendall(b"\x82\xfe" + (32000).to_bytes(2) + bytes(4) + THREE[:16000].tobytes())
        assert b'"partial"' in link.recv(9999)
        link.settimeout(4)
        with pytest.raises(TimeoutError):
            link.recv(1)
    wait_for(lambda: not status(served).open_streams)


@pytest.mark.parametrize("size", [320, 10**7])
def test_jigasi_does_not_wait_for_answers(served, size):
    with connect(served.ws, proxy=None, max_queue=None) as link:
        for frame in ('{"config" : {"sample_rate" : 8000.0}}', *(frames := packets(THREE, size)), EOF):
            link.send(frame)
        answers = list(map(json.loads, link))
    assert len(answers) == len(frames) + 1
    assert " ".join(texts(answers)) == " ".join([SAID] * 3)


def test_the_node_sample_sends_a_wav_file(served):
    for data in (WAVS[3].read_bytes(), wav_bytes(SPEECH.repeat(2), 2 * RATE)):
        with connect(served.ws, proxy=None) as link:
            assert texts(exchange(link, [*packets(data, 1 << 16), EOF])) == [SAID]


@pytest.mark.parametrize(
    ("frames", "reason"),
    [
        (["hello"], "expected audio in binary frames"),
        (["[" * 99999], "expected audio in binary frames"),
        (['{"config": {"sample_rate": NaN}}'], "its rate is nan"),
        (['{"config": {"max_alternatives": []}}'], "expected numbers"),
        (['{"config": {"phrase_list": "a"}}'], "list of strings"),
        ([json.dumps({"config": {"model": str(SYSTEM / "exp")}}), b"00"], "no model named"),
        (['{"config": {"model": "net"}}', b"00"], "without a graph"),
        ([b"ID3\3" + bytes(99)], "it is compressed"),
    ],
)
def test_a_bad_frame_closes_its_socket_with_the_reason(served, frames, reason):
    with connect(served.ws, proxy=None) as link:
        for frame in frames:
            link.send(frame)
        code, found = closing_of(link)
    assert code == 1008
    assert reason in found


def test_openais_client(served, folder):
    def expected(form):
        return bridge("transcribe", f"--model={folder}", f"--format={form}", WAVS[5]).stdout

    client = openai.OpenAI(
        base_url=f"{served.url}/v1", api_key="any", http_client=openai.DefaultHttpxClient(trust_env=False)
    )

    def create(file=WAVS[5], **options):
        return client.audio.transcriptions.create(model="whisper-1", file=file, **options)

    assert [model.id for model in client.models.list()] == ["demo"]
    reference = json.loads(expected("json"))
    assert create(language="en", prompt="x", temperature=0).text == reference["text"]
    assert create(response_format="text") == f"{reference['text']}\n"
    assert [event.text for event in create(stream=True) if event.type.endswith("done")] == [reference["text"]]
    for form in ("srt", "vtt"):
        assert create(response_format=form) == expected(form)
    verbose = create(response_format="verbose_json", timestamp_granularities=["word", "segment"])
    type(verbose).model_validate(verbose.to_dict())
    assert [word.to_dict() for word in verbose.words] == reference["words"]
    assert " ".join(segment.text for segment in verbose.segments) == verbose.text
    assert verbose.duration == pytest.approx(len(samples(WAVS[5])) / RATE, abs=0.001)
    with pytest.raises(openai.BadRequestError, match=r"list.txt: expected"):
        create(file=("list.txt", f"ffconcat version 1.0\nfile {WAVS[0]}\n".encode()))
    with pytest.raises(openai.BadRequestError, match="response_format"):
        create(response_format="xml")


@pytest.mark.parametrize(
    ("method", "path", "body", "headers", "code"),
    [
        ("GET", "/nowhere", None, {}, 404),
        ("POST", "/v1/audio/transcriptions", b"{}", {}, 400),
        ("POST", "/v1/audio/transcriptions", b"--x\r\n\xff", UPLOAD, 400),
        ("POST", "/v1/audio/transcriptions", (FORM % WAVS[0].read_bytes())[:-20], UPLOAD, 400),
        ("POST", "/v1/audio/transcriptions", FORM.replace(b'"file"', b'"other"'), UPLOAD, 400),
        ("POST", "/v1/audio/transcriptions", b"", UPLOAD | {"Content-Length": str(1 << 40)}, 413),
        ("POST", "/subtitles?format=srt", b'[{"word": "", "start": 0, "end": 1}]', {}, 400),
        ("GET", "/", None, {"Upgrade": "websocket"}, 400),
    ],
    ids=range(8),
)
def test_a_bad_request_gets_an_error_in_openais_form(served, method, path, body, headers, code):
    found, text, _ = ask(served, method, path, body, headers)
    assert (found, set(json.loads(text)["error"])) == (code, {"message", "type", "param", "code"})


def test_another_sites_page_gets_nothing(served):
    port, form = urlsplit(served.url).port, FORM % WAVS[3].read_bytes()
    rebound = {"Host": f"evil.example:{port}"}
    strangers = [{"Origin": origin} for origin in ("https://evil.example", "null", "http://127.0.0.1:1", "")]
    for headers in (*strangers, rebound, rebound | {"Origin": f"http://evil.example:{port}"}):
        for request in (
            ("POST", "/v1/audio/transcriptions", form),
            ("GET", "/v1/models", None),
            ("OPTIONS", "/", None),
        ):
            code, text, answered = ask(served, *request, UPLOAD | headers)
            assert (code, "demo" in text, answered["Access-Control-Allow-Origin"]) == (403, False, None)
    with pytest.raises(InvalidStatus, match="403"), connect(served.ws, origin="https://evil.example", proxy=None):
        pass
    for origin, allowed in ((served.url, None), ("https://friend.example", "https://friend.example")):
        with connect(served.ws, origin=origin, proxy=None) as link:
            assert exchange(link, [EOF]) == [{"text": ""}]
        code, text, answered = ask(served, "POST", "/v1/audio/transcriptions", form, UPLOAD | {"Origin": origin})
        assert (code, json.loads(text)["text"], answered["Access-Control-Allow-Origin"]) == (200, SAID, allowed)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can be another user")
def test_a_loopback_port_is_its_owners(served):
    code = f"import http.client as h, encodings.idna, os; os.setuid(65534); c = h.HTTPConnection('{served.url[7:]}'); "
    assert run(sys.executable, "-c", code + "c.request('GET', '/'); print(c.getresponse().status)").stdout == "403\n"
    assert ask(served, "GET", "/")[0] == 200


def test_tls_and_a_token_which_is_never_logged(folder):
    assert "other hosts can reach 0.0.0.0:0" in refused("serve", folder, "--listen=unix:s", "--http=0.0.0.0:0")
    Path("token").write_text("s3cret")
    subject = "-subj /CN=bridge -addext subjectAltName=IP:127.0.0.1"
    run(*f"openssl req -x509 -newkey rsa:2048 -nodes {subject} -keyout key -out cert".split())
    trust = ssl.create_default_context(cafile="cert")
    with http_server(folder, "--tls-cert=cert", "--tls-key=key", "--token-file=token") as served:
        for path, headers, code in (
            ("/", {}, 401),
            ("/v1/models?token=s3cre", {}, 401),
            ("/v1/models", {"Authorization": "Bearer s3cret"}, 200),
            ("/nowhere?token=s3cret", {}, 404),
            ("/?token=s3cret", {"Origin": "https://evil.example"}, 403),
            ("/?token=s3cret&" + "x" * 9000, {}, 400),
        ):
            assert ask(served, "GET", path, None, headers, trust)[0] == code
        with pytest.raises(InvalidStatus, match="401"), connect(served.ws, ssl=trust, proxy=None):
            pass
        with connect(f"{served.ws}/?token=s3cret", ssl=trust, proxy=None) as link:
            assert texts(exchange(link, [SPEECH.tobytes(), EOF])) == [SAID]
        assert "s3cre" not in served.log.read_text()


def test_slow_and_oversized_requests_cost_only_themselves(folder):
    code = "import bridge.server.admission as a; a.STALL_SECONDS = 2; from bridge.cli.main import main; main()"
    command = [sys.executable, "-c", code, "serve", folder, "--listen=unix:s", "--http=127.0.0.1:0"]
    with open("log", "w") as log, running(*command, stdout=log, stderr=log) as served:
        wait_for(lambda: "export" in Path("log").read_text())
        place = Path("log").read_text().partition("WebSocket at http://")[2].partition("/")[0]
        head = f"POST /v1/audio/transcriptions HTTP/1.1\r\nHost: {place}\r\n"
        form = f"{head}Content-Type: {UPLOAD['Content-Type']}\r\nContent-Length: 99999\r\n\r\n--x\r\n"
        slow = [socket.create_connection(place.split(":"), 30) for _ in range(3)]
        for link, start in zip(slow, ("", head, form), strict=True):
            link.sendall(start.encode())
        with connect(f"ws://{place}", proxy=None) as patient:
            with connect(f"ws://{place}", proxy=None) as link, pytest.raises(ConnectionClosed):
                exchange(link, [bytes(17 << 20)])
            assert [link.recv(12) for link in slow] == [b"", b"", b"HTTP/1.1 408"]
            assert texts(exchange(patient, [SPEECH.tobytes(), EOF])) == [SAID]
        for link in slow:
            link.close()
        assert served.poll() is None
    assert "Traceback" not in Path("log").read_text()


def test_admission_reloading_and_draining_are_grpcs():
    words = demo_folder("model") / "graph/words.txt"
    with http_server("model", "--max-live-streams=2") as served, connect(served.ws, proxy=None) as old:
        exchange(old, [SPEECH.tobytes()])
        first = SAID.split()[0]
        words.write_text(words.read_text().replace(f"\n{first} ", "\nrenamed "))
        served.send_signal(signal.SIGHUP)
        wait_for(lambda: status(served).models[0].usage.reloads)
        with connect(served.ws, proxy=None) as new, connect(served.ws, proxy=None) as refused_link:
            assert exchange(new, [SPEECH.tobytes()])[0]["partial"].startswith("renamed")
            refused_link.send(b"00")
            assert closing_of(refused_link)[0] == 1013
            assert status(served).errors["RESOURCE_EXHAUSTED"] == 1
            served.terminate()
            wait_for(lambda: "Draining" in served.log.read_text())
            time.sleep(0.5)
            socket.create_server(("127.0.0.1", urlsplit(served.url).port)).close()
            assert texts(exchange(old, [EOF])) == [SAID]
            served.terminate()
            assert closing_of(new)[0] == 1001
        assert served.wait(30) == 0
