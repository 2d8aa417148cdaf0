"""A `sitecustomize` module that blocks the network, and the packages that Kaggle lacks.

Every Python process of a rehearsal imports it, so the limits also reach worker processes. It shows
that a kernel needs neither; it is no defence against a hostile script.
"""

import json
import os
import socket
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

SETTINGS_VARIABLE = "FTU_SANDBOX"
_LOOKUP_EVENTS = ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")
_SEND_EVENTS = ("socket.connect", "socket.sendto", "socket.sendmsg")


def block_network(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _LOOKUP_EVENTS or (event in _SEND_EVENTS and arguments[0].family.name != "AF_UNIX"):
        raise socket.gaierror(socket.EAI_AGAIN, "this kernel has no network")


def is_standard_library(path: Path) -> bool:
    roots = Path(sysconfig.get_path("stdlib")), Path(sys.base_prefix, "DLLs")
    is_package_directory = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return any(map(path.is_relative_to, roots)) and not is_package_directory


def install_limits(settings: dict[str, Any]) -> None:
    """Hide every module in the local package directories, unless `settings` allows it."""
    sys.path += [entry for entry in settings["path"] if entry not in sys.path]
    local_path, allowed = list(sys.path), set(settings["allowed"])
    hidden = {entry for entry in local_path if not is_standard_library(Path(entry))}

    class RestrictedFinder(PathFinder):
        @classmethod
        def find_spec(
            cls, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
        ) -> ModuleSpec | None:
            if fullname in settings["substituted"]:
                path = local_path
            elif path is None and fullname not in allowed:
                path = [entry for entry in sys.path if entry not in hidden]
            return super().find_spec(fullname, path, target)

    sys.meta_path[sys.meta_path.index(PathFinder)] = RestrictedFinder
    sys.addaudithook(block_network)


if __name__ == "sitecustomize":
    install_limits(json.loads(os.environ[SETTINGS_VARIABLE]))
