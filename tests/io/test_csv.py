from pathlib import Path

import pytest

from tests.cli.support import run_cli_expecting_error
from tests.io.support import (
    FLOAT_INPUT,
    FLOATS,
    assert_samples_equal,
    build_tensor_metadata,
    read_inputs,
    run_model,
    save_identity_model,
    write_test_file,
)


def read_table(text, *arguments, column_count=3):
    Path("x.csv").write_text(text)
    return run_model(save_identity_model((1, column_count)), "x.csv", *arguments).tolist()


@pytest.mark.parametrize(
    "text",
    [
        ",a,b,c\n0,1.5,2,3\n1,4,5,6\n",
        ",0,1,2\n0,1.5,2,3\n1,4,5,6\n",
        ",0,1,2\n17,1.5,2,3\n4,4,5,6\n",
        ",400,410,420\n0,1.5,2,3\n1,4,5,6\n",
        ",a,b,c\n2024-01-01,1.5,2,3\n2024-01-02,4,5,6\n",
        ",Unnamed: 0,a,b,c\n0,0,1.5,2,3\n1,1,4,5,6\n",
        '"","a","b","c"\n"first",1.5,2,3\n"second",4,5,6\n',
        ",a,b,c\nunit,m,m,s\n0,1.5,2,3\n1,4,5,6\n",
        ";a;b;c\n0;1,5;2;3\n1;4;5;6\n",
        "a,b,c\n,m,s\n1.5,2,3\n4,5,6\n",
    ],
)
def test_index_columns_are_dropped(text):
    assert read_table(text) == [[1.5, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("text", [",a,b,c\n0,1,2,\n", ",2,3\n4,5,6\n"])
def test_missing_value_is_not_mistaken_for_index(text):
    Path("x.csv").write_text(text)
    assert "the cell is empty" in run_cli_expecting_error("run", save_identity_model((1, 3)), "x.csv")


def test_ambiguous_first_row_requires_header_flag():
    text = "0,1\n0.5,1.5\n"
    assert read_table(text, "--header", column_count=2) == [[0.5, 1.5]]
    assert read_table(text, "--no-header", column_count=2) == [[0, 1], [0.5, 1.5]]
    assert "--header" in run_cli_expecting_error("run", "model.tflite", "x.csv")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1.400,2,3", [1.4, 2, 3]),
        ("1.400 2.000 3.000", [1.4, 2, 3]),
        ("1.400;0.5;3", [1.4, 0.5, 3]),
        ("1\xa0400;0,5;3", [1400, 0.5, 3]),
        ("1.400;0,5;3", [1400, 0.5, 3]),
        ("1.400;1.000.000;3", [1400, 1e6, 3]),
        ('"1,400","1,234.5",3', [1400, 1234.5, 3]),
    ],
)
def test_separators_are_inferred_from_other_cells(text, expected):
    assert read_table(text) == [pytest.approx(expected)]


@pytest.mark.parametrize("delimiter", ";\t\n")
def test_ambiguous_separator_requires_decimal_flag(delimiter):
    text = delimiter.join(["950", "1.400", "3"])
    assert read_table(text, "--decimal=,") == [[950, 1400, 3]]
    assert read_table(text, "--decimal=.") == [pytest.approx([950, 1.4, 3])]
    assert "'1.400'" in run_cli_expecting_error("run", "model.tflite", "x.csv")


@pytest.mark.parametrize("template", ["{}\n{}", "Title\n{}\nunit,unit,unit\n{}", "# {}\n{}"])
def test_conflicting_headers_require_column_order(template):
    Path("1.csv").write_text(template.format("age,height,weight", "30,180,75"))
    Path("2.csv").write_text(template.format("Weight,Age,Height", "75,30,180"))
    assert "--columns" in run_cli_expecting_error("run", save_identity_model((1, 3)), "*.csv")
    assert run_model("model.tflite", "*.csv", "--columns=height,age,weight").tolist() == [[180, 30, 75]] * 2
    model = save_identity_model(
        (1, 3), inputs=[build_tensor_metadata(dimension_names=["height", "weight", "age"])]
    )
    assert run_model(model, "*.csv").tolist() == [[180, 75, 30]] * 2


def test_columns_flag_skips_other_columns():
    assert read_table("name,b,a\nfirst,1,2\n", "--columns=a,b", column_count=2) == [[2, 1]]
    assert "'c'" in run_cli_expecting_error("run", "model.tflite", "x.csv", "--columns=a,c")


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2.25,1234.5,0",
        "\ufeffa,b,c,d\r\n1.5, -2.25, 1234.5, 0,\r\n,,,\r\n",
        "Sensor readings\n\na;b;c;d\n1,5;-2,25;1234,5;0\n",
        '"1.5"\t"\u22122.25"\t"1.2345E+3"\t"0"\n',
        "# 2 of them\n1.5e+00 -2.25e+00 1.2345e+03 0\n",
        "x\n1.5\n-2.25\n1234.5\n0\n",
    ],
)
def test_csv_dialects_parse_to_same_values(text):
    assert_samples_equal(read_inputs(FLOAT_INPUT, write_test_file("x.CSV", text)), [[FLOATS]])
