import pytest

from circlet import InputError
from circlet.io.labels import align_labels
from circlet.io.readers.label_file import parse_labels


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "cat\ndog, hound\n5 euros\n"),
        ("a.txt", "\ufeffcat \r\ndog, hound\r\n5 euros\r\n\r\n"),
        ("a.txt", "cat\n\ndog, hound\n\n5 euros"),
        ("a.txt", "0  cat\n1: dog, hound\n2\t5 euros\n"),
        ("a.csv", 'index,mid,display_name\n0,/m/1,cat\n1,/m/2,"dog, hound"\n2,/m/3,5 euros\n'),
        ("a.csv", "Animals\nname;id;checked\n5 euros;2;y\ncat;0;y\ndog, hound;1;y\n"),
        ("a.csv", ',0\n0,cat\n1,"dog, hound"\n2,5 euros\n'),
        ("a.csv", 'label\ncat\n"dog, hound"\n5 euros\n'),
        ("a.json", '["cat", "dog, hound", "5 euros"]'),
        ("a.json", '{"2": "5 euros", "0": "cat", "1": ["n02", "dog, hound"]}'),
        ("a.json", '{"5 euros": 2, "cat": 0, "dog, hound": 1}'),
    ],
)
def test_label_file_formats_parse_to_same_labels(name, text):
    assert align_labels(parse_labels(text.encode(), name), 3) == ("cat", "dog, hound", "5 euros")


def test_leading_numbers_are_indices_only_if_they_start_at_zero():
    assert parse_labels(b"0 person\n2 car", "a.txt") == ("person", "", "car")
    assert parse_labels(b"1 euro\n2 euros", "a.txt") == ("1 euro", "2 euros")


def test_label_count_mismatch_suggests_background():
    with pytest.raises(InputError, match=r"2 labels.*3 classes.*background"):
        align_labels(("cat", "dog"), 3)
