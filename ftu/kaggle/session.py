"""Uploads a bundle, runs its kernel and downloads the output, each at most once."""

import json
import logging
import shutil
from contextlib import suppress
from pathlib import Path

from ftu.errors import InputError
from ftu.kaggle.bundle import Bundle
from ftu.kaggle.client import KaggleClient, RequestRejectedError, poll_until_done
from ftu.kaggle.push_state import PushState

log = logging.getLogger(__name__)

DATASET_HOURS = 1.0
KERNEL_HOURS = 24.0  # twelve to run, and as long to queue
_LOG_LINE_COUNT = 40


class Session:
    def __init__(self, kaggle: KaggleClient, bundle: Bundle) -> None:
        if bundle.owner and bundle.owner.lower() != kaggle.user.lower():
            raise InputError(
                f"{bundle.directory} is for {bundle.owner}, but you are signed in as "
                f"{kaggle.user}; "
                "bundle it again without --owner"
            )
        self.kaggle, self.bundle, self.slug = kaggle, bundle, bundle.manifest.slug
        self.push_state = PushState.open(bundle, kaggle.user)
        self.output = bundle.directory / "output"

    @property
    def url(self) -> str:
        return f"https://www.kaggle.com/code/{self.kaggle.user}/{self.slug}"

    def run_kernel(self) -> int:
        """Run the kernel, download its output to `self.output`, and return its version."""
        if not (version := self.push_state.kernel_version):
            self.bundle.write_kaggle_metadata(self.kaggle.user)
            self._upload_dataset()
            version = self._push_kernel()
            self.push_state.update(kernel_version=version)
        log.info(
            "polling version %d of %s; the command can be interrupted and run again",
            version,
            self.url,
        )
        status, cause = self._wait_for_kernel(version)
        shutil.rmtree(self.output, ignore_errors=True)
        if status != "complete":
            self.push_state.mark_consumed(version)
            with suppress(InputError):  # a run that was cancelled may have no log
                self.kaggle.fetch_output(self.slug, version, self.output)
            raise self.create_failure_error(
                f"the kernel ended with status {status}. {cause}".strip()
            )
        self.kaggle.fetch_output(self.slug, version, self.output)
        return version

    def create_failure_error(self, cause: str) -> InputError:
        """Log the tail of the kernel's log, and return an error that states `cause`."""
        if (path := self.output / f"{self.slug}.log").exists():
            log.warning(
                "The end of %s:\n%s", path, "\n".join(_read_log_lines(path)[-_LOG_LINE_COUNT:])
            )
        return InputError(f"{cause}\nThe same command pushes a new version of {self.url}")

    def _upload_dataset(self) -> None:
        slug, push_state = self.bundle.dataset_slug, self.push_state
        dataset = self.kaggle.get_dataset(slug)
        if dataset and not dataset.is_private:
            raise InputError(
                f"the dataset {self.kaggle.user}/{slug} is public, so it would publish the "
                "weights; "
                "make it private, or use a directory of another name"
            )
        current_version = (dataset.current_version_number or 0) if dataset else 0
        has_same_digest = dataset and self.bundle.digest in (dataset.description or "")
        if dataset and (push_state.dataset_version or -1) >= current_version:
            log.info("the bundle has been uploaded already")
        elif has_same_digest and self.kaggle.get_dataset_status(slug) != "failed":
            push_state.update(
                dataset_version=current_version
            )  # uploaded, but the response was lost
        else:
            self.kaggle.upload_dataset(self.bundle.dataset_directory, new=not dataset)
            push_state.update(dataset_version=current_version + 1)
        if (status := poll_until_done(self._poll_dataset_status, DATASET_HOURS)) != "ready":
            push_state.update(dataset_version=None)
            raise InputError(f"the dataset is {status or 'not ready'}; run the command again")

    def _poll_dataset_status(self) -> str | None:
        """Return the new version's final status. Until it appears, Kaggle reports the previous
        one's.
        """
        dataset = self.kaggle.get_dataset(self.bundle.dataset_slug)
        if not dataset or (dataset.current_version_number or 0) < (
            self.push_state.dataset_version or 0
        ):
            return None
        status = self.kaggle.get_dataset_status(self.bundle.dataset_slug)
        return status if status in ("ready", "failed", "deleted") else None

    def _push_kernel(self) -> int:
        latest, source = (
            self.kaggle.get_kernel(self.slug),
            self.bundle.script_file.read_text("utf-8"),
        )
        if latest and latest.blob and latest.blob.source == source:
            version = latest.metadata.current_version_number
            if version > self.push_state.spent_version:  # pushed, but the response was lost
                return version
        version, rejection = self.kaggle.push_kernel(self.bundle.kernel_directory)
        if rejection:
            self.push_state.mark_consumed(version)
            raise RequestRejectedError(f"Kaggle refused the kernel: {rejection}")
        return version

    def _wait_for_kernel(self, version: int) -> tuple[str, str]:
        def poll_kernel_status() -> tuple[str, str] | None:
            status, cause = self.kaggle.get_kernel_status(self.slug, version)
            has_ended = status in ("complete", "error", "cancel_acknowledged")
            return (status, cause) if has_ended else None

        if not (result := poll_until_done(poll_kernel_status, KERNEL_HOURS)):
            raise InputError(f"{self.url} has not ended; run the command again to resume polling")
        return result


def _read_log_lines(path: Path) -> list[str]:
    """Read a log, which Kaggle sends as a JSON list of fragments or as plain text."""
    text = path.read_text(encoding="utf-8")
    with suppress(ValueError, TypeError, KeyError):
        text = "".join(fragment["data"] for fragment in json.loads(text))
    return text.splitlines()
