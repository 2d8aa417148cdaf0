"""The Kaggle operations that ftu needs, with exceptions for rejected requests."""

import io
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import requests

from ftu.competition import Competition
from ftu.errors import InputError
from ftu.kaggle import transport
from ftu.kaggle.kernel.jobs import SUBMISSION_FILE

MIN_POLL_SECONDS, MAX_POLL_SECONDS = 5.0, 60.0  # as the official client polls
RETRY_TIMEOUT_SECONDS = 1800.0  # how long polling retries transient errors
_CREDENTIALS_ADVICE = (
    "create a token at https://www.kaggle.com/settings, and save it as ~/.kaggle/access_token "
    "or in KAGGLE_API_TOKEN"
)


class RequestRejectedError(InputError):
    """Kaggle rejected the request, so it had no effect."""


class NotFoundError(RequestRejectedError):
    """HTTP 403 or 404: Kaggle answers a missing resource with either."""


class RateLimitError(RequestRejectedError):
    """HTTP 429: too many requests."""

    retry_after = 0.0


class AuthenticationError(RequestRejectedError):
    """The credentials are wrong, or a token has expired."""


class NoResponseError(InputError):
    """No usable response arrived, so the request may or may not have taken effect."""


class KaggleClient:
    def __init__(self, competition: Competition) -> None:
        os.environ.pop("VERBOSE", None)  # the client would print the token
        self._competition_slug = competition.slug
        self._rules_advice = (
            f"accept the rules at https://www.kaggle.com/competitions/{competition.slug}/rules"
        )
        with _wrap_request_errors("sign in"), redirect_stdout(io.StringIO()):
            self._api = transport.create_api()
            try:
                self._api.authenticate()
                self.user: str = self._api.config_values["username"]
            except (KeyError, SystemExit):
                raise RequestRejectedError(
                    f"no valid Kaggle credentials; {_CREDENTIALS_ADVICE}"
                ) from None

    def get_dataset(self, slug: str) -> Any | None:
        """Return the dataset, with `is_private`, `description` and `current_version_number`."""
        from kagglesdk.datasets.types.dataset_api_service import ApiGetDatasetRequest

        request = ApiGetDatasetRequest()
        request.owner_slug, request.dataset_slug = self.user, slug
        return self._get_if_exists(lambda sdk: sdk.datasets.dataset_api_client.get_dataset(request))

    def get_dataset_status(self, slug: str) -> str | None:
        return self._get_if_exists(lambda _: self._api.dataset_status(f"{self.user}/{slug}"))

    def upload_dataset(self, directory: Path, *, new: bool) -> None:
        options: dict[str, Any] = {"convert_to_csv": False, "ignore_patterns": [".*"]}
        with _wrap_request_errors("upload the dataset"):
            if new:
                response = self._api.dataset_create_new(str(directory), public=False, **options)
            else:
                response = self._api.dataset_create_version(str(directory), "ftu bundle", **options)
        if response.error or (response.status or "").lower() != "ok":
            raise RequestRejectedError(
                f"Kaggle refused the dataset: {response.error or response.status}"
            )

    def get_kernel(self, slug: str) -> Any | None:
        """Return the kernel, with `blob.source` and `metadata.current_version_number`."""
        from kagglesdk.kernels.types.kernels_api_service import ApiGetKernelRequest

        request = ApiGetKernelRequest()
        request.user_name, request.kernel_slug = self.user, slug
        return self._get_if_exists(lambda sdk: sdk.kernels.kernels_api_client.get_kernel(request))

    def push_kernel(self, directory: Path) -> tuple[int, str | None]:
        """Return the saved version number or 0, and the reason for a rejection or None."""
        with _wrap_request_errors("push the kernel"):
            response = self._api.kernels_push(str(directory))
        rejection = response.error or (None if response.version_number else "it saved no version")
        if response.invalid_competition_sources:
            rejection = f"it may not read the competition's data; {self._rules_advice}"
        elif invalid := [
            *(response.invalid_dataset_sources or ()),
            *(response.invalid_kernel_sources or ()),
            *(response.invalid_model_sources or ()),
        ]:
            rejection = f"it cannot read {', '.join(invalid)}"
        return response.version_number or 0, rejection

    def get_kernel_status(self, slug: str, version: int) -> tuple[str, str]:
        """Return the status, such as `running`, `complete` or `error`, and the failure message."""
        response = self._call_with_token_refresh(
            "follow the kernel", partial(self._api.kernels_status, f"{self.user}/{slug}/{version}")
        )
        return response.status.name.lower(), response.failure_message or ""

    def fetch_output(self, slug: str, version: int, directory: Path) -> None:
        """Download the kernel's output files, and its log as `slug`.log."""
        fetch = partial(self._api.kernels_output, f"{self.user}/{slug}/{version}", str(directory))
        self._call_with_token_refresh("fetch the kernel's output", partial(fetch, force=True))

    def list_submissions(self) -> list[Any]:
        """Return the latest submissions, each with `ref` and `description`."""
        with _wrap_request_errors("list the submissions", forbidden_advice=self._rules_advice):
            return self._api.competition_submissions(self._competition_slug) or []

    def submit(self, slug: str, version: int, message: str) -> int:
        with _wrap_request_errors("submit", forbidden_advice=self._rules_advice):
            response = self._api.competition_submit_code(
                SUBMISSION_FILE.name,
                message,
                self._competition_slug,
                f"{self.user}/{slug}",
                version,
            )
        if not response.ref:
            raise RequestRejectedError(f"Kaggle refused the submission: {response.message}")
        return response.ref

    def get_submission(self, ref: int) -> Any:
        return self._call_with_token_refresh(
            "follow the submission", partial(self._api.get_submission, ref)
        )

    def download_competition(self, directory: Path) -> None:
        """Download the archive into `directory`, resuming a partial download."""
        with _wrap_request_errors("download the data", forbidden_advice=self._rules_advice):
            self._api.competition_download_files(
                self._competition_slug, str(directory), quiet=False
            )

    def _get_if_exists[T](self, send_request: Callable[[Any], T]) -> T | None:
        def call_sdk() -> T:
            with self._api.build_kaggle_client() as sdk:
                return send_request(sdk)

        try:
            return self._call_with_token_refresh("look up your files", call_sdk)
        except NotFoundError:
            return None

    def _call_with_token_refresh[T](self, purpose: str, call: Callable[[], T]) -> T:
        """Return `call()`, refreshing an OAuth token once if it has expired. One lasts 12 hours."""
        from kagglesdk.kaggle_creds import KaggleCredentials

        try:
            with _wrap_request_errors(purpose):
                return call()
        except AuthenticationError:
            if self._api.config_values.get("auth_method", "").lower() != "oauth":
                raise
        # The old token stays until the refresh succeeds, so the next 401 retries a failed one.
        anonymous = transport.add_timeout(self._api.build_kaggle_client_with_params([]))
        with _wrap_request_errors("sign in again"), anonymous as sdk:
            credentials = KaggleCredentials.load(sdk)
            credentials.refresh_access_token()
            self._api.config_values["token"] = credentials.get_access_token()
        with _wrap_request_errors(purpose):
            return call()


def poll_until_done[T](poll: Callable[[], T | None], hours: float) -> T | None:
    """Call `poll` with exponential backoff until it returns a value or `hours` have passed.

    Lost responses and HTTP 403, 404 and 429 are retried for `RETRY_TIMEOUT_SECONDS`.
    """
    deadline, interval, last_response_time = (
        time.time() + 3600 * hours,
        MIN_POLL_SECONDS,
        time.time(),
    )
    while True:
        retry_after = 0.0
        try:
            if (result := poll()) is not None or time.time() > deadline:
                return result
            last_response_time = time.time()
        except (RateLimitError, NotFoundError, NoResponseError) as error:
            if time.time() > last_response_time + RETRY_TIMEOUT_SECONDS:
                raise
            retry_after = min(getattr(error, "retry_after", 0), RETRY_TIMEOUT_SECONDS)
        time.sleep(max(interval, retry_after))
        interval = min(1.5 * interval, MAX_POLL_SECONDS)


@contextmanager
def _wrap_request_errors(purpose: str, forbidden_advice: str = "") -> Iterator[None]:
    try:
        with redirect_stdout(sys.stderr):  # the client prints its progress to stdout
            yield
    except InputError:
        raise
    except requests.HTTPError as error:
        raise _convert_http_error(error, purpose, forbidden_advice) from error
    except requests.Timeout as error:
        raise _create_no_response_error(
            purpose, f"the request timed out after {transport.REQUEST_TIMEOUT_SECONDS:g} s"
        ) from error
    except requests.RequestException as error:
        raise _create_no_response_error(
            purpose, "the connection failed or the response was malformed"
        ) from error
    except (KeyError, TypeError, ValueError) as error:  # raised for a malformed response
        if isinstance(
            rejection := error.__context__, requests.HTTPError
        ):  # misreported by the client
            raise _convert_http_error(rejection, purpose, forbidden_advice) from error
        raise _create_no_response_error(purpose, str(error)) from error


def _convert_http_error(
    error: requests.HTTPError, purpose: str, forbidden_advice: str
) -> InputError:
    assert error.response is not None
    status, reason = error.response.status_code, error.response.reason
    try:
        body = error.response.json()
        body = body.get("error", body)
        status, reason = body.get("code", status), body.get("message", reason)
    except (ValueError, AttributeError):
        pass  # not one of Kaggle's JSON errors
    if status >= 500:
        return _create_no_response_error(
            purpose, f"Kaggle returned a server error ({status} {reason})"
        )
    advice = {
        401: _CREDENTIALS_ADVICE,
        403: forbidden_advice,
        429: "wait, then run the command again",
    }
    message = f"Kaggle refused to {purpose}: {reason} ({status})"
    message += f"; {advice[status]}" if advice.get(status) else ""
    error_types = {
        401: AuthenticationError,
        403: NotFoundError,
        404: NotFoundError,
        429: RateLimitError,
    }
    rejection = error_types.get(status, RequestRejectedError)(message)
    seconds = error.response.headers.get("Retry-After", "")
    if isinstance(rejection, RateLimitError) and seconds.isdigit():
        rejection.retry_after = float(seconds)
    return rejection


def _create_no_response_error(purpose: str, cause: str) -> NoResponseError:
    return NoResponseError(f"could not {purpose}: {cause}; run the command again to resume")
