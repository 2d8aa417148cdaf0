"""The official client's `KaggleApi`, with a timeout on every request, which it lacks."""

import importlib
import threading
from concurrent.futures import Future
from pathlib import Path
from types import ModuleType
from typing import Any

import requests
from requests.adapters import HTTPAdapter

REQUEST_TIMEOUT_SECONDS = 60.0
MAX_ATTEMPTS = 3
_MIN_IMPORT_SECONDS = 10


class _TimeoutAdapter(HTTPAdapter):
    def send(self, request: Any, *arguments: Any, **options: Any) -> requests.Response:
        options["timeout"] = REQUEST_TIMEOUT_SECONDS
        return super().send(request, *arguments, **options)


def add_timeout(sdk_client: Any) -> Any:
    """Mount a timeout on the session of a `kagglesdk` client, and return the client."""
    http_client = sdk_client.http_client()
    http_client._init_session()
    for scheme in ("http://", "https://"):
        http_client._session.mount(scheme, _TimeoutAdapter())
    return sdk_client


def create_api() -> Any:
    """Return an unauthenticated `KaggleApi`."""
    module = _import_api_module()

    class KaggleApiWithTimeout(module.KaggleApi):  # type: ignore[name-defined]
        MAX_UPLOAD_RESUME_ATTEMPTS = MAX_ATTEMPTS

        def build_kaggle_client(self) -> Any:
            return add_timeout(super().build_kaggle_client())

        def with_retry(self, function: Any) -> Any:
            return super().with_retry(function, max_retries=MAX_ATTEMPTS)

        def upload_complete(self, path: str, url: str, quiet: bool, resume: bool = False) -> int:
            """Upload one file. The base method uses a session of its own, without a timeout."""
            results = module.ResumableUploadResult
            try:
                with Path(path).open("rb") as file:
                    response = requests.put(url, file, timeout=REQUEST_TIMEOUT_SECONDS)
            except requests.RequestException:
                return results.INCOMPLETE
            if response.status_code == 503:
                return results.INCOMPLETE
            return results.COMPLETE if response.ok else results.FAILED

    return KaggleApiWithTimeout()


def _import_api_module() -> ModuleType:
    """Import the client in a thread, since `import kaggle` authenticates without a timeout."""
    future: Future[ModuleType] = Future()

    def import_module() -> None:
        try:
            future.set_result(importlib.import_module("kaggle.api.kaggle_api_extended"))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=import_module, daemon=True).start()
    try:
        return future.result(max(REQUEST_TIMEOUT_SECONDS, _MIN_IMPORT_SECONDS))
    except TimeoutError:
        raise requests.Timeout from None
