import bz2
import gzip
import json
import tempfile
from compression import zstd

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from streamsvm.io import Schema, convert_to_source, open_source
from streamsvm.model.schema import deserialize_schema, serialize_schema

CLEAN = "size,town,y\n1.5,Åre,1\n,'s-Hertogenbosch,2\n-0.25,#1,3\n"


@pytest.fixture
def write_text(tmp_path):
    def write_file(text, name="data.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode(encoding))
        return tmp_path / name

    return write_file


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n,,\n \n,\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
        "```csv\n" + CLEAN + "```\n",
        CLEAN.replace("1.5", "１．５"),
        "# exported\n# " + CLEAN,
        "size town y\n  1.5   Åre 1\n NA 's-Hertogenbosch\t2\n-0.25 #1 3\n",
        '"size" "town" "y"\n"1" 1.5 "Åre" 1\n"2" NA "\'s-Hertogenbosch" 2\n"3" -0.25 "#1" 3\n',
        CLEAN.replace("-0", "−0"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n,", "\nNA,"),
        CLEAN.replace("\n,", "\n?,"),
        CLEAN.replace("Å", "A\u030a"),
        CLEAN.replace("y\n", "y\n-,,-\n"),
        CLEAN.replace("\n", "\r\n", 2),
        "\ufeff" + CLEAN,
        "Survey 2024\n\n" + CLEAN,
        "Survey,,\n,,\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        ",size,town,y\n0,1.5,Åre,1\n1,,'s-Hertogenbosch,2\n2,-0.25,#1,3\n",
    ],
)
def test_csv_as_people_save_it(text, write_text, read_matrix):
    source = open_source(write_text(text)).drop_unlabelled_rows()
    assert source.schema == Schema(2, ("size", "town"), {1: ("#1", "'s-Hertogenbosch", "Åre")})
    assert_array_equal(read_matrix(source), [[1.5, 2], [np.nan, 1], [-0.25, 0]])
    assert source.read_y().tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN + "4,Ulm\n", "Line: 5.*Columns: 3 Found: 2"),
        (CLEAN + "4,Ulm,4,4\n", "has 4 columns, but begins with a row of 3"),
        ("y,town\n" + "1,a\n" * 9000 + '2,"b\n3,c\n', "quote"),
        ("1,2\n3,4,5\n6,7,8\n", "has 3 columns, but begins with a row of 2"),
        (CLEAN + "about 4,Ulm,4\n", "'size' holds 'about 4' in data row 3"),
        (CLEAN + "4,åre,4\n", "both 'Åre' and 'åre'"),
        (CLEAN + CLEAN, "holds 'size' in data row 3"),
        ("a;y\n1,234;1\n2,500;2\n", "'1,234'.*decimal="),
        ("a;y\n1.234;1,5\n2.500;2\n", "'1.234'.*thousands="),
        ("a,y\n$5,1\n€6,2\n", "currencies"),
        ('y,size\n1,"large\n2,a\n3,"small"\n' + "4,a\n" * 9, "quote"),
        ("2019,2020\n" + "1.5,2.5\n" * 9, "header="),
        ("400.5,402.5\n" + "1.5,2.5\n" * 9, "header="),
        (",0,1\n0,1.5,2.5\n", "header="),
        ("id,2019,2020\nx,1,2\n", "header="),
        ("a\n1,5\n2,5\n", "begins with a row of 1"),
        ("a,y\n" + "".join(f"{index}.5 kg,1\n" for index in range(30)), "'0.5 kg'"),
        ("red,small\nblue,large\nred,large\n", "header="),
        ("a,y\n5%,1\n6%,2\n", "'5%'"),
        ("a,y\n01/02/2024,1\n03/02/2024,2\n", "'01/02/2024'"),
        ("0,1,2\n4,5,6\n", "header=True or header=False"),
        ("a,a,y\n1,2,3\n", "shares its name"),
        ("a,y\n", "is empty"),
        ("\n\n", "is empty"),
    ],
)
def test_ambiguous_csv_is_rejected(text, cause, write_text, read_matrix):
    with pytest.raises(ValueError, match=cause):
        read_matrix(open_source(write_text(text)))


def test_options_resolve_ambiguity(write_text, read_matrix):
    assert_array_equal(read_matrix(open_source(write_text("a;y\n1,234;1\n"), decimal=",")), [[1.234]])
    assert_array_equal(read_matrix(open_source(write_text("0 1 2\n4 5 6\n"), header=True, delimiter=" ")), [[4, 5, 6]])
    source = open_source(write_text("doors,land\n2,NA\n5more,-9\n"), text_columns=["doors"], na_values=["-9"])
    assert source.schema.categories == {0: ("2", "5more"), 1: ("NA",)}
    with pytest.raises(ValueError, match="encoding="):
        open_source(write_text(CLEAN, encoding="latin-1"))
    for encoding in ("latin-1", "utf-16", "cp1252", "mac_roman"):
        assert "Åre" in open_source(write_text(CLEAN, encoding=encoding), encoding=encoding).schema.categories[1]


def test_quoted_line_breaks(write_text):
    assert open_source(write_text('note,y\n"a,\n""b""",1\nc,2\n')).schema.categories == {0: ('a,\n"b"', "c")}


def test_quoted_line_breaks_across_the_end_of_the_sample(write_text):
    assert open_source(write_text("y,note\n" + ('1,"' + "line\n" * 36 + '"\n') * 2000)).n_rows == 2000


def test_headerless_gzipped_files(write_text, tmp_path, read_matrix):
    write_text("1,NA,3\n0,4.5,6\n", "a[1]'s.csv.gz")
    write_text("1,7,8\n", "b.csv.gz")
    source = open_source(tmp_path / "*.csv.gz", y=0)
    assert_array_equal(read_matrix(source), [[np.nan, 3], [4.5, 6], [7, 8]])
    assert (source.read_y().tolist(), source.schema.names) == ([1, 0, 1], None)


def test_late_rows_widen_a_column_and_text_is_parsed_once(write_text, tmp_path, read_matrix, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    path = write_text("id,n,note,big\n" + f"12,1,,{2**60 + 1}\n" * 70_000 + "007,1.5,late,\n")
    source = open_source(path)
    path.unlink()
    assert [column.tolist() for column in next(source.iter_kept_columns(["id", "n", "note", "big"], 2, 69_999))] == [
        ["12", "007"],
        [1, 1.5],
        [None, "late"],
        [2**60 + 1, None],
    ]
    assert len(read_matrix(source, 50_000)) == 70_001
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("suffix", "module"), [("zst", zstd), ("bz2", bz2)])
def test_other_compressions(suffix, module, tmp_path):
    (tmp_path / f"data.csv.{suffix}").write_bytes(module.compress(CLEAN.encode()))
    assert open_source(tmp_path / f"data.csv.{suffix}").read_y().tolist() == [1, 2, 3]


def test_late_errors_in_a_large_file_are_raised(write_text):
    rows = "a,b\n" + "1,2\n" * 400_000
    with pytest.raises(ValueError, match="encoding="):
        open_source(write_text(rows + "3,é\n", encoding="latin-1"))
    with pytest.raises(ValueError, match="no column 'c'"):  # stops while the pipe is full
        open_source(write_text(rows * 9), text_columns=["c"])


@pytest.mark.parametrize("text", ["a,b\n,\n1,1\n,\n2,2\n,\n,\n", 'a\n""\n1\n\n2\n\n\n'])
def test_rows_of_missing_values_keep_their_index(text, write_text, read_matrix):
    assert_array_equal(read_matrix(open_source(write_text(text)))[:, 0], [np.nan, 1, np.nan, 2])
    assert_array_equal(read_matrix(open_source(write_text(text), y=[5, 6]))[:, 0], [1, 2])


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1,234.5", "987"], {}, [1234.5, 987]),
        (["1.234,5", "1 000"], {}, [1234.5, 1000]),
        (["$5", "($1,000.5)"], {}, [5, -1000.5]),
        (["1,234", "12"], {"thousands": ","}, [1234, 12]),
        (["1.234", "12"], {"thousands": "."}, [1234, 12]),
        (["02/01/1970", "13/01/1970"], {}, [86_400, 12 * 86_400]),
        (["01/02/1970 12:30 AM", "01/13/1970"], {}, [88_200, 12 * 86_400]),
        (["02/01/70", "03/01/70"], {"date_format": "%d/%m/%y"}, [86_400, 2 * 86_400]),
        (["19700102", "19700103"], {"date_format": "%Y%m%d"}, [86_400, 2 * 86_400]),
        (["Jan 2, 1970", "3-Jan-1970"], {}, [86_400, 2 * 86_400]),
        (["1970-01-01 00:00:01.500000000", "1970-01-01 00:00:02 UTC"], {}, [1.5, 2]),
        (["1970Q2", "Feb 1970"], {}, [90 * 86_400, 31 * 86_400]),
        (["1.5D+01", "2"], {}, [15, 2]),
        (["-999.0", "-999", "3"], {"na_values": [-999]}, [np.nan, np.nan, 3]),
        (["08:30", "1 days 00:00:01"], {}, [30_600, 86_401]),
    ],
)
def test_formatted_numbers_and_times(cells, options, expected, write_text, read_matrix):
    path = write_text(pd.DataFrame({"a": cells, "b": 1}).to_csv(index=False))
    assert_array_equal(read_matrix(open_source(path, **options))[:, 0], expected)
    assert_array_equal(open_source(path, y="a", **options).read_y(), expected)


@pytest.mark.parametrize(
    ("training_text", "options", "text", "expected"),
    [
        ("a;y\n13/01/1970;1\n", {}, "a\n02/01/1970\n", [86_400]),
        ("a;y\n19700101;1\n", {"date_format": "%Y%m%d"}, "a\n19700102\n", [86_400]),
        ("a;y\n1,5;1\n", {}, "a;y\n1,234;1\n", [1.234]),
        ("a;y\n1,5;1\n", {}, "a,y\n1.234,1\n", [1.234]),
        ("a;y\n1.234,5;1\n", {}, "a;y\n1.234;1\n", [1234]),
        ("a,y\n1,1\n", {"na_values": ["-999"]}, "a\n-999\n2\n", [np.nan, 2]),
        ("a,y\nNA,1\nDE,1\n", {"na_values": []}, "a\nNA\n", [1]),
        ("a,y\n1.10,1\n1.1,1\nV,1\nV,1\nV,1\n", {}, "a\n1.10\n1.1\n", [1, 0]),
        ("a,y\n2,1\nmany,1\nfew,1\n", {}, "a\n2.0\n", [0]),
        ("7,1.5,0\n8,2.5,1\n", {"y": 0, "exclude": [2]}, "9,3.5,1\n", [3.5]),
    ],
)
def test_prediction_files_are_read_by_the_schema(training_text, options, text, expected, write_text, read_by_schema):
    schema = open_source(write_text(training_text, "train.csv"), **options).schema
    schema = deserialize_schema(json.loads(json.dumps(serialize_schema(schema))))
    path = write_text(text)
    assert_array_equal(read_by_schema(path, schema)[:, 0], expected)
    assert_array_equal(read_by_schema(open_source(path), schema)[:, 0], expected)


@pytest.mark.parametrize(
    ("training_cell", "cell", "cause"),
    [
        ("2024-01-01", "45292", "'a' holds numbers"),
        ("45292", "2024-01-01", "'a' holds timestamps"),
        ("01/13/2024", "13/01/2024", "'13/01/2024'.*date_format="),
        ("low", "LOW", "knows 'low'"),
    ],
)
def test_values_that_contradict_the_schema_are_rejected(training_cell, cell, cause, write_text, read_by_schema):
    schema = open_source(write_text(f"a,y\n{training_cell},1\n", "train.csv")).schema
    with pytest.raises(ValueError, match=cause):
        read_by_schema(write_text(f"a,y\n{cell},1\n"), schema)


def test_first_row_of_text_is_data_if_training_had_no_header(write_text, read_by_schema):
    schema = open_source(write_text("red,small\nblue,large\n", "train.csv"), header=False).schema
    assert_array_equal(read_by_schema(write_text("red,large\nblue,small\n"), schema), [[1, 0], [0, 1]])
    with pytest.raises(ValueError, match="header="):
        read_by_schema(open_source(write_text("red,large\nblue,small\n")), schema)


def test_quotes_escaped_by_doubling_or_by_a_late_backslash(write_text):
    assert (
        open_source(write_text('age,"If ""other"", why?",y\n' + '1,"a, b",1\n' * 9)).feature_names[1]
        == 'If "other", why?'
    )
    source = open_source(write_text("name,y\n" + "bolt,1\n" * 20_000 + '"pipe 5\\", steel",2\n'))
    assert source.schema.categories == {0: ("bolt", 'pipe 5", steel')}


def test_two_digit_years(write_text, read_matrix):
    for cells in ("1/13/70", "2/1/70"), ("13.01.70", "01.02.70"), ("70-01-13", "70-02-01"):
        assert_array_equal(read_matrix(open_source(write_text("\n".join(["a", *cells]))))[:, 0] / 86_400, [12, 31])
    with pytest.raises(ValueError, match=r"ambiguous.*date_format="):
        read_matrix(open_source(write_text("a\n13/01/20\n")))


SALES = "id,shop,units,y\n1,a,2,1.5\n2,b,3,-2.5\n3,a,5,4\n4,b,1,1\n"


@pytest.mark.parametrize(
    "text",
    [
        SALES + ",Total,11,4\n",
        SALES + ",,11,4.001\n,,,\n",
        SALES + "Grand total,,,\n",
        SALES.replace("y\n", "y\n,Total,11,4\n"),
    ],
)
def test_totals_row_is_reported_and_not_trained_on(text, write_text):
    with pytest.warns(UserWarning, match="holds totals"):
        source = open_source(write_text(text))
    assert (len(source), source.prepare_training(None).read_y().tolist()) == (5, [1.5, -2.5, 4, 1])
    assert len(convert_to_source(source, np.arange(5), need_target=True).prepare_training(None)) == 4
    assert source.prepare_training(None).schema.categories == {1: ("a", "b")}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("text", [SALES + "5,a,11,7\n", SALES.replace("b", "total"), "a,y\n1,1\n2,2\n3,3\n"])
def test_ordinary_last_row_is_not_a_totals_row(text, write_text):
    assert len(open_source(write_text(text)).prepare_training(None)) == text.count("\n") - 1
