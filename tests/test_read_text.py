import gzip
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import sysid_nn as sn
from sysid_nn.io import text as text_tables
from sysid_nn.io.cells import number
from sysid_nn.io.table import Options

N = 30
U = np.arange(N) % 7 * 450.0
Y = np.round(np.random.default_rng(0).normal(0, 900, N), 2)
ROWS = [(0.5 * k, u, y) for k, (u, y) in enumerate(zip(U, Y, strict=True))]


def body(separator=",", spell="{:.2f}".format, rows=ROWS):
    return "".join(separator.join(map(spell, row)) + "\n" for row in rows)


def german(value):
    return f"{value:,.2f}".translate(str.maketrans(".,", ",."))


CLEAN = "time,valve,flow\n" + body()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def save(content):
        path = tmp_path_factory.getbasetemp() / "log.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def assert_clean(data):
    assert (data.inputs, data.outputs, data.dt, data.notes) == (("valve",), ("flow",), 0.5, ())
    assert_array_equal(np.hstack([data.u, data.y]).T, [U, Y])


SPELLINGS = {
    "clean": CLEAN,
    "old mac": CLEAN.replace("\n", "\r"),
    "double returns": CLEAN.replace("\n", "\r\r\n"),
    "no last line end": CLEAN.rstrip(),
    "utf-16": CLEAN.encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": "time,valve,flow\n" + body().replace("\n", ",\n"),
    "empty rows": CLEAN.replace("\n2.00", "\n,,\n\n  \n2.00") + ",,\n,,\n",
    "comments": "# rig 3, run 2\n#" + CLEAN.replace("\n2.00", "\n# note, 1, 2, 3\n2.00") + "# end",
    "quoted": '"time","valve","flow"\n' + body(",", '"{:,.2f}"'.format),
    "quoted commas": "time,valve,flow\n" + body(",", lambda v: f'"{german(v)}"'),
    "german": "sep=;\nTIME ; Valve ;FLOW\n" + body(";", german),
    "french": "time;valve;flow\n" + body(";", lambda v: german(v).replace(".", "\u202f")),
    "swiss": "time;valve;flow\n" + body(";", lambda v: f"{v:,.2f}".replace(",", "'")),
    "aligned": "Pump test 3\n  time (s)   valve [%]   flow\n" + body(" ", "{:10.2f}".format),
    "spaces and commas": "time valve flow\n" + body(" ", german),
    "fortran": "% time valve flow\n" + body(" ", lambda v: f"{v:.8e}".replace("e", "D")),
    "minus sign": CLEAN.replace("-", "\u2212"),
    "unclosed quote": '"Rig 3\n' + CLEAN,
    "numeric preamble": "Rig,A,B\n1,2,3\n4,5,6\n" + CLEAN,
    "long preamble": "".join(f"Setting {k},{k}\n" for k in range(200)) + CLEAN,
    "groups above": "Clock,Drive,Sensor\n" + CLEAN,
    "units below": "time,valve,flow\nsec,furlongs,gal/fortnight\n" + body(),
    "dashes for units": "time,valve,flow\n-,-,-\n" + body(),
    "logger": 'TOA5,rig,CR1000\ntime,valve,flow\nTS,,\n"",Smp,Avg\n' + body(),
    "name of two lines": 'time,valve,"flow\n[l/s]"\n' + body(),
    "remarks at the right": CLEAN.replace("\n2.50", ",pump on\n2.50"),
    "settings of each channel": "Name,time,valve,flow\nGain,1,10,20\n"
    + "".join(f",{line}\n" for line in body().split()),
    "row names": '"time","valve","flow"\n'
    + "".join(f'"{k + 1}",{line}\n' for k, line in enumerate(body().split())),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_file_saved_another_way_gives_the_same_record(saved, spelling):
    assert_clean(sn.read(saved(SPELLINGS[spelling]), "valve", "flow"))


@settings(max_examples=60)
@given(
    st.sampled_from(",;\t|"),
    st.booleans(),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.lists(st.text("abc XYZ°é:=#-,;\t019", max_size=25), max_size=5),
    st.permutations(range(3)),
    st.sampled_from([str.upper, str.title, " {} ".format]),
)
def test_any_mix_of_spellings(saved, separator, comma, end, encoding, titles, order, case):
    spell = german if comma and separator != "," else "{:.2f}".format
    names = separator.join(case(("time", "valve", "flow")[k]) for k in order)
    rows = body(separator, spell, [[row[k] for k in order] for row in ROWS])
    text = "\n".join([*titles, names, rows]).replace("\n", end)
    assert_clean(sn.read(saved(text.encode(encoding)), "valve", "flow"))


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, len(CLEAN)), st.text('019.,;-e:"#\n\t x/', max_size=5))))
def test_a_mangled_file_is_read_or_refused_but_never_crashes(saved, edits):
    text = CLEAN
    for at, inserted in edits:
        text = text[:at] + inserted + text[at + 2 :]
    try:
        data = sn.read(saved(text), 1, 2)
    except sn.SysidError:
        return
    assert 0 < len(data) <= 1_000_000


@given(st.floats(-1e9, 1e9), st.sampled_from([".,", ",.", ", ", ".'"]), st.integers(0, 5))
def test_numbers_are_read_in_any_grouping(value, marks, places):
    text = f"{value:,.{places}f}".translate(str.maketrans(".,", marks))
    assert number(text).readings[marks[0]] == float(f"{value:.{places}f}")


@pytest.mark.parametrize(
    "header",
    ["t [s];valve (%);flow / °C\n", "t;valve;flow\ns;%;°C\n", "t;valve;flow\n[s];[%];[°C]\n"],
)
def test_units_are_kept_and_shown(saved, header):
    data = sn.read(saved((header + body(";")).encode("cp1252")), "valve", "flow")
    assert data.units == {"valve": "%", "flow": "°C"}
    axes = data.plot().axes
    assert (axes[0].get_ylabel(), axes[1].get_xlabel()) == ("flow [°C]", "time [s]")


def test_columns_go_by_name_and_then_by_position(saved):
    path = saved("x-axis,2,1\nsecond,Volt,Volt\n" + body())
    assert_array_equal(sn.read(path, outputs="2").y[:, 0], U)
    assert_array_equal(sn.read(path, outputs=2).y[:, 0], Y)
    path = saved("time,T(in),T(out)\n" + body())
    assert sn.read(path, "1", "2").outputs == ("T(out)",)
    assert sn.read(path, "t(IN)").outputs == ()


@pytest.mark.parametrize("top", ["", "Pump test\n", "0,1,2\n"])
def test_no_header_gives_unnamed_channels(saved, top):
    data = sn.read(saved(top + body()), 1, 2)
    assert (data.dt, data.output_channels.named, data.notes) == (0.5, False, ())
    assert_array_equal(data.y[:, 0], Y)


PAIRS = [row[1:] for row in ROWS]


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("A,B,Start,Increment,\nVolt,Volt,0,5.0e-01\n" + body(rows=PAIRS), (0, 1)),
        ("Sample rate: 2 Hz\nA,B\n" + body(rows=PAIRS), ("a", "b")),
        ("Interval (ms);500\nA;B\n" + body(";", german, PAIRS), ("a", "b")),
        ("A,B,Ts\n" + body(rows=PAIRS).replace("\n", ",0.5\n", 1), ("a", "b")),
        (
            "Length,30,,{}\nSample Interval,0.5,,{}\n".format(*body().split())
            + "".join(f",,,{line}\n" for line in body().split()[2:]),
            (4, 5),
        ),
        (
            "LabVIEW Measurement\t\nTime\t09:51:39,19\n***End_of_Header***\t\n\t\n"
            "Samples\t30\t30\t\n"
            "Delta_X\t5,0E-1\t5,0E-1\t\n***End_of_Header***\t\t\t\nX_Value\tA\tB\tComment\n"
            + "".join(f"\t{line}\n" for line in body("\t", german, PAIRS).splitlines()),
            ("a", "b"),
        ),
    ],
)
def test_settings_above_or_beside_the_table_give_the_sample_time(saved, text, columns):
    data = sn.read(saved(text), *columns)
    assert (data.dt, data.time_unit, data.notes) == (0.5, "s", ())
    assert_array_equal(np.hstack([data.u, data.y]).T, [U, Y])


@pytest.mark.parametrize("row", [0, 5, N - 1])
@pytest.mark.parametrize("word", ["", "Bad Input", "#N/A", "inf", "9.9E37"])
def test_a_cell_without_a_number_is_a_missing_sample(saved, word, row):
    data = sn.read(saved(CLEAN.replace(f",{Y[row]:.2f}\n", f",{word}\n")), "valve", "flow")
    assert_array_equal(data.y[:, 0], np.where(np.arange(N) == row, np.nan, Y))
    assert "1 cell(s) of 'flow'" in repr(data)


def test_totals_and_garbled_lines_are_left_out_and_noted(saved):
    text = CLEAN.replace("\n2.50,", "\n2.50,7,") + "Total,1,2\n"
    data = sn.read(saved(text), "valve", "flow")
    assert_array_equal(data.y[:, 0], np.where(np.arange(N) == 5, np.nan, Y))
    assert "Total" in repr(data) and "wrong number of cells" in repr(data)


def test_first_rows_without_values_are_kept(saved):
    assert np.isnan(sn.read(saved("a,b\nBad,Bad\n" + body(rows=PAIRS)), "a", "b").y).sum() == 1
    assert len(sn.read(saved("-1,,\n-0.5,,\n" + body()), 1, 2)) == N + 2


@pytest.mark.parametrize("line", ["10:00:{:02}.125 -> {},{}", "2024-01-05 10:00:{:02} {} {}"])
def test_a_stamp_before_each_line(saved, line):
    lines = [line.format(k, *pair) for k, pair in enumerate(PAIRS)]
    header, columns = ("", (1, 2)) if "->" in line else ("time a b\n", "ab")
    data = sn.read(saved(header + "\n".join(lines)), *columns)
    assert (data.dt, data.time_unit) == (1, "s")
    assert_array_equal(data.y[:, 0], Y)


def test_a_repeated_header_starts_a_new_segment(saved):
    data = sn.read(saved(2 * ("Run,7\na,b\n" + body(rows=PAIRS))), "a", "b")
    assert_array_equal(data.u[:, 0], [*U, np.nan, *U])


def test_switches_suffixes_and_a_single_column(saved):
    data = sn.read(saved("a,b\nON,1.5 V\noff,2.5 V\nON,3 V\n"), "a", "b")
    assert (data.u.T.tolist(), data.y.T.tolist()) == ([[1, 0, 1]], [[1.5, 2.5, 3]])
    assert data.units == {"b": "V"}
    assert sn.read(saved("level\n1,5\n2,25\n3\n"), [], "level").y.T.tolist() == [[1.5, 2.25, 3]]


def test_doubtful_numbers_ask_for_the_decimal_mark(saved):
    path = saved("a;b\n1;1,234\n5;2,500\n2;3,125\n")
    with pytest.raises(sn.DataError, match=r"'1,234'.*decimal="):
        sn.read(path, "a", "b")
    assert [sn.read(path, "a", "b", decimal=mark).y[0, 0] for mark in ".,"] == [1234, 1.234]


@pytest.mark.parametrize("spelling", ["german", "comments", "empty rows", "remarks at the right"])
def test_blocks_of_rows_join_up(saved, monkeypatch, spelling):
    monkeypatch.setattr("sysid_nn.io.text._BLOCK_BYTES", 40)
    assert_clean(sn.read(saved(SPELLINGS[spelling]), "valve", "flow"))
    noted = "time,valve,flow,note\n" + body().replace("\n", ',"one\n2,3,4"\n', 4)
    assert_clean(sn.read(saved(noted), "valve", "flow"))


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("flaw", ["", ",,", "# remark", "1,Bad", "1,", "1,2,3", "valve,flow"])
def test_the_shortcut_for_large_files_changes_nothing(saved, monkeypatch, flaw, end):
    lines = [f"{k % 9}.5,{k}" for k in range(30_000)]
    lines.insert(1500, flaw)
    path = saved(end.join(['"Rig 3"', "", "valve,flow", *lines, ""]))
    slow = sn.read(path, "valve", "flow")
    monkeypatch.setattr(text_tables, "LEAST_BYTES", 10_000)
    quick = sn.read(path, "valve", "flow")
    assert repr(quick) == repr(slow)
    assert_array_equal(quick.y, slow.y)
    taken = text_tables.read_plain(path, path.stat().st_size, Options()) is not None
    assert taken == (flaw in ("", "1,"))


def test_another_code_page_is_an_option(saved):
    path = saved(CLEAN.replace("flow", "расход").encode("cp1251"))
    assert_array_equal(sn.read(path, [], "Расход", encoding="cp1251").y[:, 0], Y)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("time,valve,flow\n", "no table"),
        (np.random.default_rng(0).bytes(2000), "binary"),
        (CLEAN[:-12], "truncated"),
        (gzip.compress(CLEAN.encode())[:-20], "truncated"),
        (CLEAN.replace("flow", "flows"), "Did you mean 'flows'.*'time', 'valve', 'flows'"),
        (CLEAN.replace("time", "flow"), "Columns 0 and 2"),
        (body(), "no header"),
        (CLEAN.replace(".", ","), "both columns and decimals"),
        ("valve,flow\n1,2 mV\n3,4 V\n", "mixes the units"),
        ("time,valve,flow\n" + "".join(f"{k},{k / 2},1,2\n" for k in range(9)), "3 names for 4"),
        ("time,valve,flow,rig\n" + "".join(f"{k},1,2,a\n{k},3,4,b\n" for k in range(9)), "pivot"),
        ("valve,flow\n1,low\n3,high\n", "holds text"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(saved, content, message):
    with pytest.raises(sn.DataError, match=message):
        sn.read(saved(content), "valve", "flow")


def test_a_clean_file_is_exact_and_loads_no_other_reader(saved):
    frame = pd.DataFrame(
        np.random.default_rng(1).normal(size=(50, 2)).round(12), columns=["a", "b"]
    )
    path = saved(frame.to_csv())
    assert_array_equal(sn.read(path, [], ["a", "b"]).y, frame)
    script = (
        "import sys, sysid_nn; sysid_nn.read(sys.argv[1], 'a', 'b'); "
        "print({'scipy', 'numba', 'matplotlib', 'h5py', 'python_calamine'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, path]).strip() == b"set()"
