"""Writing a submission, without overwriting any other table of masks."""

from collections.abc import Mapping
from pathlib import Path

from ftu.competition import Competition
from ftu.data.csv_files import write_csv
from ftu.files import check_replaceable, file_starts_with, remove_stale_temporary_files
from ftu.output_records import is_unedited_output, record_output

SUBMISSION_NAME = "submission.csv"


def check_submission_path(out: Path, competition: Competition) -> None:
    """Raise before any work is done, unless `out` is new or an earlier submission.

    A ground truth has the same columns as a submission. So a file counts as one only if it has
    the name that Kaggle requires, or if ftu wrote it there and it has not been edited since.
    """

    def is_submission(path: Path) -> bool:
        header = ",".join(competition.submission_columns)
        has_header = any(file_starts_with(path, header + newline) for newline in "\r\n")
        return has_header and (path.name == SUBMISSION_NAME or is_unedited_output(path))

    check_replaceable(
        [out], f"a new file, {SUBMISSION_NAME}, or a submission that ftu wrote", is_submission
    )
    remove_stale_temporary_files(out.parent)


def write_submission(path: Path, masks: Mapping[str, str], competition: Competition) -> None:
    """Write each id's RLE. Ids are not escaped, since Kaggle compares them exactly."""
    write_csv(path, competition.submission_columns, masks.items(), escape=False)
    record_output(path)
