import os
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from bridge.api import BridgeError, RandomAccessTable, open_writer, read_matrices, read_vectors

from support import random_table, read_table, run, shell, write_table

U = np.array([[i, 10 * i] for i in range(10)], np.float32)
TABLE = random_table([1, 8, 9, 300], 7)


def assert_identical(ours, theirs):
    assert list(ours) == list(theirs)
    for key in theirs:
        assert ours[key].shape == theirs[key].shape
        assert ours[key].tobytes() == theirs[key].tobytes(), key


def as_kaldi_reads(rspecifier):
    run("copy-feats", rspecifier, "ark:by-kaldi.ark")
    return read_table("ark:by-kaldi.ark")


@pytest.mark.parametrize("method", range(1, 8))
def test_compressed_matrices_are_read_bit_for_bit(method):
    table = TABLE | {"flat": np.full((20, 3), 0.25, np.float32), "wide": 1e4 * TABLE["u003"]}
    write_table("ark:a.ark", table)
    run("copy-feats", "--compress", f"--compression-method={method}", "ark:a.ark", "ark,scp:c.ark,c.scp")
    assert_identical(read_table("ark:c.ark"), as_kaldi_reads("ark:c.ark"))
    assert_identical(read_table("scp:c.scp"), as_kaldi_reads("scp:c.scp"))


def test_an_empty_compressed_matrix_does_not_swallow_the_next_record():
    write_table("ark:a.ark", {"empty": np.empty((0, 0), np.float32), "u": U})
    run("copy-feats", "--compress", "ark:a.ark", "ark:c.ark")
    assert {key: m.shape for key, m in read_matrices("ark:c.ark")} == {"empty": (0, 0), "u": (10, 2)}


@pytest.mark.parametrize("kind", ["ark", "ark,t"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_double_and_text_matrices_are_read_as_kaldi_reads_them(kind, dtype):
    write_table(f"{kind}:a.ark", {key: m.astype(dtype) / 3 for key, m in TABLE.items()})
    assert_identical(read_table("ark:a.ark"), as_kaldi_reads("ark:a.ark"))


@pytest.mark.parametrize("kind", ["ark", "ark,t"])
def test_what_we_write_is_byte_for_byte_kaldis(kind):
    vectors = {"v": U[:, 1] / 3, "w": np.empty(0, np.float32)}
    for program, table in (("copy-feats", TABLE | {"z": U[:0]}), ("copy-vector", vectors)):
        write_table(f"{kind},scp:ours.ark,ours.scp", table)
        run(program, write_table("ark:a.ark", table), f"{kind},scp:theirs.ark,theirs.scp")
        assert Path("ours.ark").read_bytes() == Path("theirs.ark").read_bytes()
        assert Path("ours.scp").read_text() == Path("theirs.scp").read_text().replace("theirs", "ours")
    np.testing.assert_allclose(dict(read_vectors("scp:theirs.scp"))["v"], vectors["v"], rtol=1e-6)


@pytest.mark.parametrize(
    ("wspecifier", "rspecifier"),
    [
        ("ark,f:a", "ark:a"),
        ("ark:| gzip -c >a", "ark:gunzip -c a |"),
        ("ark,scp,f:a,b", "scp:b"),
        ("ark,scp:a,| cat >b", "scp:b"),
        ("scp:files.scp", "scp:files.scp"),
    ],
)
def test_kaldi_reads_back_every_kind_of_output(wspecifier, rspecifier):
    Path("files.scp").write_text("".join(f"{key} {key}.mat\n" for key in TABLE))
    write_table(wspecifier, TABLE)
    assert_identical(as_kaldi_reads(rspecifier), TABLE)


@pytest.mark.parametrize(
    "rspecifier",
    ["ark,s,cs: cat a.ark |", "ark,bg:a.ark", "ark,ns,ncs:a.ark", "t,ark,o:a.ark", "scp:yes | head -0; cat a.scp |"],
)
def test_rspecifier_forms(rspecifier):
    write_table("ark,scp:a.ark,a.scp", TABLE)
    assert_identical(read_table(rspecifier), TABLE)


def test_a_stage_that_a_later_one_stops_reading_is_no_failure():
    write_table("ark,scp:a.ark,a.scp", {"u": U})
    assert list(read_table('scp:yes "$(cat a.scp)" | head -1 |')) == ["u"]


@pytest.mark.parametrize("specifier", ["a.ark", "ark,x:a.ark", "ark,scp:a.ark", "scp,ark:a,b", "ark,ark:a"])
def test_bad_specifiers_are_named(specifier):
    for opener in (read_matrices, open_writer):
        with pytest.raises(BridgeError, match=f"specifier '{specifier}'"):
            opener(specifier)


@pytest.mark.parametrize(
    ("text", "expected"), [("3:5", U[3:6]), ("3:5,1:1", U[3:6, 1:]), (":,1:1", U[:, 1:]), ("8:12", U[8:])]
)
def test_ranges_include_both_ends(text, expected, caplog):
    write_table("ark:u.ark", {"u": U})
    Path("r.scp").write_text(f"u u.ark:2[{text}]\n")
    assert_identical(read_table("scp:r.scp"), {"u": expected})
    assert_identical(as_kaldi_reads("scp:r.scp"), {"u": expected})
    assert ("beyond" in caplog.text) == (text == "8:12")


@pytest.mark.parametrize("text", ["8:13", "5:3", "0:1,0:2", "10:11", "1", "", "-1:2", "0:1,0:1,0:1"])
def test_bad_ranges(text):
    write_table("ark:u.ark", {"u": U})
    Path("r.scp").write_text(f"u u.ark:2[{text}]\n")
    with pytest.raises(BridgeError, match=r"r.scp: line 1: key u: .*invalid range.*10x2"):
        read_table("scp:r.scp")


def test_an_scp_as_people_save_it():
    write_table("ark:with space.ark", {"u": U})
    run("copy-matrix", "with space.ark:2", "whole.mat")
    lines = ["a\twith space.ark:2  ", "", "  b  cat whole.mat |", "c whole.mat", "d whole.mat[0:9]"]
    Path("a.scp").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert_identical(read_table("scp:a.scp"), dict.fromkeys("abcd", U))


def test_a_text_archive_as_people_save_it():
    Path("a.ark").write_bytes("a\t[\r\n 1 2\r\n 3 4 ]\r\n\r\n\r\nb [ 1 2 ; 3 4]\r\nc [ 5 6 ]".encode("utf-8-sig"))
    assert {key: m.tolist() for key, m in read_matrices("ark:a.ark")} == {
        "a": [[1, 2], [3, 4]],
        "b": [[1, 2], [3, 4]],
        "c": [[5, 6]],
    }


@pytest.mark.parametrize("key", ["café\u00a0à".encode(), "café".encode("latin-1")])
def test_keys_keep_their_bytes(key):
    Path("a.ark").write_bytes(key + b" [ 1 2 ]\n")
    write_table("ark,scp:b.ark,b.scp", read_table("ark:a.ark"))
    write_table("ark:c.ark", read_table("scp:b.scp"))
    assert Path("c.ark").read_bytes().startswith(key + b" \0BFM ")


def test_a_wrong_offset_fails_unless_permissive():
    write_table("ark:u.ark", {"u": U})
    Path("a.scp").write_text("a u.ark:2\nb u.ark:9\nc missing.ark:2\nd u.ark:2\n")
    with pytest.raises(BridgeError, match=r"key b: u.ark:9: expected the start"):
        read_table("scp:a.scp")
    assert list(read_table("scp,p:a.scp")) == ["a", "d"]


@pytest.mark.parametrize(
    ("rspecifier", "message"),
    [
        ("scp:echo u u.ark |", "needs an offset"),
        ("scp:echo u |", "key u: expected a file"),
        ("ark:v.ark", "v.ark: key v: expected a matrix, found a vector"),
        ("ark:echo u 1 2 | copy-int-vector ark:- ark:- |", "key u: expected a matrix, found integers"),
        ("ark:gzip -c u.ark |", "gunzip"),
        ("scp:u.ark", "expected UTF-8 text"),
        ("ark:echo 'u [ 1 2; 3 ]' |", "row 2 has 1 columns"),
        ("ark:echo 'u [ 1,5 ]' |", "key u: expected a number"),
        ("ark:cat u.ark; exit 3 |", "status 3"),
        ("ark:(cat u.ark; exit 3) | cat |", "status 3"),
        ("scp:false |", "status 1"),
        ("ark:missing.ark", "missing.ark: No such file"),
        ("ark:huge.ark", "key u: the data is cut short"),
        ("ark:cat huge.ark |", "key u: the data is cut short"),
    ],
)
def test_bad_tables_say_what_is_wrong(rspecifier, message):
    write_table("ark:u.ark", {"u": U})
    write_table("ark:v.ark", {"v": U[0]})
    Path("huge.ark").write_bytes(b"u \0BFM " + struct.pack("<bibi", 4, 2**31 - 1, 4, 2**31 - 1))
    with pytest.raises(BridgeError, match=message):
        read_table(rspecifier)


@pytest.mark.parametrize("arguments", [["ark:one"], ["ark,t:one"], ["--compress", "ark:one"]])
def test_an_archive_cut_anywhere_but_a_records_end_fails(arguments):
    run("copy-feats", *arguments[:-1], write_table("ark:u.ark", {"key": U}), arguments[-1])
    record = Path("one").read_bytes()
    for size in range(1, len(record) - record.endswith(b"]\n")):
        Path("cut").write_bytes(record + record[:size])
        with pytest.raises(BridgeError):
            read_table("ark:cut")
        assert list(read_table("ark,p:cut")) == ["key"]


@pytest.mark.parametrize("wspecifier", ["ark:/dev/full", "ark:| cat >/dev/null; exit 3", "ark,scp:a,/dev/full"])
def test_a_failed_write_is_an_error(wspecifier):
    with pytest.raises(BridgeError, match="cannot write to"):
        write_table(wspecifier, TABLE)


@pytest.mark.parametrize(
    ("wspecifier", "rspecifier"), [("ark:a", "ark:a"), ("ark,t:a", "ark:a"), ("ark,scp:a,b", "scp:b")]
)
def test_kaldi_cannot_take_an_unfinished_table_for_a_whole_one(wspecifier, rspecifier):
    with open_writer(wspecifier) as write:
        for key, matrix in TABLE.items():
            write(key, matrix)
            assert run("copy-feats", rspecifier, "ark:/dev/null", check=False).returncode != 0
    assert list(as_kaldi_reads(rspecifier)) == list(TABLE)


def test_flushed_records_are_whole_at_once():
    with open_writer("ark,f:a") as write:
        write("u", U)
        assert_identical(as_kaldi_reads("ark:a"), {"u": U})


@pytest.mark.parametrize("rspecifier", ["scp:a.scp", "ark:a.ark", "ark:cat a.ark |", "ark,s:cat a.ark |"])
def test_random_access(rspecifier):
    write_table("ark,scp:a.ark,a.scp", TABLE)
    with RandomAccessTable(rspecifier) as table:
        keys = ["u002", "u000", "u003", "u002"]
        assert_identical({key: table.get(key) for key in keys}, {key: TABLE[key] for key in keys})
        assert table.get("u001a") is None


def test_broken_promises_of_order_are_errors():
    write_table("ark:a.ark", {"b": U, "a": U})
    with RandomAccessTable("ark,s:a.ark") as table, pytest.raises(BridgeError, match="key a is out of order"):
        table.get("c")
    with RandomAccessTable("ark,cs:a.ark") as table:
        table.get("b")
        with pytest.raises(BridgeError, match="a is asked out of order"):
            table.get("a")


def test_a_table_is_read_only_as_far_as_it_is_used():
    write_table("ark:u.ark", {"u": U})
    endless = read_matrices("ark:while cat u.ark; do :; done |")
    assert next(endless)[0] == next(endless)[0] == "u"
    endless.close()


def test_importing_kaldi_io_leaves_no_trace():
    code = "import os; before = dict(os.environ); import bridge.api; assert dict(os.environ) == before"
    assert shell(f"env -u KALDI_ROOT {sys.executable} -c '{code}'").stderr == ""


keys = st.binary(min_size=1, max_size=8).map(lambda b: os.fsdecode(b"k" + bytes(c for c in b if 32 < c != 127)))
matrices = hnp.arrays(np.float32, hnp.array_shapes(min_dims=2, max_dims=2), elements={"allow_nan": False})


@given(st.dictionaries(keys, matrices, max_size=4))
def test_any_table_survives_a_round_trip(table):
    with tempfile.TemporaryDirectory() as folder:
        write_table(f"ark,scp:{folder}/a,{folder}/b", table)
        assert_identical(read_table(f"ark:{folder}/a"), table)
        assert_identical(read_table(f"scp:{folder}/b"), table)


@given(st.sampled_from([b"u \0BFM \4", b"u \0BCM ", b"u \0BCM2 ", b"u [ ", b""]), st.binary(max_size=60))
def test_any_bytes_give_matrices_or_a_clear_error(start, rest):
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(start + rest)
        try:
            outcome = all(m.ndim == 2 for m in read_table(f"ark:{file.name}").values())
        except BridgeError as error:
            outcome = file.name in str(error)
        assert outcome
