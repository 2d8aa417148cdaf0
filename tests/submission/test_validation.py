import pytest

from ftu import rle
from ftu.errors import InputError
from ftu.submission.validation import validate_submission
from tests.helpers import draw_disc

VALID_CSV = "id,rle\n1,1 2 9 4\n02,4800 1\n"
DISC = draw_disc((60, 80), (30, 30), 15)


@pytest.fixture
def validate_text(tmp_path):
    def validate_text(text):
        (tmp_path / "test.csv").write_text("id,img_height,img_width\n1,60,80\n02,60,80\n")
        (tmp_path / "submission.csv").write_bytes(text.encode())
        return validate_submission(tmp_path / "submission.csv", tmp_path)

    return validate_text


@pytest.mark.parametrize(
    "text",
    [
        VALID_CSV,
        VALID_CSV.strip(),
        VALID_CSV.replace("\n", "\r\n"),
        VALID_CSV.replace("4800 1", f'"{rle.encode(DISC)}"'),
        "id,rle\n02,1 1\n1,1 1\n",
    ],
)
def test_valid_submissions_have_no_errors_or_warnings(validate_text, text):
    verdict = validate_text(text)
    assert (verdict.row_count, verdict.errors, verdict.warnings) == (2, [], [])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "header"),
        ("\ufeff" + VALID_CSV, "byte-order mark"),
        (VALID_CSV.replace(",", ";"), "header"),
        (VALID_CSV.replace("rle", "predicted"), "header"),
        (VALID_CSV.replace("id", "ID"), "header"),
        (",id,rle\n0,1,1 1\n1,02,1 1\n", "header"),
        (VALID_CSV.replace("\n1,", "\n1.0,"), "'1.0' is not an id"),
        (VALID_CSV.replace("02", "2"), "ids missing: 02"),
        (VALID_CSV + "1,5 5\n", "also on line 2"),
        (VALID_CSV.replace("\n02", "\n\n02"), "line 3 is blank"),
        (VALID_CSV.replace("4800 1", "4800,1"), "3 cells"),
        (VALID_CSV.replace(",4800 1", ""), "1 cells"),
        (VALID_CSV.replace("4800 1", "4800 2"), "outside"),
        (VALID_CSV.replace("4800 1", "nan"), "'nan'"),
        (VALID_CSV.replace("4800 1", "0 1"), "count from 1"),
        (VALID_CSV.replace("4800 1", "9 1 1 1"), "ascending"),
        (VALID_CSV.replace("4800 1", "1 5 5 1"), "overlap"),
        (VALID_CSV.replace("4800 1", "1  5"), "one space"),
        ("id,rle\n1,\n02,\n", "every mask is empty"),
    ],
)
def test_invalid_submissions_are_errors(validate_text, text, cause):
    assert cause in "\n".join(validate_text(text).errors)


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        ("", "empty"),
        ("12 34", "placeholder"),
        (rle.encode(DISC.T), "transposed"),
        (
            rle.encode(draw_disc((37, 37), (18, 18), 11) & ~draw_disc((37, 37), (18, 18), 9)),
            "another size",
        ),
    ],
)
def test_masks_that_score_zero_are_warnings(validate_text, mask, cause):
    verdict = validate_text(VALID_CSV.replace("4800 1", mask))
    assert not verdict.errors
    assert [zero.startswith("id 02") and cause in zero for zero in verdict.warnings] == [True]


def test_an_unbalanced_quotation_mark_is_rejected(validate_text):
    with pytest.raises(InputError, match="line 3: a quotation mark"):
        validate_text(VALID_CSV.replace("4800 1", '"4800 1'))
