"""All of a recording is heard, in whatever form it was saved, and part of one never passes for the whole."""

import io
import json
import re
import socket
import struct
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from bridge.api import BridgeError, Client, Recognizer

from encoded import encode, id3, save
from speech_systems import DEMO_MODEL, RATE, SYSTEM, WAVS, samples, transcribe, write_scp
from support import BRIDGE, assert_same, bridge, outputs, refused, server, shell

SPEECH = samples(WAVS[3])
SECONDS = len(SPEECH) / RATE
ID3V1 = b"TAG" + b"title".ljust(125)
FEATURES = [BRIDGE, "features", DEMO_MODEL[0]]


def by_libsndfile(audio, kind, subtype=None):
    soundfile.write(file := io.BytesIO(), audio, RATE, subtype, format=kind)
    return file.getvalue()


WAV = by_libsndfile(SPEECH, "WAV")


@pytest.fixture(scope="module")
def recognizer():
    with Recognizer(SYSTEM / "exp", SYSTEM / "graph") as opened:
        yield opened


@pytest.fixture(scope="module")
def expected(recognizer):
    return recognizer.transcribe(SPEECH, RATE)


def with_sizes(wav, riff, data):
    return wav[:4] + struct.pack("<I", riff) + wav[8:40] + struct.pack("<I", data) + wav[44:]


def test_each_format_gives_the_words_from_a_file_from_stdin_and_on_a_server(expected):
    files = {
        "a.m4a": encode(SPEECH, "ipod", "aac", 44100),
        "b.mp4": encode(SPEECH, "mp4", "aac", 48000, video=True),
        "c.webm": encode(SPEECH, "webm", "libopus", 48000, video=True),
        "browser.webm": encode(SPEECH, "webm", "libopus", 48000, piped=True),
        "d.aac": encode(SPEECH, "adts", "aac", 44100),
        "e.wma": encode(SPEECH, "asf", "wmav2", 44100, b="128000"),
        "f.g722": encode(SPEECH, "g722", "g722", 16000),
        "g.gsm": by_libsndfile(SPEECH, "RAW", "GSM610"),
        "h.ulaw": by_libsndfile(SPEECH, "RAW", "ULAW"),
        "i.sph": by_libsndfile(SPEECH, "NIST"),
        "long-riff.wav": with_sizes(WAV, len(WAV), len(WAV) - 44),
        "crashed.wav": with_sizes(WAV, 36 + 8000, 8000),
        "tagged.wav": WAV + b"id3 " + struct.pack("<I", 40020) + id3(40000),
        "titled.mp3": encode(SPEECH, "mp3", "mp3", 44100, piped=True, title="Information"),
        "cover.mp3": id3(2_000_000) + encode(SPEECH, "mp3", "mp3", 44100) + ID3V1,
        "tagged.flac": by_libsndfile(SPEECH, "FLAC") + ID3V1,
        "tagged.ogg": by_libsndfile(SPEECH, "OGG") + ID3V1,
    }
    here = transcribe(*DEMO_MODEL, *save(files))
    assert [result["text"] for result in here] == [expected.text] * len(files)
    assert max(abs(result["words"][0]["start"] - expected.words[0].start) for result in here) < 0.1
    with server(SYSTEM / "exp", DEMO_MODEL[1]) as served:
        assert transcribe(f"--server={served.address}", *files) == here
        for where in (" ".join(DEMO_MODEL), f"--server={served.address}"):
            for name, option in (("a.m4a", ""), ("f.g722", "--headerless=g722")):
                assert shell(f"cat {name} | {BRIDGE} transcribe {where} {option} -").stdout == f"- {expected.text}\n"


def test_a_variable_rate_mp3_from_a_pipe_is_heard_to_its_end(recognizer):
    noise = np.random.default_rng(0).integers(-9999, 9999, RATE, np.int16)  # it makes the first frames the largest
    audio = np.concatenate([noise, np.zeros(30 * RATE, np.int16), SPEECH])
    save({"a.mp3": encode(audio, "mp3", "mp3", 44100, piped=True, flags="+qscale", global_quality="472")})
    assert recognizer.transcribe("a.mp3").words[-1].end > 31 + SECONDS - 0.5
    assert len(outputs(*FEATURES, write_scp([Path("a.mp3")]))["a"]) == pytest.approx(100 * len(audio) / RATE, abs=10)


@pytest.mark.parametrize(
    "kinds",
    [
        [("mp3", "mp3", 44100), ("mp3", "mp3", 44100)],
        [("mp3", "mp3", 22050), ("mp3", "mp3", 48000)],
        [("ogg", "libopus", 48000), ("ogg", "libopus", 48000)],
        [("ogg", "flac", 8000), ("ogg", "libopus", 48000)],
        [("flac", "flac", 8000), ("flac", "flac", 16000)],
        [("wav", "pcm_s16le", 8000), ("wav", "pcm_s24le", 16000)],
        [("ipod", "aac", 44100), ("ipod", "aac", 48000)],
        [("webm", "libopus", 48000), ("webm", "libopus", 48000)],
        [("adts", "aac", 48000), ("adts", "aac", 32000)],
    ],
    ids=lambda kinds: f"{kinds[0][0]}-{kinds[0][2]}",
)
def test_joined_files_are_heard_one_after_another(recognizer, expected, kinds):
    save({"joined": b"".join(encode(SPEECH, *kind) for kind in kinds)})
    words = recognizer.transcribe("joined").words
    assert [word.word for word in words] == expected.text.split() * 2
    assert words[-1].start == pytest.approx(SECONDS + expected.words[-1].start, abs=0.15)


def test_a_wav_from_a_pipe_goes_on_past_the_size_in_its_header(recognizer, expected):
    wide = np.repeat(SPEECH[:, None] / 32768, 32, axis=1)  # so that 2 GiB are few seconds
    head, _, data = by_libsndfile(wide, "WAV", "DOUBLE").partition(b"data")
    with Path("long.wav").open("wb") as file:
        file.write(head[:4] + struct.pack("<I", 0x7FFFF000 + len(head)) + head[8:] + b"data\0\xf0\xff\x7f")
        file.seek(2**31, io.SEEK_CUR)
        file.write(data[4:])
    heard = recognizer.transcribe("long.wav")
    assert heard.text == expected.text
    assert heard.words[0].start == pytest.approx(2**31 / 256 / RATE + expected.words[0].start, abs=0.05)


def test_later_times_stay_true_where_there_is_no_audio_to_decode(recognizer, expected):
    save({"late.mp4": encode(SPEECH, "mp4", "aac", 48000, video=True, start=7)})
    assert recognizer.transcribe("late.mp4").words[0].start == pytest.approx(7 + expected.words[0].start, abs=0.06)
    sound, silence = b"\x3c" + bytes(31), b"\x44" + bytes(5) + b"\x7c" * 7  # AMR's frames of 20 ms
    save({"call.amr": b"#!AMR\n" + sound * 50 + silence * 25 + sound * 50})
    assert len(outputs(*FEATURES, write_scp([Path("call.amr")]))["call"]) == 598


def test_a_file_that_is_cut_or_damaged_is_an_error_that_names_it():
    long = np.tile(SPEECH, 3)
    whole = {f"a.{kind.lower()}": by_libsndfile(long, kind) for kind in ("NIST", "AIFF", "RF64", "W64", "CAF", "AU")}
    whole |= {
        "cover.mp3": id3(100_000) + encode(np.tile(long, 4), "mp3", "mp3", 44100, b="128000"),
        "second.mp3": encode(SPEECH, "mp3", "mp3", 44100) + encode(long, "mp3", "mp3", 44100),
        "a.m4a": encode(long, "ipod", "aac", 44100),
        "fragments.mp4": encode(
            long, "mp4", "aac", 44100, piped=True, options={"movflags": "frag_keyframe+empty_moov"}
        ),
        "a.webm": encode(long, "webm", "libopus", 48000, video=True),
        "a.wma": encode(long, "asf", "wmav2", 44100, b="128000"),
        "piped.flac": encode(long, "flac", "flac", piped=True),
    }
    flac = by_libsndfile(long, "FLAC")
    bad = {name: content[: len(content) // 2] for name, content in whole.items()}
    bad["hole.flac"] = flac[:20000] + bytes(9000) + flac[29000:]
    done = bridge("transcribe", *DEMO_MODEL, *save(bad), check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.findall(r"^ERROR \S+ (\S+):", done.stderr, re.MULTILINE) == list(bad)
    assert all(result["words"] for result in transcribe(*DEMO_MODEL, *save(whole)))


def test_a_table_gives_kaldis_samples_and_takes_a_flac_of_unknown_length():
    save({"a.flac": encode(SPEECH, "flac", "flac", piped=True), "b.wav": WAV + WAV})
    Path("wav.scp").write_text("a a.flac\nb b.wav\n")
    Path("kaldi.scp").write_text("a b.wav\nb b.wav\n")
    theirs = outputs("compute-mfcc-feats", f"--config={SYSTEM}/exp/mfcc.conf", "scp:kaldi.scp")
    assert_same(outputs(*FEATURES, "scp:wav.scp"), theirs, 5e-3)


def test_a_channel_that_is_wired_in_reverse_does_not_cancel_the_other(recognizer, expected):
    stereo = np.stack([SPEECH, -SPEECH], axis=1)
    soundfile.write("a.wav", stereo, RATE)
    assert recognizer.transcribe("a.wav") == recognizer.transcribe(stereo, RATE) == expected
    packets = np.array_split(stereo, 333)
    assert list(recognizer.stream(packets, RATE)) == list(recognizer.stream([SPEECH], RATE))


def test_an_upload_opens_no_file_and_no_address():
    Path("secret.wav").write_bytes(WAV)
    with socket.create_server(("127.0.0.1", 0)) as listener, server(SYSTEM / "exp", DEMO_MODEL[1]) as served:
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\n{}\n#EXT-X-ENDLIST\n"
        uploads = {
            "a.ffconcat": "ffconcat version 1.0\nfile secret.wav\n",
            "b.m3u8": playlist.format("secret.wav"),
            "c.m3u8": playlist.format(f"http://127.0.0.1:{listener.getsockname()[1]}/a.ts"),
        }
        with Client(served.address) as client:
            for name in save({name: text.encode() for name, text in uploads.items()}):
                with pytest.raises(BridgeError, match="expected whole audio"):
                    client.recognizer().transcribe(name)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=5), st.booleans())
def test_a_live_stream_follows_a_wav_header_in_packets_of_any_size(sizes, is_piped):
    from bridge.audio.packets import as_pcm

    audio = SPEECH[4000:9000]
    content = by_libsndfile(np.stack([audio, audio], axis=1), "WAV")
    content = with_sizes(content, 2**32 - 1, 2**32 - 1) if is_piped else content + b"LIST\x64\0\0\0" + b"x" * 100
    edges = np.cumsum(sizes * 9).tolist()
    packets = [content[start:end] for start, end in zip([0, *edges], [*edges, None], strict=True)]
    assert b"".join(as_pcm(packets, RATE)) == audio.tobytes()


def test_live_takes_a_stereo_wav_and_refuses_what_would_be_noise(recognizer):
    live = ["transcribe", *DEMO_MODEL, "--live", f"--rate={RATE}"]
    save({"two.wav": by_libsndfile(np.stack([SPEECH, SPEECH], axis=1), "WAV"), "raw": SPEECH.tobytes()})
    heard, plain = (bridge(*live, "--format=json", name).stdout.splitlines() for name in ("two.wav", "raw"))
    assert [json.loads(line)["words"] for line in heard] == [json.loads(line)["words"] for line in plain] != []
    assert "says 8000 Hz" in refused(*live, "--rate=48000", "two.wav")
    bare = encode(SPEECH, "mp3", "mp3", 48000, piped=True, options={"id3v2_version": "0"})
    for content in (bare, id3(10) + bare, by_libsndfile(SPEECH, "OGG"), by_libsndfile(SPEECH, "WAV", "PCM_U8")):
        with pytest.raises(BridgeError, match="expected raw 16-bit samples"):
            list(recognizer.stream([content[:5], content[5:]], RATE))
    assert list(recognizer.stream([bare[:4] + SPEECH.tobytes()], RATE))
