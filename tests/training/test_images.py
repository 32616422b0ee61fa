"""How the training program finds, splits, reads and augments the images of a folder."""

import dataclasses
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from tests.training.runs import write_images
from training.batches import batches_in_order, own_batches
from training.config import Config
from training.failures import RunError
from training.image_folder import find_splits
from training.images import IMAGENET_MEAN, IMAGENET_STD, centre, read_rgb

pytestmark = pytest.mark.usefixtures("alone")


@pytest.fixture
def photos(tmp_path):
    return write_images(tmp_path / "photos", per_class=10)


def test_the_held_out_split_depends_on_the_names_alone(photos, tmp_path):
    training, validation, classes = find_splits(photos, Config())
    assert classes == ["blue", "green", "red"]
    assert validation.labels == [0, 0, 1, 1, 2, 2]
    assert len(training.names) == 24
    assert len({*training.names, *validation.names}) == 30
    moved = shutil.move(photos, tmp_path / "moved")
    assert find_splits(moved, Config(seed=1))[1].fingerprint() == validation.fingerprint()


def test_a_validation_folder_is_labelled_by_class_name(photos, tmp_path):
    other = write_images(tmp_path / "val", per_class=2, classes=["red"])
    training, validation, _ = find_splits(photos, Config(validation_data=other))
    assert (len(training.names), validation.labels, validation.root) == (30, [2, 2], other)
    (other / "red").rename(other / "Red")
    with pytest.raises(RunError, match=r"val/Red is a class that .*photos lacks"):
        find_splits(photos, Config(validation_data=other))


def test_other_files_are_left_out_and_mentioned(photos, capsys):
    (photos / ".ipynb_checkpoints").mkdir()
    (photos / "red/nested").mkdir()
    for name in ["red/._0.png", "red/Thumbs.db", "red/raw.heic", "red/nested/A.JPG"]:
        (photos / name).touch()
    training, validation, classes = find_splits(photos, Config())
    names = training.names + validation.names
    assert (len(classes), len(names), "red/nested/A.JPG" in names) == (3, 31, True)
    assert "1 file(s) that are no class's image, such as 'red/raw.heic'" in capsys.readouterr().out


def test_a_folder_of_the_wrong_shape_is_explained(photos, tmp_path):
    def refusal(root, **settings):
        with pytest.raises(RunError) as error:
            find_splits(root, Config(**settings))
        return str(error.value)

    assert "absent: No such file" in refusal(tmp_path / "absent")
    assert "needs a sub-folder for each class, but has none" in refusal(photos / "red")
    assert "but has only photos" in refusal(tmp_path)
    assert "held_out 0.01 leaves no image" in refusal(photos, held_out=0.01)
    (photos / "red").rename(photos / "train")
    (photos / "blue").rename(photos / "val")
    assert f"set data to {photos / 'train'}" in refusal(photos)
    (photos / "empty").mkdir()
    assert "empty holds no image" in refusal(photos)


def test_splits_are_not_taken_for_classes_in_any_case(tmp_path):
    for split in ("Train", "TEST"):
        write_images(tmp_path / split, per_class=5)
    with pytest.raises(RunError, match=f"splits TEST, Train, .* set data to {tmp_path / 'Train'},"):
        find_splits(tmp_path, Config())


def test_validation_images_inside_the_training_folder_are_refused(photos, tmp_path):
    inside = write_images(photos / "val", per_class=2)
    (tmp_path / "link").symlink_to(inside)
    for path in (inside, tmp_path / "link"):
        with pytest.raises(RunError, match=f"validation_data {path} lies inside data {photos}"):
            find_splits(photos, Config(validation_data=path))


def test_links_are_followed_but_not_to_a_folder_twice(photos, tmp_path):
    (photos / "red/more").symlink_to(write_images(tmp_path / "more", per_class=5) / "red")
    assert sum(len(split.names) for split in find_splits(photos, Config())[:2]) == 35
    (photos / "red/up").symlink_to("..")
    with pytest.raises(RunError, match=f"{photos / 'red/up'} is {photos} again"):
        find_splits(photos, Config())


RUN = [".lock", "checkpoint.pt", "curves.png", "metrics.jsonl"]


def write_run(folder, names=RUN):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).touch()
    return folder


@pytest.mark.parametrize("place", [".", "run", "runs/first/a", "red/run"])
@pytest.mark.parametrize(
    ("names", "is_own"),
    [
        (RUN, True),
        ([], True),
        (RUN, False),
        (RUN[:1], False),
        (RUN[2:], False),
        ([".lock", "best.pt"], False),
        ([".lock", ".checkpoint.pt.partial"], False),
    ],
)
def test_a_runs_folder_among_the_images_changes_nothing(photos, tmp_path, place, names, is_own):
    validation = write_images(tmp_path / "val", per_class=2)
    config = Config(validation_data=validation)
    expected = find_splits(photos, config)
    write_run(validation / place)
    own = photos / place if is_own else None
    write_run(photos / place, names)
    assert find_splits(photos, dataclasses.replace(config, output=own)) == expected


def test_nor_does_a_link_to_one_or_a_folder_that_will_hold_one(photos, tmp_path):
    expected = find_splits(photos, Config())
    for name in ("latest", "red/best"):
        (photos / name).symlink_to(write_run(tmp_path / "elsewhere"))
    (photos / "runs").mkdir()
    (tmp_path / "link").symlink_to(photos / "runs")
    assert find_splits(photos, Config(output=tmp_path / "link/new")) == expected


def test_a_folder_of_runs_that_an_image_makes_a_class_is_named(photos, capsys):
    write_run(photos / "runs/first")
    assert "runs" not in find_splits(photos, Config())[2]
    assert "counts as a class" not in capsys.readouterr().out
    write_run(photos / "runs", ["comparison.png"])
    assert "runs" in find_splits(photos, Config())[2]
    assert "since it holds 1 image(s), such as 'runs/comparison.png'" in capsys.readouterr().out


def test_a_folder_that_is_both_a_runs_and_a_classs_is_refused(photos):
    write_run(photos / "red", ["curves.png"])  # alone, this is an image like any other
    write_run(photos / "blue", [".lock"])
    assert sum(len(split.names) for split in find_splits(photos, Config())[:2]) == 31
    with pytest.raises(RunError, match=f"{photos / 'red'} is a run's output folder, but also"):
        find_splits(photos, Config(output=photos / "red"))
    write_run(write_run(photos / "run") / "plots", ["confusion.png"])
    with pytest.raises(RunError, match=r"also holds images such as run/plots/confusion\.png"):
        find_splits(photos, Config())


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


@pytest.mark.parametrize(
    ("shape", "roundings"),
    [
        *[(each, 0) for each in [(1, 1), (9, 7), (75, 100), (500, 333), (1280, 40)]],
        *[(each, 1) for each in [(2000, 1), (1, 2001), (333, 7), (50, 6000), (4001, 90)]],
    ],
)
def test_validation_takes_the_centre_that_torchvision_does(shape, roundings):
    """Only a strip may differ, and by one of the 255 levels."""
    expected = v2.CenterCrop(28)(v2.Resize(32)(noise(*shape)))
    assert np.abs(np.asarray(centre(noise(*shape), 28), int) - expected).max() <= roundings


@pytest.mark.parametrize("shape", [(2000, 1), (1, 2000)])
def test_a_strip_is_never_enlarged_whole(photos, monkeypatch, shape):
    config = Config(data=photos, workers=0)
    validation = find_splits(photos, config)[1]
    noise(*shape).save(photos / validation.names[0])
    sizes, resize = [], Image.Image.resize

    def noting_size(image, size, *rest, **options):
        sizes.append(size)
        return resize(image, size, *rest, **options)

    monkeypatch.setattr(Image.Image, "resize", noting_size)
    next(batches_in_order(validation, config, slice(1)))
    assert sizes == [(224, 224)]


@pytest.mark.parametrize(
    ("model", "mean", "std"),
    [
        ("timm/vit_tiny_patch16_224.augreg_in21k", [0.5] * 3, [0.5] * 3),
        ("timm/vit_tiny_patch16_224", IMAGENET_MEAN, IMAGENET_STD),
    ],
)
def test_pretrained_weights_get_their_own_mean_and_deviation(photos, model, mean, std):
    pytest.importorskip("timm")
    for path in photos.glob("*/*"):
        Image.new("RGB", (8, 8), "white").save(path)
    config = Config(model=model, data=photos, image_size=8, workers=0)
    data = find_splits(photos, config)[0]
    for batches in own_batches(data, config, 1), batches_in_order(data, config, slice(1)):
        pixel = next(batches).images[0, :, 0, 0]
        torch.testing.assert_close(pixel, (1 - torch.tensor(mean)) / torch.tensor(std))


@pytest.mark.parametrize("content", [b"P5 1 1 65535\n\x40\x00", b"P5 1 1 1023\n\x01\x00"])
def test_a_deep_pgm_is_scaled_to_its_range(tmp_path, content):
    (tmp_path / "deep.pgm").write_bytes(content)
    assert read_rgb(tmp_path / "deep.pgm").getpixel((0, 0)) == (64, 64, 64)


def test_32_bit_pixels_are_refused(tmp_path):
    Image.new("I", (4, 4), 7).save(tmp_path / "deep.tiff")
    with pytest.raises(ValueError, match="no fixed range"):
        read_rgb(tmp_path / "deep.tiff")


def palette_image():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return image


@pytest.mark.parametrize(
    ("image", "name", "options", "expected"),
    [
        (Image.new("L", (4, 4), 77), "grey.png", {}, (77, 77, 77)),
        (Image.new("1", (4, 4), 1), "bits.png", {}, (255, 255, 255)),
        (Image.fromarray(np.full((4, 4), 0x4000, np.uint16)), "deep.png", {}, (64, 64, 64)),
        (Image.new("RGBA", (4, 4), (10, 20, 30, 255)), "opaque.png", {}, (10, 20, 30)),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "clear.png", {}, (255, 255, 255)),
        (Image.new("LA", (4, 4), (0, 51)), "faint.png", {}, (204, 204, 204)),
        (palette_image(), "palette.gif", {}, (10, 20, 30)),
        (palette_image(), "palette.png", {"transparency": 1}, (255, 255, 255)),
        (Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "print.tiff", {}, (0, 255, 255)),
    ],
)
def test_each_kind_of_pixel_is_read_as_it_looks(tmp_path, image, name, options, expected):
    image.save(tmp_path / name, **options)
    assert read_rgb(tmp_path / name).getpixel((0, 0)) == expected


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was on its side
    Image.new("RGB", (8, 4)).save(tmp_path / "photo.jpg", exif=exif)
    assert read_rgb(tmp_path / "photo.jpg").size == (4, 8)


def test_a_batch_depends_on_its_step_and_not_on_the_workers(photos):
    config = Config(data=photos, image_size=16, batch_size=12, epochs=2, workers=0)
    data = find_splits(photos, config)[0]
    whole = list(own_batches(data, config, steps_per_epoch=2))
    rest = list(own_batches(data, dataclasses.replace(config, workers=2), 2, first_step=1))
    torch.testing.assert_close(rest, whole[1:], rtol=0, atol=0)
    # Both epochs hold every image, and augment it differently.
    sums = {image.sum().item() for batch in whole for image in batch.images}
    assert len(sums) == 48
