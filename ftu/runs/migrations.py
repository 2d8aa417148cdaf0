"""In-memory upgrades of the `run.json` of earlier formats. The stored files are not changed."""

from collections.abc import Mapping
from typing import Any

from ftu.files import hash_file, hash_value, read_json
from ftu.runs.layout import RunLayout
from ftu.runs.metadata import FoldAssignment

RUN_FORMAT = 3

_Manifest = dict[str, Any]
_KEYS_RENAMED_IN_FORMAT_3 = {
    "organs": "fold_organs",
    "amendments": "extra_slide_digests",
    "also_seen": "extra_fingerprints",
    "shares": "blend_weights",
    "made_from": "input_digest",
}


def migrate_manifest(
    manifest: _Manifest, slides: Mapping[str, FoldAssignment], layout: RunLayout
) -> _Manifest:
    """Return `manifest` in the current format."""
    for migrate in (_migrate_format_1, _migrate_format_2)[manifest["format"] - 1 :]:
        manifest = migrate(manifest, slides, layout)
    return manifest


def has_outdated_probabilities(layout: RunLayout, fold: int) -> bool:
    """Return whether format 2's in-place rescoring was interrupted before it reached `fold`."""
    return (layout.get_fold_directory(fold) / ".outdated").exists()


def _migrate_format_1(
    manifest: _Manifest, slides: Mapping[str, FoldAssignment], layout: RunLayout
) -> _Manifest:
    """Format 1 had five outputs, no list of trained organs, and one blend weight for each part."""
    config, kind = manifest["config"], manifest["kind"]
    excluded = [] if manifest["amendments"] or kind == "blend" else config["train"]["exclude"]
    included = [slide for slide_id, slide in slides.items() if slide_id not in excluded]
    organs = [
        sorted({slide.organ for slide in included if slide.fold != fold})
        for fold in range(1 if kind == "refit" else config["folds"]["count"])
    ]
    shares = [{slide.organ: share for slide in slides.values()} for share in manifest["shares"]]
    path = layout.thresholds_file
    thresholds = read_json(path, dict[str, Any]) if path.exists() else None
    tuned = kind != "refit" or not thresholds or thresholds["hpa"] != thresholds["hubmap"]
    return manifest | {"organs": organs, "shares": shares, "tuned": tuned}


def _migrate_format_2(
    manifest: _Manifest, _slides: Mapping[str, FoldAssignment], layout: RunLayout
) -> _Manifest:
    """Format 2 had other key names, and identified adaptation targets by directory name alone."""
    manifest = {_KEYS_RENAMED_IN_FORMAT_3.get(key, key): value for key, value in manifest.items()}
    if adaptation := manifest.get("adaptation"):
        thumbnail_hashes = sorted(map(hash_file, layout.targets_directory.glob("*.jpg")))
        manifest["adaptation"] = adaptation | {"target_digest": hash_value(thumbnail_hashes, 16)}
    return manifest | {"has_sources": False}
