"""The persisted progress of a bundle on Kaggle, which makes `push` and `submit` idempotent."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, PrivateAttr

from ftu.files import hash_file, read_json, write_text
from ftu.kaggle.bundle import Bundle


class Attempt(BaseModel):
    """Saved before a submission is sent, to identify it if the response is lost."""

    message: str
    time: float
    earlier_refs: list[int]


class PushState(BaseModel):
    dataset_version: int | None = None
    kernel_version: int | None = None
    spent_version: int = 0
    """The latest kernel version that failed, or whose training has been fetched."""
    output_checked: bool = False
    attempt: Attempt | None = None
    submission_ref: int | None = None
    submission_failed: bool = False
    script: str = ""
    """The hash of the script that was pushed."""
    _path: Path = PrivateAttr()

    @classmethod
    def open(cls, bundle: Bundle, user: str) -> Self:
        path = bundle.directory / "ledger" / f"{user}-{bundle.digest[:16]}.json"
        push_state = read_json(path, cls) if path.exists() else cls()
        script = hash_file(bundle.script_file)
        if push_state.script not in ("", script):  # only the dataset version stays valid
            spent = max(push_state.kernel_version or 0, push_state.spent_version)
            push_state = cls(dataset_version=push_state.dataset_version, spent_version=spent)
        push_state._path, push_state.script = path, script
        return push_state

    def update(self, **changes: object) -> None:
        for name, value in changes.items():
            setattr(self, name, value)
        write_text(self._path, self.model_dump_json(indent=2) + "\n")

    def mark_consumed(self, kernel_version: int) -> None:
        """Mark `kernel_version` as consumed, so that the next push creates a new version."""
        self.update(kernel_version=None, spent_version=max(kernel_version, self.spent_version))
