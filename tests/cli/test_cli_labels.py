"""Label files as people save them."""

import pytest

from qnn.cli.labels import read_labels

NAMES = {0: "tabby, tabby cat", 1: "café", 2: "30 km/h"}


def labels(tmp_path, name, content, classes=3):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_labels(tmp_path / name, classes)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "tabby, tabby cat\ncafé\n30 km/h"),
        ("a.txt", "tabby,\xa0tabby cat\ncafé\n30\xa0km/h"),
        ("a.names", "\ufefftabby, tabby cat \r\n\r\ncafé\r\n30 km/h\r\n\r\n"),
        ("a.txt", "0  tabby, tabby cat\n1  café\n2  30 km/h\n"),
        ("a.txt", "2: 30 km/h\n0:tabby, tabby cat\n1\tcafé\n"),
        ("a.txt", "{0: 'tabby, tabby cat',\n 1: 'café',\n 2: \"30 km/h\"}\n"),
        ("a.csv", '"tabby, tabby cat"\ncafé\n30 km/h\n'),
        ("a.csv", 'id,name\n"0","tabby, tabby cat"\n1,café\n2,30 km/h\n,\n'),
        ("a.csv", "Classes;\n;\nid;name\n0;tabby, tabby cat\n1;café\n2;30 km/h\n"),
        ("a.csv", 'name,id\ncafé,1\n"tabby,\ntabby cat",0\n30 km/h,2\n'),
        ("a.csv", '0,,"tabby, tabby cat",\n1,,café,\n2,,30 km/h,\n'),
        ("a.csv", ";tabby, tabby cat;\n;café;\n;30 km/h;\n"),
        ("a.txt", ",0,tabby, tabby cat,\n,1,café,\n,2,30 km/h,\n"),
        ("a.csv", 'id,name\n2.0,30 km/h\n0.0,"tabby, tabby cat"\n1.00,café\n'),
        ("a.csv", "café;1,0\ntabby, tabby cat;0,0\n30 km/h;2,0\n"),
        ("a.txt", "1.0 café\n0.0 tabby, tabby cat\n2.0 30 km/h\n"),
        ("a.csv", ',id,mid,Display name\n0,0,x,"tabby, tabby cat"\n1,1,y,café\n2,2,z,30 km/h\n'),
        ("a.json", '{"café": 1.0, "30 km/h": 2.0, "tabby, tabby cat": 0.0}'),
        ("a.tsv", "0\ttabby, tabby cat\n1\tcafé\n2\t30 km/h\n"),
        ("a.json", '\ufeff["tabby, tabby cat", "caf\\u00e9", "30 km/h"]'),
        ("a.json", '{"2": ["30", "km/h"], "1": "café", "0": "tabby, tabby cat"}'),
        ("a.json", '{"café": 1, "30 km/h": 2, "tabby, tabby cat": 0}'),
        (
            "a.json",
            '{"x": null, "id2label": {"0": "tabby, tabby cat", "1": "café", "2": "30 km/h"}}',
        ),
    ],
)
def test_forms_of_one_list(tmp_path, name, content):
    assert labels(tmp_path, name, content) == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ["0", "1"],
        ["1", "0"],
        ["20 km/h", "30 km/h"],
        ["0 degrees", "180 degrees"],
        ["[PAD]", "[UNK]"],
    ],
)
def test_names_that_look_like_something_else(tmp_path, names):
    assert labels(tmp_path, "a.txt", "\n".join(names), 2) == dict(enumerate(names))


def test_numbered_labels_may_have_gaps(tmp_path):
    assert labels(tmp_path, "a.txt", "0 person\n2 car\n") == {0: "person", 2: "car"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "cat\ndog\n", "has 2 labels, but the model has 3: if class 0 is the background"),
        ("a.txt", "0 cat\n1 dog\n", "has 2 labels, but the model has 3"),
        ("a.csv", "name\na\nb\nc\n", "if the first line is a header"),
        ("a.csv", "id,name\n0,\n1,\n", "its column of names is empty"),
        ("a.csv", ",id,name\n0,1,a\n1,0,b\n2,2,c\n", "several columns of class numbers"),
        ("a.txt", "", "has 0 labels"),
        ("a.txt", "0 a\n3 b\n", "names class 3, but the model has 0 to 2"),
        ("a.txt", "a\nb\ncafé".encode("utf-16"), "save it as UTF-8"),
        ("a.json", '["a", "b",', "cannot be parsed"),
        ("a.json", '{"layers": [1]}', "must hold a list of names"),
    ],
)
def test_a_file_that_would_mislabel_is_refused(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        labels(tmp_path, name, content)
