import pytest

from ftu.config import list_presets, load_config, parse_config, parse_variations
from ftu.errors import InputError


def test_presets_load_and_round_trip_through_json():
    assert list_presets() == [
        "best",
        "cpu",
        "cpu-long",
        "demo",
        "dino",
        "notebook",
        "t4",
        "texture",
        "winner-1",
        "winner-2",
        "winner-3",
    ]
    for config in map(load_config, list_presets()):
        assert parse_config(config.model_dump(mode="json")) == config


def test_overrides_are_typed_and_take_precedence_over_the_file(tmp_path):
    file = tmp_path / "mine.toml"
    file.write_bytes("\ufeff[train]\r\nsteps = 7\r\nlr = 0.1\r\n".encode())
    overrides = ["train.lr=3e-4", "model.encoder = tu-resnet18", "folds.by_donor=True"]
    config = load_config(file, overrides)
    assert (config.train.steps, config.train.lr) == (7, 3e-4)
    assert (config.model.encoder, config.folds.by_donor) == ("tu-resnet18", True)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=3", "did you mean 'train.steps'"),
        ("trian.lr=1", "did you mean 'train.lr'"),
        ("lr=1", "did you mean 'train.lr'"),
        ("train.encoder=x", "did you mean 'model.encoder'"),
        ("train.lr", "KEY=VALUE"),
        ("train.lr=fast", "train.lr = 'fast'"),
        ("train.lr=nan", "train.lr"),
        ("train.crop=10", "train.crop"),
        ("train.organs=kidny", "did you mean 'kidney'"),
        ("train.losses.focal=-1", "train.losses.focal"),
        ("folds.count=1", "--fold 0"),
        ("model.encoder=tu-hf-hub:someone/model", "model.encoder"),
    ],
)
def test_invalid_values_are_reported_with_their_cause(override, message):
    with pytest.raises(InputError, match=message):
        load_config("cpu", [override])


def test_all_errors_are_reported_together():
    with pytest.raises(InputError, match=r"(?s)train\.stepz.*train\.lr"):
        parse_config({"train": {"stepz": 1, "lr": -1}})


def test_an_unknown_preset_and_invalid_toml_are_rejected(tmp_path):
    with pytest.raises(InputError, match="did you mean 'demo'"):
        load_config("deom")
    (tmp_path / "broken.toml").write_text("[train\n")
    with pytest.raises(InputError, match="not valid TOML"):
        load_config(tmp_path / "broken.toml")


def test_nested_tables_accept_single_key_overrides(tmp_path):
    (tmp_path / "mine.toml").write_text(
        "[train.losses]\nbce = 1\ntversky = {weight = 2, alpha = 0.3}"
    )
    config = load_config(tmp_path / "mine.toml", ["train.losses.tversky.beta=0.7"])
    assert config.flatten_settings()["train.losses"] == {
        "bce": {"weight": 1},
        "tversky": {"weight": 2, "alpha": 0.3, "beta": 0.7},
    }
    assert repr(parse_config({"train.lr": 0.5})) == "Config(train.lr=0.5)"


def test_values_to_vary_are_typed():
    texts = ["train.lr=1e-3, 3e-3", "model.encoder=tu-a,tu-b", "predict.scales=[1],[1, 2]"]
    assert list(parse_variations(texts).values()) == [[1e-3, 3e-3], ["tu-a", "tu-b"], [[1], [1, 2]]]
