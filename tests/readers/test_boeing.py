import codecs
import gzip

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import ust_dist as ud
from tests.readers.binary_cases import check_mutations, check_real_files, dense, random_matrix
from ust_dist.readers import boeing, pointers, text
from ust_dist.readers.hints import Hints

SMALL = """\
A title                                                                 KEY
             4             1             1             2             0
RUA                        3             3             4             0
(4I2)           (4I1)           (2E10.3)
 1 3 4 5
1323
 0.100E+01-0.200E+01
 0.300E+01 0.400E+01
"""
MATRIX = [[1, 0, 0], [0, 3, 0], [-2, 0, 4]]
WITH_VECTOR = (
    SMALL.replace("2             0", "2             2").replace("(2E10.3)\n", "(2E10.3)  (2F4.1)\nF      1      0\n")
    + " 7.0 8.0\n 9.0\n"
)


@pytest.fixture
def read(tmp_path):
    def run(content, **hints):
        path = tmp_path / "A.rb"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        assert boeing.recognises(text.TextFile(path).head)
        return dense(boeing.read(path, Hints(**hints)))

    return run


def written(code, stored):
    stored, kind = sp.csc_array(stored), code[0]
    values = {"r": stored.data, "c": stored.data.view(float), "i": stored.data, "p": []}[kind]
    sections = [
        (stored.indptr + 1, 5, "3d"),
        (stored.indices + 1, 7, "2d"),
        (values, 3, "4d" if kind == "i" else "23.16E"),
    ]
    lines = ["Title", "0 0 0 0", f"{code} {stored.shape[0]} {stored.shape[1]} {stored.nnz} 0"]
    lines.append("(5I3) (7I2) " + {"i": "(3I4)", "p": ""}.get(kind, "(1P,3E23.16)"))
    for numbers, repeat, spelling in sections:
        lines += [
            "".join(format(n, spelling) for n in numbers[at : at + repeat]) for at in range(0, len(numbers), repeat)
        ]
    return "\n".join(lines) + "\n"


def test_the_real_files(data):
    check_real_files(data, boeing, 12)


@pytest.mark.parametrize(
    ("name", "twin"), [("farm.rb", "files/binsparse/farm.mtx"), ("mhd1280b.rb", "matrices/mhd1280b.mtx")]
)
def test_twins_are_equal(data, name, twin):
    entries = boeing.read(data / "files" / "hb" / name, Hints()).read()
    assert abs(sp.coo_array((entries.values, entries.coords)) - scipy.io.mmread(data / twin)).max() == 0


@pytest.mark.seeds(2)
@pytest.mark.parametrize("code", ["rua", "rra", "rsa", "rza", "cua", "csa", "cha", "cza", "ira", "iza", "pra", "psa"])
def test_round_trip_in_small_pieces(read, monkeypatch, code, seed):
    monkeypatch.setattr(pointers, "STEP", 5)
    monkeypatch.setattr(text, "BLOCK_BYTES", 200)
    dtype = {"c": complex, "i": np.int64}.get(code[0], float)
    whole = random_matrix(np.random.default_rng(seed), dtype, None if code[1] == "r" else (11, 11))
    if code[1] in "shz":
        whole = whole + {"s": whole.T, "h": whole.conj().T, "z": -whole.T}[code[1]]
    found = read(written(code, whole if code[1] in "ur" else (np.tril, np.triu)[seed % 2](whole)))
    np.testing.assert_array_equal(found, whole != 0 if code[0] == "p" else whole)
    assert found.dtype == dtype


def test_what_scipy_wrote_is_read_though_its_fields_are_narrower_than_declared(tmp_path):
    matrix = random_matrix(np.random.default_rng(0), shape=(9, 7))
    matrix[:4, 0] = 1e200, -1e-200, -3e100, 1
    scipy.io.hb_write(tmp_path / "A.hb", sp.csc_array(matrix))
    np.testing.assert_array_equal(dense(boeing.read(tmp_path / "A.hb", Hints())), matrix)


@pytest.mark.parametrize(
    ("form", "line", "expected"),
    [
        ("(2D9.2)", " 0.15D+02-0.25d-01", [15, -0.025]),
        ("(2E9.2)", " 0.15+101-0.25-101", [0.15e101, -0.25e-101]),
        ("(2E9.2)", " 0.15E 02-0.25E 00", [15, -0.25]),
        ("(1P2E9.2)", " 1.50E+01     2.50", [15, 0.25]),
        ("(-1P,2F5.1)", "  1.5 +2.5", [15, 25]),
        ("(2F5.2)", "12345   -5", [123.45, -0.05]),
        ("(2E6.2)", " 150E1   1.5", [15, 1.5]),
        ("(2F4.1)", "12.534.5", [12.5, 34.5]),
        ("(2I3)", "123-45", [123, -45]),
        ("(1P,2(1X,ES8.1E2))", "  1.5E+01 -2.5E+00", [15, -2.5]),
        ("(2G9.2)", " Infinity  1.5    ", [np.inf, 1.5]),
        ("(8e)", "2 3.5", [2, 3.5]),
        ("(5E16.9)", " 1.000000000E+00 2.000000000E+00".ljust(72) + "7765D+00", [1, 2]),
    ],
)
def test_fortran_spellings(read, form, line, expected):
    assert read(f"\n3 1 1 1\nrra 2 1 2 0\n(2I2) (2I2) {form}\n 1 3\n 1 2\n{line}\n").ravel().tolist() == expected


def test_implied_decimal_points_are_reported_and_can_be_overridden(read, caplog):
    content = "T\n3 1 1 1\nrra 1 1 1 0\n(2I2) (2I2) (2F5.2)\n 1 2\n 1\n  125\n"
    assert read(content).item() == 1.25
    assert '`field="integer"`' in caplog.text
    assert read(content, field="integer").item() == 125


@pytest.mark.parametrize(
    "content",
    [
        SMALL.lower(),
        SMALL.replace("\n", "\r\n"),
        SMALL.replace("\n", "\r"),
        SMALL.replace("\n", "   \n"),
        SMALL.replace("\n", "\n\n% a comment\n"),
        SMALL.replace(" ", "\t"),
        SMALL.rstrip(),
        "Saved on Monday\n" + SMALL,
        codecs.BOM_UTF8 + SMALL.encode(),
        gzip.compress(SMALL.encode(), mtime=0),
        WITH_VECTOR,
    ],
    ids=range(11),
)
def test_files_as_people_save_them(read, content):
    assert read(content).tolist() == MATRIX


@pytest.mark.parametrize(
    ("changes", "message", "cure", "expected"),
    [
        (
            {"RUA": "RSA", "1323": "1321"},
            "line 6: .*both triangles.*`symmetry=.general.`",
            {"symmetry": "general"},
            [[1, 0, 4], [0, 3, 0], [-2, 0, 0]],
        ),
        ({"RUA": "RZA"}, "line 6: .*not zero.*`symmetry=.general.`", {"symmetry": "general"}, MATRIX),
        ({"RUA": "PUA"}, "line 7: more lines.*`field=.real.`", {"field": "real"}, MATRIX),
        ({"RUA": "QUA"}, "line 3: .*`field=.pattern.`", {"field": "pattern"}, [[1, 0, 0], [0, 1, 0], [1, 0, 1]]),
        ({"RUA": "CUA"}, "line 3: 8 numbers.*ends after 4", {"field": "real"}, MATRIX),
        (
            {"RUA": "IUA", "0.300": "0.350"},
            "line 8: .*0.350.*`field=.real.`",
            {"field": "real"},
            [[1, 0, 0], [0, 3.5, 0], [-2, 0, 4]],
        ),
        ({"(2E10.3)": ""}, "line 4: .*`field=.pattern.`", {"field": "pattern"}, [[1, 0, 0], [0, 1, 0], [1, 0, 1]]),
        ({"1323": "0212"}, "line 6: row 0.*`index_base=0`", {"index_base": 0}, MATRIX),
        ({"1323": "0212", " 1 3 4 5": " 0 2 3 4"}, "line 5: .*`index_base=0`", {"index_base": 0}, MATRIX),
        ({"RUA                        3": "RUA 2"}, "line 6: row 3 is outside.*`shape=`", {"shape": (3, 3)}, MATRIX),
        ({"3             4": "3 5"}, "line 5: .*`entries=4`", {"entries": 4}, MATRIX),
        ({"3             4": "3 3"}, "line 5: .*`entries=4`", {"entries": 4}, MATRIX),
        ({"3             4": "3 4000000000000"}, "line 5: .*`entries=4`", {"entries": 4}, MATRIX),
    ],
)
def test_a_contradiction_is_refused_and_its_flag_overrides_it(read, changes, message, cure, expected):
    content = SMALL
    for old, new in changes.items():
        content = content.replace(old, new)
    with pytest.raises(ud.Error, match=rf"A\.rb, {message}"):
        read(content)
    assert read(content, **cure).tolist() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SMALL.replace("RUA", "RUE"), "line 3: .*elemental"),
        (SMALL.replace("RUA", "PZA"), "line 3: a pattern has no values"),
        (SMALL.replace("RUA                        3", "RSA 4"), "line 3: .*square"),
        (SMALL.replace("(4I1)", "(4A1)"), "line 4: .*not supported"),
        (SMALL.replace(" 1 3 4 5", " 1 4 3 5"), "line 5: the pointers fall from 4 to 3"),
        (SMALL.replace("1323", "132"), "line 6: .*the 4 numbers"),
        (SMALL.replace("1323", " 1323"), "line 6: .*the 4 numbers"),
        (SMALL.replace("1323", "13#3"), "line 6: .*'#' is not"),
        (SMALL.replace("0.300E+01", "0.30E+999"), "line 8: .*fits float64"),
        (SMALL.replace(" 0.300E+01 ", "3 "), "line 8: .*no decimal point"),
        (SMALL[:-2], "line 8: .*truncated"),
        (SMALL + " 0.500E+01\n", "line 9: more lines"),
        (WITH_VECTOR.replace(" 0.300E+01 0.400E+01\n", ""), "line 2: 2 lines of right-hand sides"),
        (written("cha", [[1j]]), "line 6: .*not real"),
    ],
    ids=range(14),
)
def test_unsound_files_are_refused(read, content, message):
    with pytest.raises(ud.Error, match=rf"A\.rb, {message}"):
        read(content)


def test_a_matrix_without_entries(read):
    assert read(written("rra", np.zeros((2, 3)))).tolist() == [[0, 0, 0]] * 2


def test_a_hint_that_does_not_apply_is_refused(read):
    with pytest.raises(ud.Error, match="`variable=` does not apply"):
        read(SMALL, variable="A")


@pytest.mark.seeds(2)
def test_mutated_files_give_a_result_or_an_error(tmp_path, seed):
    (path := tmp_path / "A.rb").write_text([WITH_VECTOR, written("csa", np.tri(3, dtype=complex))][seed % 2])
    assert check_mutations(boeing, path, seed, 100, list(b"0123456789 \n\t+-.EDP(),#\0\xff")) > 20
