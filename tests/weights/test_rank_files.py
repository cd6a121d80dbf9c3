"""Rank files of a real two-rank world that were mixed, swapped, thinned out or converted."""

import shutil

import pytest
import torch

from pytest_zero3.weights import assert_same_weights
from tests.weights.helpers import codes, only

OPTIM = [f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in (0, 1)]
MODEL = "mp_rank_00_model_states.pt"


def edit(file, change=lambda content: None):
    """Save it again through a file object, which leaves no name in the archive."""
    content = torch.load(file, weights_only=False)
    change(content)
    with open(file, "wb") as stream:
        torch.save(content, stream)


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("stage2", OPTIM[1:]),
        ("stage2", OPTIM),
        ("stage2", [MODEL]),
        ("stage2-sgd", OPTIM[1:]),
        ("stage3", OPTIM[:1]),
        ("stage3", [f"zero_pp_rank_1_{MODEL}"]),
        ("stage3", [f"zero_pp_rank_0_{MODEL}", f"zero_pp_rank_1_{MODEL}"]),
    ],
)
def test_files_from_an_earlier_step(made, tmp_path, name, files):
    tag = made.copy(f"{name}/global_step2", tmp_path)
    for file in files:
        shutil.copy(made / name / "global_step1" / file, tag)
    finding = only(tag)
    assert (finding.code, "different steps" in finding.message) == ("damaged-file", True)


def test_an_optimizer_behind_its_model_at_stage_3_may_have_been_reset(made, tmp_path):
    tag = made.copy("stage3/global_step2", tmp_path)
    for file in OPTIM:
        shutil.copy(made / "stage3" / "global_step1" / file, tag)
    assert (only(tag).code, only(tag).severity) == ("copies-disagree", "warning")


@pytest.mark.parametrize("name", ["stage2", "stage3"])
def test_a_file_of_a_run_with_other_settings(made, tmp_path, name):
    tag = made.copy(f"{name}/global_step2", tmp_path)
    edit(tag / OPTIM[1])
    assert codes(tag) == []
    edit(tag / OPTIM[1], lambda content: content["ds_config"].update(gradient_clipping=2.0))
    assert "different runs" in only(tag).message


@pytest.mark.parametrize("name", ["stage2-sgd", "stage3"])
def test_swapped_files(made, tmp_path, name):
    tag = made.copy(f"{name}/global_step2", tmp_path)
    for source, target in (OPTIM, OPTIM[::-1]):
        shutil.copy(made / name / "global_step2" / source, tag / target)
    assert OPTIM[1] in only(tag).found


@pytest.mark.parametrize("keeps_name", [True, False])
def test_one_ranks_file_copied_over_anothers(made, tmp_path, keeps_name):
    tag = made.copy("stage3/global_step2", tmp_path)
    shutil.copy(tag / OPTIM[0], tag / OPTIM[1])
    if not keeps_name:
        edit(tag / OPTIM[1])
    finding = only(tag)
    assert (finding.code, finding.path) == ("damaged-file", str(tag / OPTIM[1]))


def test_ranks_that_all_hold_nan_are_not_copies_of_each_other(made, tmp_path):
    def diverge(content):
        for flat in content["optimizer_state_dict"]["fp32_flat_groups"]:
            flat.data.fill_(float("nan"))

    tag = made.copy("stage3/global_step2", tmp_path)
    for name in OPTIM:
        edit(tag / name, diverge)
    assert "damaged-file" not in codes(tag)
    assert "non-finite" in codes(tag, values=True)


def test_a_hole_in_a_rank_file_fails_its_checksum(made, tmp_path):
    tag = made.copy("stage3/global_step2", tmp_path)
    flat = torch.load(tag / OPTIM[1], weights_only=False)["optimizer_state_dict"]
    data = flat["fp32_flat_groups"][0].detach().numpy().tobytes()[:16]
    (tag / OPTIM[1]).write_bytes((tag / OPTIM[1]).read_bytes().replace(data, bytes(16)))
    assert codes(tag) == []
    assert only(tag, values=True).path == str(tag / OPTIM[1])


def test_the_stage_2_model_file_alone_is_whole_but_cannot_resume(made, tmp_path):
    shutil.copy(made / "stage2" / "global_step2" / MODEL, tmp_path)
    assert codes(tmp_path, made.kept("stage2"), values=True) == ["cannot-resume"]


def test_a_stage_2_save_that_stopped_after_its_model_file_is_broken(made, tmp_path):
    folder = made.copy("stage2", tmp_path)
    for file in OPTIM:
        (folder / "global_step2" / file).unlink()
    assert codes(folder) == ["cannot-resume"]
    (folder / "latest").write_text("global_step1")
    assert codes(folder) == ["missing-file", "missing-file"]


def test_an_empty_latest_is_broken(made, tmp_path):
    (made.copy("stage3", tmp_path) / "latest").write_text("")
    assert only(tmp_path).message == "it names no tag"


@pytest.mark.parametrize("name", ["stage2", "stage3"])
def test_a_universal_checkpoint_is_read(made, tmp_path, name):
    folder = made.copy(f"{name}-universal", tmp_path)
    assert codes(folder, values=True) == []
    assert_same_weights(folder, made.kept(name))
    file = folder / "global_step2" / "zero" / "1.weight" / "fp32.pt"
    torch.save(torch.ones(18), file)
    assert (only(folder).code, only(folder).keys) == ("partial-tensors", ("1.weight",))
    file.unlink()
    assert (only(folder).code, only(folder).path) == ("missing-file", str(file))


@pytest.mark.parametrize(
    ("name", "lead", "found"),
    [("stage2", 1, []), ("stage3", 1, ["copies-disagree"]), ("stage3", 2, ["damaged-file"])],
)
def test_an_optimizer_may_be_the_one_step_ahead_that_old_releases_gave_it(
    made, tmp_path, name, lead, found
):
    def advance(content):
        outer = content["optimizer_state_dict"]
        inner = outer.get("optimizer_state_dict") or outer["base_optimizer_state"]
        for state in inner["state"].values():
            state["step"] += lead

    tag = made.copy(f"{name}/global_step2", tmp_path)
    for file in OPTIM:
        edit(tag / file, advance)
    assert codes(tag) == found
