"""Listing a file's columns before there is a model."""

import pytest

import gradwire as gw


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("x,y\n1,2\n2,4\n3,6\n", ["x", "y"]),
        ("x;y\n1,0;2,0\n2,0;4,0\n3,0;6,0\n", ["x", "y"]),
        ("A run, with notes, and more\nDate: 3 May\n\nx\ty\n(s)\t(mV)\n1\t2\n2\t4\n3\t6\n", ["x", "y"]),
        ("x (nm)  y\n1  2\n2  4\n3  6\n", ["`x (nm)`", "y"]),
        ('"","x","y"\n"1",1,2\n"2",2,4\n"3",3,6\n', ["`1`", "x", "y"]),
        ("5,10\n2,4\n3,6\n", ["`1`", "`2`"]),
        ("who,pi,pi,y\nAda,0,1,2\nBob,0,2,4\nCy,0,3,6\n", ["who", "`2`", "`3`", "y"]),
        ("t,450\n1,2\n2,4\n3,6\n", ["t", "`450`"]),
        ("x,y\n1,2\n2,4\n3,6\n--- end ---\n", ["x", "y"]),
    ],
)
def test_a_fit_reads_the_columns_that_a_preview_names(client, text, names):
    preview = client.preview(text)
    assert ([column.name for column in preview.columns], preview.rows) == (names, 3)
    assert [column.is_numeric for column in preview.columns] == [name != "who" for name in names]
    fit = client.fit(f"{names[-1]} ~ a * {names[-2]}", text, {"a": 1})
    assert (fit.parameters["a"], fit.rows) == (pytest.approx(2), 3)


def test_a_file_without_numbers_is_refused(client):
    with pytest.raises(gw.GraphError, match="no table with numbers"):
        client.preview("Dear Ada,\nhow are you?\n")


def test_a_stray_quote_is_named(client):
    with pytest.raises(gw.GraphError, match="row 3 has a stray or unclosed quote"):
        client.preview('x,y,note\n1,2,a\n2,4,"5 in\n3,6,b\n')
