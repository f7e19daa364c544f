"""Tables as people save them give the clean table's cells, or a message that names the cause."""

import csv
import datetime
import json
from pathlib import Path

import openpyxl
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adjudge import RequestError
from adjudge.tables import Hints, RowRequests, TableError, open_table, read_questions
from tests.conftest import QUESTIONS

CLEAN = 'id,text\n007,"Café, 5 €; late"\n1.50,"two\nlines"\n+44,"say ""NA"""\n'
CELLS = [["007", "Café, 5 €; late"], ["1.50", "two\nlines"], ["+44", 'say "NA"']]
RECORDS = [{"id": number, "text": text} for number, text in CELLS]


def saved(folder, content, name="table.csv"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def cells(table):
    return [[row.cells.get(column) for column in table.columns] for row in table]


def separated(separator):
    return CLEAN.replace("id,", f"id{separator}").replace(',"', f'{separator}"')


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


SAVED = {
    "clean": CLEAN,
    "semicolons": separated(";"),
    "tabs": separated("\t"),
    "bars": separated("|"),
    "spaces after commas": separated(", "),
    "declared separator": "sep=;\n" + separated(";"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": separated("\t").encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "title": "Tickets\n\n" + CLEAN,
    "padded title": "Tickets,\n,\n" + CLEAN,
    "title with a comma": "Tickets, March\n" + separated(";"),
    "comments": "# Exported today\n# By the shop\n" + CLEAN,
    "empty rows": "\n" + CLEAN.replace("\n1.50", "\n\n,\n  \n1.50") + ",\n\n",
    "trailing separator": CLEAN.replace("text\n", "text,\n").replace('"\n', '",\n'),
    "spaces around names": CLEAN.replace("id,text", "id ,text "),
}


@pytest.mark.parametrize("named", [(), ("TEXT",)])
@pytest.mark.parametrize("form", SAVED)
def test_a_saved_csv_reads_as_the_clean_one(tmp_path, form, named):
    table = open_table(saved(tmp_path, SAVED[form]), Hints(columns=named))
    assert (table.columns, cells(table), len(table)) == (["id", "text"], CELLS, 3)


def test_a_code_page_must_be_named(tmp_path):
    path = saved(tmp_path, CLEAN.encode("cp1252"))
    with pytest.raises(TableError, match=r"near .*Caf\\xe9.*--encoding windows-1252"):
        open_table(path)
    assert cells(open_table(path, Hints(encoding="windows-1252"))) == CELLS
    with pytest.raises(TableError, match="not a known text encoding"):
        open_table(path, Hints(encoding="klingon"))


@given(
    st.lists(st.tuples(st.text("0123456789.", min_size=1), st.text(' ab,;|"\t\n=é')), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_cells_come_back_as_written(tmp_path_factory, rows, separator, encoding):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("id", "text"), *rows])
    assert cells(open_table(path, Hints(columns=["text"]))) == list(map(list, rows))


@pytest.mark.parametrize(
    ("content", "hints", "columns", "rows"),
    [
        ('text\nHello, you\nBye\n"a, b"\n', {}, ["text"], [["Hello, you"], ["Bye"], ["a, b"]]),
        ("text\nHello, you\nBye, now\n", {"columns": ["text"]}, ["text"], [["Hello, you"], ["Bye, now"]]),
        ("Report\n\ntext\nHello\n", {"columns": ["text"]}, ["text"], [["Hello"]]),
        (",text\n0,Hello\n", {}, ["column1", "text"], [["0", "Hello"]]),
        ("text,\nHello,1\nBye,2\n", {}, ["text", "column2"], [["Hello", "1"], ["Bye", "2"]]),
        ("id,text,note\n1,Hello\n2,Bye\n", {}, ["id", "text", "note"], [["1", "Hello", ""], ["2", "Bye", ""]]),
        ("Who,What\nid,text\n1,Hello\n", {"columns": ["text"]}, ["id", "text"], [["1", "Hello"]]),
        (
            '1\t"Big" is good\n2\t"no\n',
            {"header": False},
            ["column1", "column2"],
            [["1", '"Big" is good'], ["2", '"no']],
        ),
        ("a:b\n1:x,y\n", {"separator": ":"}, ["a", "b"], [["1", "x,y"]]),
    ],
)
def test_less_usual_layouts(tmp_path, content, hints, columns, rows):
    table = open_table(saved(tmp_path, content), Hints(**hints))
    assert (table.columns, cells(table)) == (columns, rows)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "is empty"),
        ("t.csv", "id,text\n", "has no rows"),
        ("t.csv", "text,text\na,b\n", "header repeats 'text'"),
        ("t.csv", 'id,text\n1,"open\n2,b\n', "line 2: a quotation mark is not closed"),
        ("t.csv", "1,Hello\n2,Bye\n", "may be the header or data"),
        ("t.txt", "I was charged twice for this\nBye\n", "may be the header or data"),
        ("t.csv", "Report\n\ntext\nHello\n", "may be the header or a title"),
        ("t.json", '[{"text": "a"},]', "not valid JSON"),
        ("t.json", "[]", "has no rows"),
        ("t.json", '{"train": ["a"], "test": ["b"]}', "--sheet from 'train', 'test'"),
        pytest.param("t.json", "[" * 100_000, "nested more than", id="deep"),
        ("t.jsonl", "hello\n", "no readable rows: the row is not valid JSON"),
        ("t.xlsx", "id,text", "not an Excel workbook"),
        ("t.parquet", "id,text", "not Parquet"),
        ("t.xls", "", "save it as one of .csv"),
    ],
)
def test_an_unreadable_file_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(TableError, match=message):
        open_table(saved(tmp_path, content, name))


def test_a_slipped_row_is_marked_and_keeps_its_text(tmp_path):
    table = open_table(saved(tmp_path, 'id,text\n1,"a\nb"\n2,Hello, you\n3,c\n'))
    [row] = [row for row in table if row.problem]
    assert (row.place, row.cells["text"], len(table)) == ("line 4", "Hello", 3)
    assert "' you'" in row.problem


def test_excel_cells_are_as_typed(tmp_path):
    typed = [
        (7, "000", "007"),
        (12345678, r"000\-00\-0000", "012-34-5678"),
        (0.00001, "General", "0.00001"),
        (1.5, "0.00", "1.50"),
        (1.2345, "0.00", "1.2345"),
        (0.1 + 0.2, "General", "0.3"),
        (0.07, "0%", "7%"),
        (-12, "General", "-12"),
        (True, "General", "TRUE"),
        (datetime.datetime(2024, 3, 1), "yyyy-mm-dd", "2024-03-01"),
        ("one_x000D_\ntwo", "@", "one\ntwo"),
    ]
    book = openpyxl.Workbook()
    book.active["B2"], book.active["B4"], book.active["C4"] = "A title", "value", "text"
    for number, (value, form, _) in enumerate(typed, 5):
        book.active.cell(number, 2, value).number_format = form
        book.active.cell(number, 3, "words")
    book.save(tmp_path / "t.xlsx")
    table = open_table(tmp_path / "t.xlsx")
    assert (table.columns, cells(table)) == (["value", "text"], [[text, "words"] for *_, text in typed])


def test_the_sheet_is_found_or_asked_for(tmp_path):
    data = [["id", "text"], *CELLS]
    path = workbook(tmp_path / "one.xlsx", Notes=[["Exported today"]], Data=data, Empty=[])
    assert cells(open_table(path)) == cells(open_table(path, Hints(columns=["text"]))) == CELLS
    path = workbook(tmp_path / "two.xlsx", March=data[:2], April=data)
    with pytest.raises(TableError, match="--sheet from 'March', 'April'"):
        open_table(path, Hints(columns=["text"]))
    assert cells(open_table(path, Hints(sheet="april"))) == CELLS


@pytest.mark.parametrize("name", ["t.json", "t.jsonl"])
@pytest.mark.parametrize(
    "content",
    [
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2).encode("utf-16"),
        json.dumps({"count": 3, "data": RECORDS}, indent=1).encode("utf-8-sig"),
        "\r\n\r\n".join(map(json.dumps, RECORDS)),
    ],
    ids=["array", "UTF-16", "wrapped", "lines"],
)
def test_json_layouts(tmp_path, name, content):
    assert [row.cells for row in open_table(saved(tmp_path, content, name))] == RECORDS


def test_json_objects_of_rows_and_of_arrays(tmp_path):
    keyed = saved(tmp_path, '{"007": {"text": ["a", 1.5]}, "8": {"n": 123456789012345678901234}}', "k.json")
    assert cells(open_table(keyed)) == [["007", ["a", 1.5], None], ["8", None, 123456789012345678901234]]
    splits = saved(tmp_path, '{"train": [["a", "x"]], "test": [["b", "y"]]}', "s.json")
    assert [row.cells for row in open_table(splits, Hints(sheet="test"))] == [{"column1": "b", "column2": "y"}]


def test_a_bad_json_row_spoils_only_itself(tmp_path):
    bad = ['{"text": "a", "text": "b"}', '{"text": "\\ud800"}', '{"text": ' + "[" * 200 + "]" * 200 + "}"]
    lines = saved(tmp_path, "\n".join(["{oops", *bad, '"fine"']), "t.jsonl")
    problems = [row.problem or "none" for row in open_table(lines)]
    assert all(map(str.__contains__, problems, ["not valid JSON", "repeated", "surrogate", "nested", "none"]))
    assert len(problems) == 5
    array = saved(tmp_path, f'[{bad[0]}, "fine"]', "t.json")
    assert [row.problem for row in open_table(array)] == ["the key 'text' is repeated", None]


def test_frames_parquet_and_iterables(tmp_path):
    records = [*RECORDS, {"id": None, "text": None}]
    pl.DataFrame(records).write_parquet(tmp_path / "t.parquet")
    for source in (tmp_path / "t.parquet", pd.DataFrame(records), pl.DataFrame(records), records, iter(records)):
        table = open_table(source)
        assert [row.cells for row in table] == [row.cells for row in table] == records
    assert cells(open_table(pd.DataFrame({"mixed": ["a", 1, float("nan")]}))) == [["a"], [1], [None]]
    assert [row.cells for row in open_table(text for text in "ab")] == [{"text": "a"}, {"text": "b"}]


def states(source, **arguments):
    table = open_table(source)
    ask = RowRequests(table, read_questions(QUESTIONS), **arguments)
    return [ask(row).state for row in table]


def test_the_state_is_the_only_worded_column_or_the_named_ones():
    rows = [{"Id": "007", "Text": "Hello", "label": "spam"}]
    assert states(RECORDS) == [text for _, text in CELLS]
    assert states(rows, hidden=["label"]) == states(rows, state=["text"]) == ["Hello"]
    assert states(rows, state=["text", "id"]) == [{"text": "Hello", "id": "007"}]
    assert states([{"n": 1.5}, {"n": datetime.date(2024, 3, 1)}, {"n": ["a"]}]) == ["1.5", "2024-03-01", ["a"]]
    with pytest.raises(TableError, match=r"--state.*'Id', 'Text', 'label'"):
        states(rows)
    with pytest.raises(TableError, match=r"--state.*'id'"):
        states([{"id": "007"}])
    with pytest.raises(TableError, match="no column 'body'; it has 'Id'"):
        states(rows, state=["body"])
    with pytest.raises(TableError, match="hidden"):
        states(rows, state=["Label"], hidden=["label"])
    with pytest.raises(RequestError, match="nothing to read in 'text'"):
        states(["Hello", " "])


def test_images_are_relative_to_the_table(tmp_path):
    table = open_table(saved(tmp_path, "photo,n\nshots/a.png,1\n"))
    request = RowRequests(table, read_questions(QUESTIONS), images=["Photo"])(next(iter(table)))
    assert (request.state, request.images) == ("", [tmp_path / "shots" / "a.png"])


def test_yaml_keeps_names_as_typed(tmp_path):
    text = """
    010:
      type: choice
      instructions: no
      criteria: {yes: , no: off, 007: ~, 1.50: 12:30, null: x}
    stars: {type: score, criteria: &scale [1, 2, 03]}
    again: {type: score, criteria: *scale}
    side: {type: noul, criteria: {true: on}}
    """
    questions = read_questions(saved(tmp_path, text.encode("utf-16"), "q.YML"))
    assert questions["010"].instructions == "no"
    assert questions["010"].criteria == {"yes": None, "no": "off", "007": None, "1.50": "12:30", "null": "x"}
    assert questions["stars"].criteria == questions["again"].criteria == ["1", "2", "03"]
    assert questions["side"].criteria.true == "on"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.yaml", "a: {type: choice, criteria: {x: , x: }}", "line 1, is not valid YAML: the key 'x' is repeated"),
        ("q.yaml", "a:\n  type: noul\n  instructions: Say: yes", "line 3, is not valid YAML"),
        ("q.yaml", "a: &loop [*loop]", "nested"),
        ("q.yaml", "", "questions: Input should be an object"),
        ("q.json", '{"a": {"type": "choice"}}', "q.json: questions.a.criteria"),
        ("q.json", "{", "not valid JSON"),
    ],
)
def test_bad_questions_name_the_cause(tmp_path, name, content, message):
    with pytest.raises(RequestError, match=message):
        read_questions(saved(tmp_path, content, name))


def test_the_questions_of_a_request_file_are_taken():
    assert list(read_questions(Path(__file__).parents[1] / "examples" / "support.json")) == ["team", "happy"]


@pytest.mark.parametrize(
    ("file", "hints", "rows", "column"),
    [
        ("banking77/test.csv", {}, 3080, "category"),
        ("pubmedqa/ori_pqal.test500.json", {}, 500, "CONTEXTS"),
        ("clinc150/data_small.json", {"sheet": "test"}, 4500, "column2"),
        ("vader/amazonReviewSnippets_GroundTruth.txt", {"header": False}, 3708, "column3"),
    ],
)
def test_public_data_sets_read_whole(shared, file, hints, rows, column):
    table = open_table(shared / "labelled" / file, Hints(**hints))
    assert len(table) == sum(bool(row.cells[column]) and not row.problem for row in table) == rows


def test_what_would_silently_lose_rows_or_cells_is_refused(tmp_path):
    with pytest.raises(TableError, match="line 2: a quotation mark opens a cell that holds whole rows"):
        open_table(saved(tmp_path, 'id\ttext\n1\t"Great\n2\tfine\n3\tit is 15"\n4\tok\n', "t.tsv"))
    with pytest.raises(TableError, match="holds 'text' as one array"):
        open_table(saved(tmp_path, '{"text": ["a", "b"], "id": [1, 2]}', "t.json"), Hints(columns=["text"]))
    with pytest.raises(TableError, match="the formula in B2 has no result"):
        open_table(workbook(tmp_path / "t.xlsx", Data=[["id", "text"], ["a", "=A2"]]))
    assert len(open_table(saved(tmp_path, json.dumps({"state": "draft", "rows": RECORDS}), "s.json"))) == 3
