"""A fake Kaggle server on loopback that stores uploads, mounts them and runs pushed scripts."""

import hashlib
import io
import json
import subprocess
import sys
import tempfile
import threading
import zipfile
from collections import Counter, defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch

from ftu.kaggle.rehearsal import create_sandbox_environment

USER = "dummy"
_PUBLIC_METHODS = ("GenerateAccessToken", "IntrospectToken")
_outcomes = {}  # the same script on the same inputs is run once in a test session


class StatusError(Exception):
    def __init__(self, code, message):
        self.code, self.message = code, message


def run_kernel(script, inputs, variables=()):
    """Run a script with `inputs`, a directory for each mount. Return its status, log and files."""
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for mount, directory in inputs.items():
            (root / "input" / mount).parent.mkdir(parents=True, exist_ok=True)
            (root / "input" / mount).symlink_to(directory)
        (root / "working").mkdir()
        (root / "script.py").write_text(script)
        environment = create_sandbox_environment(root) | {
            "OMP_NUM_THREADS": str(torch.get_num_threads())
        }
        done = subprocess.run(
            [sys.executable, root / "script.py"],
            cwd=root / "working",
            env=environment | dict(variables),
            capture_output=True,
            text=True,
            check=False,
        )
        files = {path.name: path.read_bytes() for path in (root / "working").iterdir()}
    return done.returncode, done.stdout + done.stderr, files


class FakeKaggleServer(ThreadingHTTPServer):
    """`faults[method]` lists the faults to inject into its next calls.

    A fault is "hang", "drop" (the request), "drop_response", "expire" (the OAuth token), a
    `StatusError`, or a replacement response.
    """

    def __init__(self, directory, competition):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.directory, self.competition = directory, competition
        self.blobs, self.datasets, self.submissions = {}, {}, []
        self.kernels, self.faults, self.calls = defaultdict(list), defaultdict(list), Counter()
        self.flat_mounts, self.mounts_first_version = False, False
        self.gives_gpu, self.token, self.crashes_hidden_run = True, "dummy-token", False
        self.closing = threading.Event()

    def dispatch_request(self, method, request):
        return getattr(
            self,
            "".join(
                f"_{character.lower()}" if character.isupper() else character
                for character in method
            ),
        )(request)

    def _introspect_token(self, request):
        return {"active": request["token"] == "dummy-token", "username": USER}

    def _generate_access_token(self, request):
        return {"token": self.token, "expiresIn": 43_200}

    def _start_blob_upload(self, request):
        self.blobs[token := str(len(self.blobs))] = [request["name"].replace("+", ""), None]
        return {"token": token, "createUrl": f"{self.url}/Put/{token}"}

    def _put(self, token, content):
        self.blobs[token][1] = content
        return {}

    def _create_dataset(self, request):
        self.datasets[request["slug"]] = {"private": request["isPrivate"], "versions": []}
        return self._create_dataset_version({"datasetSlug": request["slug"], "body": request})

    def _create_dataset_version(self, request):
        dataset, body = self._find_dataset(request), request["body"]
        assert len(body["files"]) <= 50
        directory = self.directory / request["datasetSlug"] / str(len(dataset["versions"]))
        directory.mkdir(parents=True)
        for name, content in (self.blobs[file["token"]] for file in body["files"]):
            if name.endswith(".zip"):
                zipfile.ZipFile(io.BytesIO(content)).extractall(
                    directory / name.removesuffix(".zip")
                )
            else:
                (directory / name).write_bytes(content)
        dataset["versions"].append(directory)
        dataset.update(description=body.get("description"), lag=2)
        return {"status": "Ok", "url": self.url}

    def _find_dataset(self, request):
        if request["datasetSlug"] not in self.datasets:
            raise StatusError(403, "Permission 'datasets.get' was denied")
        return self.datasets[request["datasetSlug"]]

    def _get_visible_version(self, dataset):
        """Return the previous version while a new one is still being processed."""
        return dataset["versions"][:-1] if dataset["lag"] else dataset["versions"]

    def _get_dataset(self, request):
        dataset = self._find_dataset(request)
        reply = {
            "isPrivate": dataset["private"],
            "currentVersionNumber": len(self._get_visible_version(dataset)),
        }
        if not dataset["lag"]:
            reply["description"] = dataset["description"]
        dataset["lag"] = max(dataset["lag"] - 1, 0)
        return reply

    def _get_dataset_status(self, request):
        return {
            "status": "READY"
            if self._get_visible_version(self._find_dataset(request))
            else "BLOBS_RECEIVED"
        }

    def _save_kernel(self, request):
        inputs = {
            f"competitions/{slug}": self.competition
            for slug in request.get("competitionDataSources", [])
        }
        for source in request["datasetDataSources"]:
            if not (dataset := self.datasets.get(source.partition("/")[2])):
                return {"invalidDatasetSources": [source]}
            inputs[f"datasets/{source}"] = self._get_visible_version(dataset)[
                0 if self.mounts_first_version else -1
            ]
        if self.flat_mounts:
            inputs = {mount.rpartition("/")[2]: directory for mount, directory in inputs.items()}
        content = hashlib.sha256(request["text"].encode())
        for mount, directory in inputs.items():
            for path in sorted(directory.rglob("*.*")):
                content.update(mount.encode() + path.read_bytes())
        # Scripts always run on the CPU, so `gives_gpu` only changes the reported device.
        variables = {} if self.gives_gpu else {"KAGGLE_KERNEL_RUN_TYPE": "Batch"}
        if (
            key := (content.digest(), self.gives_gpu or not request.get("enableInternet"))
        ) not in _outcomes:
            _outcomes[key] = run_kernel(request["text"], inputs, variables)
        status, log, files = _outcomes[key]
        if self.gives_gpu and "report.json" in files:
            files = files | {"report.json": files["report.json"].replace(b'"cpu"', b'"cuda:0"')}
        versions = self.kernels[request["slug"].partition("/")[2]]
        versions.append({"request": request, "outcome": (status, log, files), "polls": 0})
        return {"versionNumber": len(versions), "url": self.url}

    def _get_kernel(self, request):
        if not (versions := self.kernels.get(request["kernelSlug"])):
            raise StatusError(404, "Not found")
        source = versions[-1]["request"]["text"]
        return {"metadata": {"currentVersionNumber": len(versions)}, "blob": {"source": source}}

    def _find_kernel_version(self, request):
        return self.kernels[request["kernelSlug"]][int(request["versionLabel"][1:]) - 1]

    def _get_kernel_session_status(self, request):
        version = self._find_kernel_version(request)
        version["polls"] += 1
        if version["polls"] == 1:
            raise StatusError(404, "No status yet")
        ended = "ERROR" if version["outcome"][0] else "COMPLETE"
        return {"status": "RUNNING" if version["polls"] == 2 else ended}

    def _list_kernel_session_output(self, request):
        """One file a page."""
        _, log, files = self._find_kernel_version(request)["outcome"]
        page, names = int(request.get("pageToken") or 0), sorted(files)
        reply = {"log": json.dumps([{"stream_name": "stderr", "data": log}]), "files": []}
        for name in names[page : page + 1]:
            self.blobs[token := str(len(self.blobs))] = [name, files[name]]
            reply["files"].append({"fileName": name, "url": f"{self.url}/Get/{token}"})
        return reply | ({"nextPageToken": str(page + 1)} if page + 1 < len(names) else {})

    def _create_code_submission(self, request):
        version = self.kernels[request["kernelSlug"]][request["kernelVersion"] - 1]
        assert request["fileName"] in version["outcome"][2]
        assert not version["request"].get("enableInternet")
        ref = 1000 + len(self.submissions)
        self.submissions.append({"ref": ref, "description": request["submissionDescription"]})
        return {"ref": ref, "message": "submitted"}

    def _list_submissions(self, request):
        return {"submissions": self.submissions[::-1]}

    def _get_submission(self, request):
        done = {"status": "COMPLETE", "publicScore": "0.61", "privateScore": "0.52"}
        if self.calls["GetSubmission"] == 1:
            raise StatusError(404, "Not found")
        if self.crashes_hidden_run:
            done = {"status": "COMPLETE", "errorDescription": "Notebook Threw Exception"}
        return {"ref": request["ref"]} | (done if self.calls["GetSubmission"] > 2 else {})

    def _download_data_files(self, request):
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            for path in sorted(self.competition.rglob("*")):
                archive.write(path, path.relative_to(self.competition))
        self.blobs["data.zip"] = ["data.zip", content.getvalue()]
        raise StatusError(302, f"{self.url}/Get/data.zip")


class Handler(BaseHTTPRequestHandler):
    def handle_request(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        *_, parent_segment, last_segment = self.path.split("/")
        method = last_segment if self.command == "POST" else parent_segment
        server.calls[method] += 1
        fault = server.faults[method].pop(0) if server.faults[method] else None
        if fault == "hang":
            server.closing.wait()
        if fault in ("hang", "drop"):
            return
        if fault == "expire":
            server.token += "-next"
        try:
            self.check_credentials(method)
            if isinstance(fault, StatusError):
                raise fault
            if isinstance(fault, dict | bytes):
                reply = fault
            else:
                reply = self.build_reply(method, last_segment, body)
        except StatusError as error:
            location = {"Location": error.message} if error.code == 302 else {}
            self.reply(
                error.code, {"error": {"code": error.code, "message": error.message}}, location
            )
        else:
            if fault != "drop_response":
                self.reply(200, reply, {})

    def build_reply(self, method, token, body):
        if method == "Get":
            return self.server.blobs[token][1]
        if method == "Put":
            return self.server._put(token, body)
        return self.server.dispatch_request(method, json.loads(body))

    def check_credentials(self, method):
        header = self.headers.get("Authorization")
        if header is None and self.command == "POST" and method not in _PUBLIC_METHODS:
            raise StatusError(403, "Forbidden")
        bearer = (header or "").partition("Bearer ")[2]
        if bearer not in ("", self.server.token) and method != "GenerateAccessToken":
            raise StatusError(401, "Unauthenticated")

    do_GET = do_POST = do_PUT = handle_request  # noqa: N815

    def reply(self, status, content, headers):
        is_json = isinstance(content, dict)
        content = json.dumps(content).encode() if is_json else content
        headers["Content-Type"] = "application/json" if is_json else "application/zip"
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass
