"""Runs the ftu command in a child process that can reach only the fake Kaggle server."""

import os
import sys

from kagglesdk import kaggle_env

from ftu.cli import app, kaggle
from ftu.kaggle import client, submitting, transport


def reject_external_hosts(event, arguments):
    if event == "socket.getaddrinfo":
        assert arguments[0] == "127.0.0.1", arguments
    if event == "socket.connect":
        assert arguments[1][0] == "127.0.0.1", arguments


def run_command(url, arguments, environment, working_directory, output_paths):
    sys.addaudithook(reject_external_hosts)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(working_directory)
    for descriptor, path in enumerate(output_paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)

    kaggle_env._env_to_endpoint.update(dict.fromkeys(kaggle_env._env_to_endpoint, url))
    client.MIN_POLL_SECONDS = client.MAX_POLL_SECONDS = 0.01
    client.RETRY_TIMEOUT_SECONDS = float(os.environ.get("RETRY_TIMEOUT_SECONDS", 60))
    transport.REQUEST_TIMEOUT_SECONDS = float(os.environ.get("REQUEST_TIMEOUT_SECONDS", 120))
    transport.MAX_ATTEMPTS = 2
    submitting.LISTING_DELAY_SECONDS = 0
    if os.environ["REHEARSE"] == "no":
        submitting.rehearse_bundle = kaggle._print_rehearsal = lambda *_, **__: None
    sys.argv = ["ftu", *arguments]
    app.run_app()
