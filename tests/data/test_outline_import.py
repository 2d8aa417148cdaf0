"""Outlines as QuPath exports them."""

import gzip
import json
import zipfile
from pathlib import Path

import pytest

from tests.helpers import assert_failure, assert_success


def build_feature(left, top, width, height=None, classification=None, **properties):
    right, bottom = left + width, top + (height or width)
    ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
    properties = {"objectType": "annotation", "classification": classification} | properties
    return {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": [ring]},
        "properties": properties,
    }


def build_units(first=None, second=None, **properties):
    return [
        build_feature(20, 20, 40, None, first, **properties),
        build_feature(100, 60, 40, None, second, **properties),
    ]


def write_label(name, features):
    Path("labels", name).write_text(json.dumps({"type": "FeatureCollection", "features": features}))


GLOMERULUS = {"name": "Glomerulus"}
UNITS = build_units(GLOMERULUS, GLOMERULUS)
TISSUE = build_feature(5, 5, 190, 150, {"name": "Tissue"})
REGION = build_feature(10, 10, 150, 120)
TWO_UNITS = {
    "derived class": build_units(GLOMERULUS, {"names": ["Glomerulus", "Sclerotic"]}),
    "derived class as text": [TISSUE, *build_units(GLOMERULUS, {"name": "Glomerulus: Sclerotic"})],
    "plural": [TISSUE, *build_units({"name": "glomeruli"}, GLOMERULUS)],
    "one unclassified unit": build_units(GLOMERULUS, None),
    "unclassified region": [REGION, *build_units()],
    "unclassified region around classified units": [REGION, *UNITS],
    "ignored class": [build_feature(10, 10, 150, 120, {"name": "Region*"}), *build_units()],
    "cells": [*UNITS, build_feature(5, 120, 6, None, GLOMERULUS, objectType="cell")],
    "tiles": [*build_units(), build_feature(150, 110, 40, objectType="tile")],
    "nuclei": [*UNITS, build_feature(5, 120, 6, objectType="detection")],
    "detections": [REGION, *build_units(GLOMERULUS, GLOMERULUS, objectType="detection")],
    "child objects": [build_feature(5, 5, 190, 150, {"name": "Tissue"}, childObjects=UNITS)],
    "numeric class": build_units({"name": 1}, 1),
}


@pytest.mark.parametrize("case", TWO_UNITS)
def test_only_units_become_foreground(run_import, read_imported, case):
    write_label("a.geojson", TWO_UNITS[case])
    assert_success(run_import())
    mask, unit_count = read_imported()
    assert (mask.sum(), unit_count) == (3200, 2)


@pytest.mark.parametrize("other_class", ["Tissue", "Artery"])
def test_the_class_is_chosen_across_files(run_import, read_imported, other_class):
    other = build_feature(5, 5, 190, 150, {"name": other_class})
    write_label("a.geojson", UNITS)
    write_label("b.geojson", [other])
    assert_success(run_import())
    assert [read_imported(name)[0].sum() for name in "ab"] == [3200, 0]


@pytest.mark.parametrize(
    ("class_names", "area"),
    [("Glomerulus", 1600), ("sclerotic", 1600), ("Glomerulus,unclassified", 3200)],
)
def test_class_selects_base_derived_and_unclassified_outlines(
    run_import, read_imported, class_names, area
):
    write_label("a.geojson", build_units({"names": ["Glomerulus", "Sclerotic"]}, None))
    assert_success(run_import("--class", class_names))
    assert read_imported()[0].sum() == area


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        ([TISSUE], [], "--class"),
        ([REGION], [], "large enough to be a region"),
        (UNITS, ["--class=Crypt"], "no outline has the class"),
        ([build_feature(-90, 20, 40, None, GLOMERULUS)], [], "outside its 160 x 200 image"),
        ([build_feature(20, -90, 40, None, GLOMERULUS)], [], "outside its 160 x 200 image"),
        ([{"type": "Point", "coordinates": [5, 5]}], [], "only points or lines"),
    ],
)
def test_ambiguous_outlines_are_rejected(run_import, features, options, message):
    write_label("a.geojson", features)
    assert_failure(run_import(*options), message)


@pytest.mark.parametrize(
    "name", ["b.geojson.gz", "b.zip", "b.geojson.zip", "export/b.geojson", "b/annotations.json"]
)
def test_compressed_and_nested_labels_are_read(run_import, read_imported, name):
    write_label("a.geojson", UNITS)
    content, path = Path("labels/a.geojson").read_bytes(), Path("labels", name)
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("b.geojson", content)
    else:
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    assert "2 training slides" in assert_success(run_import())
    assert read_imported("b")[0].sum() == 3200


def test_vertices_may_have_a_z_coordinate(run_import, read_imported):
    write_label(
        "a.geojson",
        [{"type": "Polygon", "coordinates": [[[0, 0, 1], [9, 0, 1], [9, 9, 1], [0, 9, 1]]]}],
    )
    assert_success(run_import())
    assert read_imported()[0].sum() == 81


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.xml", "<ASAP_Annotations/>", "format XML"),
        ("b.qpdata", "", "format QPDATA"),
        ("b_mask.npy", "", "format NPY"),
        ("b.json", '{"shapes": []}', "LabelMe"),
        ("b.json", '{"annotations": []}', "COCO"),
    ],
)
def test_other_label_formats_are_rejected_by_name(run_import, name, content, message):
    write_label("a.geojson", UNITS)
    Path("labels", name).write_text(content)
    assert_failure(run_import(), message)
