import pytest

from ftu.data.tables import read_table
from ftu.errors import ErrorCollector, InputError

REFERENCE_CSV = """\
id,organ,data_source,img_height,img_width,pixel_size,rle,age,sex
62,largeintestine,Hubmap,20,30,0.229,1 2 9 4,59,Male
7,lung,HPA,40,10,6.263,,,
"""
EXPECTED = [
    ("62", "largeintestine", "hubmap", (20, 30), 0.229, [[0, 2], [8, 12]], 59, "m"),
    ("7", "lung", "hpa", (40, 10), 6.263, [], None, None),
]
LINES = REFERENCE_CSV.splitlines()


@pytest.fixture
def read_content(tmp_path):
    def read_content(content):
        path, errors = tmp_path / "train.csv", ErrorCollector()
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        required = ("organ", "img_height", "img_width", "pixel_size", "rle")
        rows = read_table(path, required, ("data_source", "age", "sex"), errors)
        errors.raise_if_any()
        rows["intervals"] = rows["intervals"].map(lambda intervals: intervals.tolist())
        columns = ["id", "organ", "data_source", "shape", "pixel_size", "intervals", "age", "sex"]
        return list(rows[columns].itertuples(index=False))

    return read_content


def map_lines(change):
    return "\n".join(change(number, line) for number, line in enumerate(LINES))


SAVED_AS = {
    "clean": REFERENCE_CSV,
    "byte-order mark": "\ufeff" + REFERENCE_CSV,
    "CRLF": REFERENCE_CSV.replace("\n", "\r\n"),
    "CR": REFERENCE_CSV.replace("\n", "\r"),
    "semicolons and decimal commas": REFERENCE_CSV.replace(",", ";").replace(".", ","),
    "tabs": REFERENCE_CSV.replace(",", "\t"),
    "blank rows": REFERENCE_CSV.replace("\n", "\n\n,,,,,,,,\n"),
    "title": "Slides, by id\n\n" + REFERENCE_CSV,
    "sep line": "sep=;\n" + REFERENCE_CSV.replace(",", ";"),
    "upper case": REFERENCE_CSV.upper(),
    "spaces": REFERENCE_CSV.replace(",", " , ").replace("_", " ").replace("largei", "Large I"),
    "quoted": map_lines(lambda _, line: ",".join(f'"{cell}"' for cell in line.split(","))),
    "quoted and spaced": map_lines(lambda _, line: ", ".join(f'"{c}"' for c in line.split(","))),
    "reordered": map_lines(lambda _, line: ",".join(line.split(",")[::-1])),
    "index column": map_lines(lambda number, line: f"{number or ''},{line}"),
    "extra column": map_lines(lambda _, line: f'{line},"a, note"'),
    "floats": REFERENCE_CSV.replace("62,", "62.0,").replace("\n7,", "\n7.0,"),
    "float sizes": REFERENCE_CSV.replace("20,30", "20.0,30.0").replace("59", "59.0"),
    "nan": REFERENCE_CSV.replace(",,,", ",nan,NaN,NA"),
    "2021 names": REFERENCE_CSV.replace("rle", "encoding"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_csv_variants_parse_to_the_same_values(read_content, form):
    assert read_content(SAVED_AS[form]) == EXPECTED


@pytest.mark.parametrize("slide_id", ["007", "1e5", "NA", "afa5e8098", "1.5", "Niere ä"])
def test_ids_are_preserved_as_strings(read_content, slide_id):
    assert read_content(REFERENCE_CSV.replace("\n62,", f"\n{slide_id},"))[0].id == slide_id


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\n7,", "\n62,", r"line 3 \(id 62\): the id is also on line 2"),
        ("\n7,", "\n,", "id: is missing"),
        ("\n7,", "\n../7,", "file name"),
        ("lung", "lungs", "did you mean 'lung'"),
        ("lung", "lnug", "did you mean 'lung'"),
        *(("HPA", typed, "did you mean 'hpa'") for typed in ("HAP", "HPAA", "HPS", "HPA v21")),
        *(("Hubmap", typed, "did you mean 'hubmap'") for typed in ("Hubmab", "Humap", "hubmap2")),
        (",59,Male", "", "7 cells under 9 headings"),
        ("6.263", "", "pixel_size: is missing"),
        ("6.263", "0", "pixel_size: a pixel size must be"),
        ("6.263", "6263", "pixel_size: a pixel size must be"),
        ("6.263", "inf", "not a number"),
        ("0.229", "0,229", "10 cells under 9 headings"),
        ("20,30", "3.000,30", "thousands or a decimal mark"),
        ("20,30", "20.5,30", "not an integer"),
        ("9 4", "9", "odd"),
        ("9 4", "599 4", "outside the 20 x 30"),
        ("pixel_size", "size", "no column pixel_size"),
        ("age", "organ", "more than one column"),
        ("id,", "name,", "no header"),
        ("Male", '"Male', "quotation mark"),
    ],
)
def test_invalid_values_are_reported_with_their_cause(read_content, old, new, message):
    with pytest.raises(InputError, match=message):
        read_content(REFERENCE_CSV.replace(old, new))


def test_all_errors_are_reported_together(read_content):
    with pytest.raises(InputError) as caught:
        read_content(
            REFERENCE_CSV.replace("lung", "lunk").replace("6.263", "x").replace("9 4", "9")
        )
    assert len(str(caught.value).splitlines()) == 3


def test_non_utf8_and_empty_tables_are_rejected(read_content):
    with pytest.raises(InputError, match="CSV UTF-8"):
        read_content(REFERENCE_CSV.encode("utf-16"))
    with pytest.raises(InputError, match="no rows"):
        read_content(LINES[0])


def test_a_long_rle_parses_unless_a_spreadsheet_truncated_it(read_content):
    text = " ".join(f"{start} 1" for start in range(1, 800_000, 2))
    large = REFERENCE_CSV.replace("20,30", "2000,3000")
    assert len(read_content(large.replace("1 2 9 4", text))[0].intervals) == 400_000
    for start in ("", "1 1 ", "1 1 3 1 "):  # at any truncation offset
        truncated_rle = (
            start + " ".join(f"{run_start} 1" for run_start in range(10_001, 90_000, 2))
        )[:32_767]
        for saved in (truncated_rle, truncated_rle[:-1].ljust(32_767), truncated_rle[:-1]):
            with pytest.raises(InputError, match="spreadsheets truncate"):
                read_content(large.replace("1 2 9 4", saved))


def test_line_numbers_account_for_titles_blank_rows_and_multiline_cells(read_content):
    table = map_lines(lambda number, line: line + (",note", ',"two\nlines"', ",")[number])
    with pytest.raises(InputError, match=r"line 7 \(id 7\)"):
        read_content("Title\n\n" + table.replace("\n7,lung", "\n\n7,lungs"))


@pytest.mark.parametrize(
    ("text", "source"),
    [
        ("HuBMAP ", "hubmap"),
        ("Hub-map", "hubmap"),
        ("\uff28\uff30\uff21", "hpa"),
        ("GTEx", "gtex"),
        ("", None),
    ],
)
def test_source_names_are_normalized(read_content, text, source):
    assert read_content(REFERENCE_CSV.replace("Hubmap", text))[0].data_source == source


@pytest.mark.parametrize(
    ("text", "organ"), [("Islet", "islet"), ("Small intestine", "small_intestine")]
)
def test_custom_organ_names_are_normalized(read_content, text, organ):
    assert read_content(REFERENCE_CSV.replace("lung", text))[1].organ == organ
