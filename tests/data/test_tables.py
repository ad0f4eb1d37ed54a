"""Tables as people save them, from the file to the predictions."""

import csv
import datetime
import json
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import backprop_baseline.cli
from es import InputError
from es.cli import main
from es.data.settings import DataSettings
from es.data.tables import features, sheets
from es.data.tables.parsing import parse_numbers, read_columns
from tests.processes import python

HEADER = ["id", "Größe", "income", "city", "joined", "outcome"]


def make_rows(count=40):
    random = np.random.default_rng(0)
    rows = []
    for number in range(count):
        height, city = round(random.normal(170, 10), 1), str(random.choice(["Köln", "New York, NY", "Oslo"]))
        day = datetime.date(2021, 1, 1) + datetime.timedelta(int(random.integers(900)))
        income = None if number % 9 == 3 else round(random.normal(45_000, 40_000), 2)
        rows.append([number, height, income, city, day, "=tall" if height > 170 else "short"])
    return rows


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name="t.csv", rows=None, header=HEADER, separator=",", encoding="utf-8", above="", spell=lambda cell: cell):
    with Path(name).open("w", encoding=encoding, newline="") as file:
        file.write(above)
        csv.writer(file, delimiter=separator).writerows([header, *(map(spell, row) for row in rows or make_rows())])
    return name


def read(name, label="outcome", kind=None, ignore=(), **notation):
    return features.read(DataSettings(task=name, label=label, kind=kind, ignore=ignore, **notation))


def contents(examples):
    return examples.inputs(np.arange(len(examples.y))).tolist(), examples.y.tolist(), examples.checksum


def german(cell):
    if isinstance(cell, float):
        return f"{cell:,.2f}".translate(str.maketrans(",.", ".,"))
    return cell.strftime("%d.%m.%Y") if isinstance(cell, datetime.date) else cell


def american(cell):
    if isinstance(cell, float):
        return f"${cell:,.2f}" if cell >= 0 else f"(${-cell:,.2f})"
    return "N/A" if cell is None else cell.strftime("%m/%d/%y") if isinstance(cell, datetime.date) else cell


def workbook():
    book = openpyxl.Workbook()
    book.active.append(["Notes on the outcome"])
    sheet = book.create_sheet()
    for row in [["A title"], [], HEADER, *make_rows()]:
        sheet.append(row)
    for cell in sheet["F"]:
        cell.data_type = "s"
    book.save("t.xlsx")
    return "t.xlsx"


def parquet():
    columns = dict(zip(HEADER, zip(*make_rows(), strict=True), strict=True))
    pyarrow.parquet.write_table(pa.table(columns), "t.parquet")
    return "t.parquet"


SAVED = {
    "german": lambda: save(separator=";", encoding="cp1252", spell=german, above="sep=;\n"),
    "american": lambda: save(spell=american, encoding="utf-8-sig"),
    "utf-16": lambda: save("t.tsv", separator="\t", encoding="utf-16"),
    "title": lambda: save(above='"Outcome, by city"\n\nmade on Monday\n', header=[name.upper() for name in HEADER]),
    "untidy": lambda: save(
        rows=[*make_rows()[:9], [], [" "], [""] * 6, HEADER, *make_rows()[9:], ["a note", "", "", "", "", ""]],
        spell=lambda cell: " Oslo " if cell == "Oslo" else cell,
    ),
    "a slip": lambda: save(rows=[[*row[:5], row[5] if row[0] else f"{row[5].upper()}."] for row in make_rows()]),
    "last separator": lambda: save(rows=[[*row, ""] for row in make_rows()]),
    "workbook": workbook,
    "parquet": parquet,
}


@pytest.mark.parametrize("form", SAVED)
def test_any_form_gives_the_clean_files_examples(form):
    assert contents(read(SAVED[form]())) == contents(read(save("clean.csv")))


def test_the_inputs_are_what_the_manual_says():
    rows = make_rows()
    examples = read(save())
    x = examples.inputs(np.arange(40))
    train = examples.splits["train"]
    heights = np.array([row[1] for row in rows])
    assert x.shape == (40, 3 + 1 + 3 + 4)  # quantities, a gap, cities, and two cycles
    np.testing.assert_allclose(x[:, 0], (heights - heights[train].mean()) / heights[train].std(), atol=1e-5)
    assert (x[3, 1], x[:, 3].tolist()) == (0, [row[2] is None for row in rows])
    assert x[:, 4:7].argmax(1).tolist() == [["Köln", "New York, NY", "Oslo"].index(row[3]) for row in rows]
    np.testing.assert_allclose(x[:, 8], [np.sin(2 * np.pi * (row[4].weekday() - 3) / 7) for row in rows], atol=2e-3)
    assert "columns that are not used: id" in examples.notes
    assert read("t.csv", ignore=["CITY", "joined"]).recipe.shape == [3]


def test_a_column_is_judged_by_all_its_rows():
    count = 6000
    rows = [
        [n % 7, "" if n < 5900 else "xy"[n % 2], n % 50 if n < 5900 else f"{n},5", 1.7e9 + n / 2, n % 2]
        for n in range(count)
    ]
    examples = read(save(rows=rows, header=["a", "late", "b", "stamp", "y"]), "y")
    x = examples.inputs(np.arange(count))
    assert len(set(x[:, 2].tolist())) == count  # float32 alone would round these to multiples of 128
    assert examples.notes[:2] == ["numbers: a, b, stamp", "categories: late"]


@pytest.mark.parametrize(
    ("column", "late"), [(1, "007"), (1, "2.5"), (1, 2**40), (2, "$1,000.50"), (2, "NA"), (3, "two\nlines")]
)
def test_blocks_give_what_one_block_gives(monkeypatch, column, late):
    rows = [[n % 2, n % 17, f"{n / 8:.4f}", "ab"[n % 3 % 2]] for n in range(600)]
    rows[500][column] = late
    save(rows=[*rows[:300], [], [*"yabc"], *rows[300:]], header=[*"yabc"])
    whole = read("t.csv", "y")
    monkeypatch.setattr(sheets, "_BLOCK_CHARACTERS", 256)
    monkeypatch.setattr(sheets, "_BLOCK_CELLS", 400)
    assert contents(read("t.csv", "y")) == contents(whole)
    with Path("t.csv").open("a") as file:
        file.write("1,2\n")
    with pytest.raises(InputError, match="row 604 has 2 cells"):
        read("t.csv", "y")


@pytest.mark.parametrize(("scale", "shift"), [(1e-50, 0), (1, 1e9)])
def test_numbers_that_float32_would_merge_are_told_apart(scale, shift):
    examples = read(table(size=np.sin(np.arange(40)) * scale + shift))
    assert len(set(examples.inputs(np.arange(40))[:, 1].tolist())) == 40


@pytest.mark.parametrize("first", [0, 1, 0.5])
def test_numbers_that_outgrow_float32_after_the_first_block_are_told_apart(monkeypatch, first):
    monkeypatch.setattr(sheets, "_BLOCK_CHARACTERS", 256)
    table(size=[first] * 100 + [2**24 + n % 4 for n in range(100)])
    (_, size, _), _ = read_columns(sheets.open_sheet(Path("t.csv"), ["size"], None), [], None)
    assert size.quantities()[99:104].tolist() == [first, 2**24, 2**24 + 1, 2**24 + 2, 2**24 + 3]


@pytest.mark.parametrize("start", [10**9, 2**62])
def test_large_ids_that_lie_close_together_are_known(start):
    ids = [start + 3 * n + n % 2 * 3 * 10**7 for n in range(60)]
    assert feature(read(table(id=ids)), "id") is None


def test_a_single_whole_number_is_read_in_training_and_in_predictions():
    examples = read(table(size=[5] + [""] * 39))
    assert predicted_inputs(examples, "noise,size\n0.5,5\n").shape == (1, 3)


def test_the_odd_cell_is_named_and_not_the_usual_one():
    with pytest.raises(InputError, match=r"row 39 has '1\.5'"):
        read(table(size=["1,5"] * 37 + ["1.5", "2.5", "3.5"]))


def test_the_floats_of_a_parquet_file_are_numbers_whatever_they_begin_with():
    def with_sizes(sizes):
        columns = {"size": sizes, "outcome": [0, 1] * (len(sizes) // 2)}
        pyarrow.parquet.write_table(pa.table(columns), "t.parquet")
        return read("t.parquet")

    assert 1.125 < feature(with_sizes([None] * 2**14 + [1.125, 2.375] * 20), "size")["mean"] < 2.375
    with pytest.raises(InputError, match="row 1 has 'inf' for 'size'"):
        with_sizes([np.inf] + [1.125] * 39)


@pytest.mark.parametrize(
    ("cells", "notation"), [(["1.250", "2.500"], "point"), (["1.2.2024", "3.4.2024"], "day-first")]
)
def test_the_usual_notation_is_assumed_where_no_cell_shows_it(cells, notation):
    assert feature(read(table(size=cells * 20)), "size")["notation"] == notation


def test_one_cell_among_many_shows_the_notation():
    sizes = np.random.default_rng(0).choice(10**6, 9000).tolist()
    assert feature(read(table(size=[*sizes, "2,5", 1])), "size")["notation"] == "comma"


def test_too_many_cells_are_refused_before_any_is_read(monkeypatch):
    Path("wide.csv").write_text(",".join(map(str, range(4096))) + "\n" * (2**19 + 2))
    with pytest.raises(InputError, match="524,289 rows of 4,096 cells, over the limit of 2,147,483,648"):
        sheets.open_sheet(Path("wide.csv"), ["0"], None)
    monkeypatch.setattr(sheets, "_MAX_CELLS", 239)
    with pytest.raises(InputError, match="40 rows of 6 cells"):
        sheets.open_sheet(Path(parquet()), ["outcome"], None)
    with pytest.raises(InputError, match="40 rows of 6 cells"):
        read(workbook())


def table(y=None, name="t.csv", separator=",", **columns):
    """With a column of noise, and unless they are given, labels that take turns."""
    count = len(y or next(iter(columns.values())))
    noise = np.random.default_rng(0).normal(size=count).round(4)
    columns = {"noise": noise, **columns, "outcome": y or ["yes", "no"] * (count // 2)}
    return save(name, list(zip(*columns.values(), strict=True)), list(columns), separator)


def feature(examples, name):
    return next((one for one in examples.recipe.table["features"] if one["name"] == name), None)


def test_equal_rows_stay_in_one_split_whatever_their_ids():
    random = np.random.default_rng(0)
    rows = [[*random.normal(size=2).round(4), "ab"[n % 2], random.integers(2)] for n in range(100)] * 5
    splits = read(save(rows=[[n, *row] for n, row in enumerate(rows)], header=[*"nabcy"]), "y").splits
    assert [len(set(part % 100)) for part in splits.values()] == [70, 10, 20]


@pytest.mark.parametrize(
    ("values", "is_used"),
    [
        (np.arange(1001, 1101), False),
        (np.arange(100)[::-1] ** 2, False),
        (np.random.default_rng(0).permutation(100) * 10, False),
        (np.random.default_rng(0).choice(10**6, 100), True),
        (np.arange(100) // 3, True),
        (np.arange(100) / 4, True),
    ],
)
def test_a_counter_is_known_by_its_values(values, is_used):
    assert bool(feature(read(table(["no"] * 50 + ["yes"] * 50, Kunde=values)), "Kunde")) == is_used


def test_a_counter_is_known_though_its_rows_are_copied():
    rows = [[n, round(np.sin(n), 4), n // 50] for n in range(100) for _ in range(5)]
    assert read(save(rows=rows, header=["n", "a", "y"]), "y").notes[0] == "numbers: a"


def test_a_counter_is_used_if_there_is_nothing_else():
    assert feature(read(save(rows=[[n, n / 3] for n in range(40)], header=["x", "y"]), "y"), "x")


@pytest.mark.parametrize("separator", "\t,")
@pytest.mark.parametrize("place", [1, 2])
@pytest.mark.parametrize("later", ["ok", '"Great', '"Quoted"'])
def test_an_open_quote_is_refused_by_its_row(separator, place, later):
    rows = [[str(n), "ok", "ok"] for n in range(200)]
    rows[20][place], rows[90][place] = '"Fine so far', later
    Path("t.csv").write_text("".join(separator.join(row) + "\n" for row in [["y", "a", "b"], *rows]))
    with pytest.raises(InputError, match="row 22 opens a quote"):
        read("t.csv", "y")


def test_a_quoted_line_end_is_kept_wherever_a_block_ends(monkeypatch):
    rows = [[n % 2, n % 7, "two\nlines" if n >= 38 else "one"] for n in range(60)]
    whole = contents(read(save(rows=rows, header=[*"yab"]), "y"))
    for size in range(300, 330, 3):
        monkeypatch.setattr(sheets, "_BLOCK_CHARACTERS", size)
        assert contents(read("t.csv", "y")) == whole


def test_quoted_line_ends_are_kept():
    examples = read(table(**{"a\nnote": ["one,\ntwo", '5" nail'] * 20}))
    assert (len(examples.y), feature(examples, "a\nnote")["categories"]) == (40, ['5" nail', "one,\ntwo"])


def test_a_row_that_holds_the_labels_name_is_not_the_header():
    rows = [[n, n % 5, n % 7, ["spam", "ham"][n % 2]] for n in range(40)]
    examples = read(save(rows=rows, header=["", "links", "length", "spam"], above="spam,,,\n"), "spam")
    assert (len(examples.y), examples.notes[0]) == (40, "numbers: links, length")


@pytest.mark.parametrize(
    ("labels", "kind", "classes"),
    [
        (["EU", "NA", "AS"], None, ["AS", "EU", "NA"]),
        (["None", "null", "-"], None, ["-", "None", "null"]),
        (["345.1", "345.10", "03.9"], "classes", ["03.9", "345.1", "345.10"]),
        (["AA", "Aa", "aa"], None, ["AA", "Aa", "aa"]),
        (["10.0", "+2", "NA"], None, ["+2", "10.0"]),
        (["10", "2", "NA"], "classes", ["2", "10"]),
    ],
)
def test_labels_are_kept_as_written(labels, kind, classes):
    examples = read(table(labels * 20), kind=kind)
    assert examples.recipe.classes == classes
    assert [classes[number] for number in examples.y] == [label for label in labels * 20 if label in classes]


@pytest.mark.parametrize(
    "values",
    [
        ["AA", "Aa", "aa", "NA"],
        [f"{n * 997:05}" for n in range(1, 21)],
        [*map(str, range(113803, 113818)), "A/5 21171", "PC 17599"],
        ["1.0.10", "2.0.11", "1.5-10"],
    ],
    ids=["genes", "postcodes", "tickets", "versions"],
)
def test_codes_are_categories_as_written(values):
    assert set(feature(read(table(code=values * 4)), "code")["categories"]) == set(values)


@pytest.mark.parametrize(("text", "value"), [("$(400.00)", -400), ("($400.00)", -400), ("-$4", -4), ("(5%)", -0.05)])
def test_debits_are_negative(text, value):
    assert parse_numbers(pa.array([text]), "point").tolist() == [value]


@pytest.mark.parametrize(("values", "count"), [(25 + np.arange(214), 442), (18 + np.arange(49), 500)])
def test_many_whole_numbers_are_a_regression(values, count):
    y = np.resize(values, count).tolist()
    assert read(table(y)).y[:, 0].tolist() == y


def predicted_inputs(examples, text, **notation):
    Path("new.csv").write_text(text)
    (inputs,) = features.inputs(Path("new.csv"), examples.recipe.table, DataSettings(**notation), print)
    return inputs.x


def test_two_digit_years_lie_together_in_training_and_after():
    examples = read(table(born=[f"03/15/{year}" for year in range(50, 100)]))
    assert 1970 + feature(examples, "born")["mean"] / 365.25 == pytest.approx(1975, abs=5)
    short, full = predicted_inputs(examples, "noise,born\n0,03/04/01\n0,2001-03-04\n")
    assert short.tolist() == full.tolist()


@pytest.mark.parametrize(
    ("sizes", "given"), [([f"{n % 9 + 1}.000" for n in range(40)], "comma"), (["1.000,5", "9.000"] * 20, None)]
)
def test_new_rows_are_read_in_the_notation_of_training(sizes, given):
    examples = read(table(size=sizes), decimal=given, ignore=["noise"] * bool(given))
    size = feature(examples, "size")
    x = predicted_inputs(examples, "noise,size\n0.5,8.000\n")
    assert x[0, -1] * size["deviation"] + size["mean"] == pytest.approx(8000)


def test_one_new_column_does_not_stand_for_two():
    examples = read(table(Noise=np.arange(40) % 7))
    with pytest.raises(InputError, match="has one column for noise, Noise"):
        predicted_inputs(examples, "noise\n0.5\n")


def test_like_sheets_are_refused_unless_they_are_hidden():
    book = openpyxl.load_workbook(workbook())
    copy = book.copy_worksheet(book.worksheets[1])
    book.save("t.xlsx")
    with pytest.raises(InputError, match="on the sheets Sheet1, Sheet1 Copy: join them"):
        read("t.xlsx")
    copy.sheet_state = "hidden"
    book.save("t.xlsx")
    assert len(read("t.xlsx").y) == 40


def test_a_named_encoding_serves_training_and_predictions():
    save(rows=[[["да", "нет"][n % 2]] * 2 for n in range(40)], header=["вход", "ответ"], encoding="cp1251")
    assert main(["train", "t.csv", "--label=ответ", "--encoding=cp1251", "--steps=1", "--out=r"]) == 0
    assert main(["predict", "r", "t.csv", "--encoding=cp1251", "--out=out.csv"]) == 0
    assert {row["prediction"] for row in predictions("out.csv")} <= {"да", "нет"}
    assert main(["predict", "r", "t.csv", "--encoding=klingon", "--out=other.csv"]) == 2


def changed(row, column, value):
    rows = make_rows()
    rows[row][column] = value
    return rows


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([[], [" "], *changed(20, 1, "17o")], {}, "row 24 has '17o' for 'Größe', which is a column of numbers"),
        (changed(5, 4, "2021-02-30"), {}, "row 7 has '2021-02-30' for 'joined'"),
        (changed(5, 2, "1e39"), {}, r"row 7 has '1e\+?39'"),
        ([*make_rows(), [1, 2]], {}, "row 42 has 2 cells, and the header has 6"),
        ([*make_rows(), ["Total", 9, 9, "", "", "9"]], {"ignore": ["id"]}, "row 42 begins with 'Total'"),
        (
            [[*row[:4], "01/02/2024", row[5]] for row in make_rows()],
            {},
            "give --dates day-first or --dates month-first",
        ),
        ([[0, f"1,{100 + n}", "", "", "", n % 2] for n in range(40)], {}, "give --decimal point or --decimal comma"),
        (make_rows(), {"label": "outcom"}, "has no column 'outcom'; it has: id, Größe"),
        ([[*row[:5], row[0] % 12] for row in make_rows()], {}, "12 different whole numbers from 0 to 11 in 40 rows"),
        ([[*row[:4], f"03/15/{row[0] + 10}", row[5]] for row in make_rows()], {}, "whose century is in doubt"),
        ([*make_rows(200), *changed(0, 5, "Short")[:1] * 2], {}, "row 202 has 'Short' for 'outcome', which is nearly"),
        (make_rows(), {"label": "joined"}, "do not look like classes"),
        (make_rows(), {"kind": "regression"}, "row 2 has '=tall' for 'outcome'"),
        (make_rows(), {"ignore": HEADER[1:5]}, "no column to learn 'outcome' from"),
        (make_rows(9), {}, "training needs 10"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_doubt_and_damage_are_named(rows, options, message):
    with pytest.raises(InputError, match=message):
        read(save(rows=rows), **options)


def test_flags_settle_a_doubt():
    save(
        rows=[[f"1,{100 + n % 20 * 2}", f"0{1 + n % 9}/02/2024", f"00{n % 3}"] for n in range(40)],
        header=["a", "b", "y"],
    )
    for decimal, dates, size, month in [("point", "day-first", 1120, 2), ("comma", "month-first", 1.12, 4)]:
        recipe = read("t.csv", "y", decimal=decimal, dates=dates).recipe
        number, date = (feature["mean"] for feature in recipe.table["features"])
        assert number == pytest.approx(size, rel=0.01)
        assert (datetime.date(1970, 1, 1) + datetime.timedelta(date)).month in (month, month + 1)
        assert recipe.classes == ["000", "001", "002"]
    assert len(read(save(), "id", "classes").recipe.classes) == 40


@given(
    st.lists(st.decimals(-(10**9), 10**9, places=2), min_size=1, max_size=5), st.sampled_from([".,", ",.", ", ", ".'"])
)
def test_numbers_are_read_in_any_notation(values, marks):
    texts = [f"{value:,}".translate(str.maketrans(".,", marks)) for value in values]
    found = parse_numbers(pa.array(texts), "point" if marks[0] == "." else "comma")
    assert found.tolist() == [float(value) for value in values]


def predictions(name):
    with Path(name).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("train", [main, backprop_baseline.cli.main], ids=["es", "baseline"])
def test_a_run_predicts_new_rows_by_name_without_its_data(train, capsys):
    rates = ["--population=32"] if train is main else ["--lr=0.05"]
    assert (
        train(
            ["train", save(rows=make_rows(300)), "--label=outcome", "--model=linear", "--steps=60", *rates, "--out=r"]
        )
        == 0
    )
    Path("t.csv").unlink()
    shutil.move("r", "moved")
    new = [["-2+3", "13.01.2022", "Paris", "1.000,5", "200,5"], ["-7", "14.01.2022", "oslo", "", "140"]]
    save("new.csv", new, ["prediction", "joined", "City", "income", "größe"], ";")
    assert main(["predict", "moved", "new.csv", "--out", "out.csv"]) == 0
    assert "'city' has values that training saw too rarely or never: Paris" in capsys.readouterr().err
    assert [list(row.values())[:3] for row in predictions("out.csv")] == [
        ["2", "'-2+3", "'=tall"],
        ["3", "-7", "short"],
    ]
    assert list(predictions("out.csv")[0]) == ["row", "input_prediction", "prediction", "probability"]
    assert main(["predict", "moved", "new.csv", "--out", "out.jsonl"]) == 0
    assert json.loads(Path("out.jsonl").read_text().splitlines()[0])["prediction"] == "=tall"

    save("less.csv", [row[:4] for row in new], ["id", "joined", "city", "income"])
    for words, message in [
        ("new.csv --out out.csv", "add --overwrite"),
        ("new.csv --out new.csv --overwrite", "is the input"),
        ("less.csv --out out.csv --overwrite", "has no column 'Größe'"),
    ]:
        assert main(["predict", "moved", *words.split()]) == 2
        assert message in capsys.readouterr().err
    assert len(predictions("out.csv")) == 2


def test_a_regression_predicts_with_its_best_model_and_reports_r2():
    rows = [[*row[:5], 3 * row[1] + 1000] for row in make_rows(200)]
    flags = "--label outcome --model linear --population 32 --steps 80 --out r"
    assert main(["train", save(rows=rows), *flags.split()]) == 0
    best = json.loads(Path("r/summary.json").read_text())["best"]
    Path("r/model.safetensors").unlink()
    assert main(["predict", "r", "t.csv", "--out", "out.csv"]) == 0
    test = read("t.csv").splits["test"]
    found, wanted = np.array([[row["prediction"], row["outcome"]] for row in predictions("out.csv")], float)[test].T
    assert best["test"]["r2"] == pytest.approx(1 - np.mean((found - wanted) ** 2) / wanted.var(), abs=1e-4)
    assert best["test"]["r2"] > 0.95


def test_kind_settles_what_an_npz_holds_and_its_run_predicts_arrays(capsys):
    x = np.random.default_rng(0).normal(size=(60, 3))
    np.savez("a.npz", x=x, y=np.arange(60.0) % 12 * 7)
    np.save("new.npy", x[:4])
    flags = ["train", "a.npz", "--model=linear", "--steps=1", "--population=4"]
    assert main(flags) == 2
    assert "give --kind regression or --kind classes" in capsys.readouterr().err
    for kind, about in [("regression", "regression on 1 values"), ("classes", "12 classes")]:
        assert main([*flags, "--kind", kind, "--out", kind]) == 0
        assert about in capsys.readouterr().err
    assert main(["predict", "classes", "new.npy", "--out", "out.csv"]) == 0
    assert [float(row["prediction"]) % 7 for row in predictions("out.csv")] == [0] * 4
    assert main(["train", "digits", "--kind", "classes"]) == 2
    assert "--kind is for FILE.csv or FILE.npz tasks" in capsys.readouterr().err


def test_a_released_run_predicts():
    np.save("digits.npy", np.zeros((2, 8, 8)))
    run = Path(__file__).parents[1] / "stored" / "format-1"
    assert main(["predict", str(next(run.rglob("model.safetensors")).parent), "digits.npy", "--out", "out.csv"]) == 0
    assert {row["prediction"] for row in predictions("out.csv")} <= set("0123456789")


@pytest.mark.parametrize("name", ["table", "arrays"])
def test_a_released_run_keeps_its_recipe_and_its_split(name, capsys):
    """The table has copies, a counter, postcodes, a constant, mixed spellings and labels NA. The arrays have ages."""
    shutil.copytree(Path(__file__).parents[1] / "stored" / "release_0_2_0" / "tables", ".", dirs_exist_ok=True)
    for path in Path(name, "config.toml"), Path(name, "provenance.json"):
        path.write_text(path.read_text().replace("@INPUTS@", str(Path.cwd())))
    assert main(["eval", name]) == 0
    summary = json.loads(Path(name, "summary.json").read_text())
    assert json.loads(capsys.readouterr().out) == pytest.approx(summary["test"], rel=1e-5)
    assert main(["predict", name, {"table": "t.csv", "arrays": "a.npz"}[name], "--out", "out.csv"]) == 0
    found, wanted = ([list(row.values())[-2:] for row in predictions(file)] for file in ("out.csv", f"{name}.csv"))
    assert [(label, pytest.approx(float(share), abs=2e-4)) for label, share in found] == [
        (label, float(share)) for label, share in wanted
    ]
    for steps in ("3", "4"):
        assert main(["train", "--resume", "--steps", steps, "--out", name]) == 0
    save(rows=[*list(csv.reader(Path("t.csv").read_text().splitlines()))[2:]], header=predictions("t.csv")[0])
    assert main(["eval", name]) == (2 if name == "table" else 0)


def test_a_released_run_with_no_weights_yet_resumes():
    """A baseline run, killed before its first validation. Its table shows a decimal comma only after 5,000 rows."""
    shutil.copytree(Path(__file__).parents[1] / "stored" / "release_0_2_0" / "tables2", ".", dirs_exist_ok=True)
    for path in Path("run/config.toml"), Path("run/provenance.json"):
        path.write_text(path.read_text().replace("@INPUTS@", str(Path.cwd())))
    rows = [
        [
            n,
            n * n % 101 if n < 5090 else f"{n},5",
            f"0{n % 7}",
            ["Aa", "aa", "NA", "b"][n % 4],
            ["No", "yes"][n % 3 % 2],
        ]
        for n in range(5100)
    ]
    save(rows=rows, header=["CustomerID", "size", "zip", "gene", "y"])
    assert backprop_baseline.cli.main(["train", "--resume", "--steps=2", "--out=run"]) == 0
    assert main(["eval", "run"]) == 0
    assert main(["predict", "run", "t.csv", "--out=out.csv"]) == 0


def test_a_refused_cell_leaves_no_thread_that_aborts_the_process():
    assert main(["train", table(size=range(40)), "--label=outcome", "--steps=1", "--out=r"]) == 0
    Path("new.csv").write_text("noise\nabc\n" + "0.5\n" * 300_000)
    done = python("-m", "es", "predict", "r", "new.csv", "--out=out.csv", cwd=Path.cwd(), cold=True)
    assert (done.returncode, "row 2 has 'abc'" in done.stderr) == (2, True)
