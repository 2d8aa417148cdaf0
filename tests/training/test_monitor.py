import PIL.Image
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ftu.api.training import read_training_inputs
from ftu.errors import InputError
from ftu.files import read_json
from ftu.runs.metadata import History
from ftu.runs.run import Run
from ftu.training import monitor, preview
from ftu.training.preview import write_preview
from tests.helpers import build_tiny_config, record_calls, requires_cpu, train_folds


def test_tensorboard_logs_match_the_history(run):
    stored = Run.open(run)
    log = EventAccumulator(str(stored.layout.get_logs_directory(0))).Reload()
    history = read_json(stored.layout.get_history_file(0), History)

    def read_scalars(tag):
        return {event.step: event.value for event in log.Scalars(tag)}

    assert read_scalars("train/loss") == pytest.approx(dict(enumerate(history.loss, 1)), abs=1e-4)
    assert max(read_scalars("train/learning_rate").values()) == pytest.approx(1e-2, rel=0.01)
    assert min(read_scalars("train/samples_per_second").values()) > 0
    assert read_scalars("validation_dice/lung")[150] == pytest.approx(history.dice[150]["lung"])
    assert 0 < read_scalars("update_to_weight/body.segmentation_head.0.weight")[101] < 0.1
    assert "overlay/spleen" in log.Tags()["images"]


@pytest.mark.slow
@requires_cpu
def test_validation_does_not_change_the_weights(data, tmp_path, monkeypatch):
    runs = []
    for share in (0, 1):
        monkeypatch.setattr(monitor, "_VALIDATION_SHARE", share)
        train_folds(build_tiny_config("train.steps=10"), data, tmp_path / str(share), [0])
        runs.append(Run.open(tmp_path / str(share)))
    without_validation, with_validation = (
        len(read_json(run.layout.get_history_file(0), History).dice) for run in runs
    )
    assert without_validation == 1 < with_validation
    assert len({run.layout.get_weights_file(0).read_bytes() for run in runs}) == 1


def test_the_preview_has_a_row_for_each_organ_and_replaces_only_previews(data, tmp_path):
    for _ in range(2):
        write_preview(build_tiny_config(), read_training_inputs(data), tmp_path / "sheet.png")
    with PIL.Image.open(tmp_path / "sheet.png") as sheet:
        assert sheet.size == (8 * 196, 5 * (196 + 28))
        sheet.save(tmp_path / "mine.png")
    with pytest.raises(InputError, match="would be overwritten"):
        write_preview(build_tiny_config(), read_training_inputs(data), tmp_path / "mine.png")


def test_the_preview_draws_extra_slides_by_their_weight(
    two_organ_data, external_data, tmp_path, monkeypatch
):
    cells = record_calls(monkeypatch, preview, "_render_cell")
    for weight in (0.01, 100):
        config = build_tiny_config(f"train.extra_weight={weight}", "train.organs=['lung']")
        write_preview(
            config, read_training_inputs(two_organ_data, external_data), tmp_path / "sheet.png"
        )
    assert [len(crops.get_slide(sample_index).id) > 2 for crops, sample_index in cells] == [
        False
    ] * 8 + [True] * 8
