import shutil

import pytest
import torch
from PIL import Image
from torchvision import datasets, transforms

import datafiles
from decentsgd import data
from decentsgd.data import folders
from decentsgd.errors import InputError

FINISH = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]


def assert_equals_torchvision(samples, folder, steps):
    theirs = datasets.ImageFolder(folder, transforms.Compose(steps))
    ours = next(samples.batches([range(len(samples))]))
    torch.testing.assert_close(list(ours), torch.utils.data.default_collate(list(theirs)))


@pytest.mark.parametrize(("name", "folder", "classes"), [("imagenet", "CLS-LOC", 1000), ("folder", ".", 3)])
def test_large_images_get_the_imagenet_recipe(name, folder, classes, tmp_path):
    datafiles.write_image_folder(tmp_path / folder, 6, 3, shape=(3, 100, 130), suffix=".JPEG")
    Image.new("L", (90, 300)).save(tmp_path / folder / "val/n00000001/grey.JPEG")
    loaded = data.load(name, tmp_path)
    assert (loaded.shape, loaded.classes) == ((3, 224, 224), classes)
    steps = [transforms.Resize(256), transforms.CenterCrop(224), *FINISH]
    assert_equals_torchvision(loaded.test, tmp_path / folder / "val", steps)
    assert_equals_torchvision(loaded.train, tmp_path / folder / "train", steps)
    first, second, third = (x for x, _ in loaded.train.batches([[0, 1]] * 3, seeds=[1, 2, 1]))
    assert first.shape == (2, 3, 224, 224)
    assert torch.equal(first, third) and not torch.equal(first, second)


@pytest.mark.parametrize("fits_in_memory", [True, False])
def test_small_images_keep_their_size(fits_in_memory, tmp_path, monkeypatch):
    datafiles.write_image_folder(tmp_path)
    if not fits_in_memory:
        monkeypatch.setattr(folders, "_LARGEST_SET_IN_MEMORY", 1000)
    loaded = data.load("folder", tmp_path)
    assert (loaded.shape, loaded.classes) == ((3, 20, 24), 3)
    assert_equals_torchvision(loaded.train, tmp_path / "train", FINISH)
    if fits_in_memory:
        shutil.rmtree(tmp_path / "train")
    first, second = (x for x, _ in loaded.train.batches([range(8)] * 2, seeds=[1, 2]))
    assert first.shape == (8, 3, 20, 24) and not torch.equal(first, second)


def test_grey_images_have_one_channel_and_are_not_mirrored(tmp_path):
    datafiles.write_image_folder(tmp_path, shape=(1, 12, 12))
    loaded = data.load("folder", tmp_path)
    first, second = (x for x, _ in loaded.train.batches([range(8)] * 2, seeds=[1, 2]))
    assert first.shape == (8, 1, 12, 12) and torch.equal(first, second)


def test_without_a_test_folder_every_tenth_image_is_held_out(tmp_path):
    datafiles.write_image_folder(tmp_path, 30)
    loaded = data.load("folder", tmp_path / "train")
    assert (len(loaded.train), loaded.test.labels.tolist()) == (27, [0, 1, 2])
    assert not {image.tobytes() for image in loaded.train.images} & {i.tobytes() for i in loaded.test.images}


def test_a_class_may_be_called_train(tmp_path):
    datafiles.write_image_folder(tmp_path)
    (tmp_path / "train/n00000000").rename(tmp_path / "train/train")
    assert data.load("folder", tmp_path / "train").classes == 3


def test_classes_keep_their_numbers_when_the_test_folder_lacks_one(tmp_path):
    datafiles.write_image_folder(tmp_path)
    shutil.rmtree(tmp_path / "val/n00000000")
    assert data.load("folder", tmp_path).test.labels.tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("imagenet", shutil.rmtree, "looked for train/CLASS/ and val/CLASS/ in {root} or"),
        ("folder", shutil.rmtree, "looked for images as {root}/CLASS/FILE: No such file"),
        ("folder", lambda root: shutil.rmtree(root / "val"), "no test images beside {root}/train"),
        ("folder", lambda root: (root / "val/cat").mkdir(), "{root}/val/cat is not a class of the training"),
        ("folder", lambda root: (root / "train/cat").mkdir(), "{root}/train/cat has no images"),
        (
            "folder",
            lambda root: (root / "val/n00000001/x.png").touch(),
            "cannot read the image {root}/val/.*x.png",
        ),
    ],
)
def test_a_bad_folder_is_explained(name, spoil, message, tmp_path):
    datafiles.write_image_folder(tmp_path / "root")
    spoil(tmp_path / "root")
    with pytest.raises(InputError, match=message.format(root=tmp_path / "root")):
        data.load(name, tmp_path / "root")


@pytest.mark.parametrize("workers", [0, 1])
def test_an_image_found_damaged_during_training_is_named_in_one_line(workers, tmp_path):
    datafiles.write_image_folder(tmp_path, 3, 3, suffix=".JPEG")
    path = next((tmp_path / "train/n00000002").iterdir())
    path.write_bytes(path.read_bytes()[:-50])
    batches = data.load("imagenet", tmp_path).train.batches([[0, 1, 2]], workers=workers)
    with pytest.raises(InputError, match=f"^cannot read the image {path}: .*replace it, .*lost an image.$"):
        next(batches)
