"""Which folders are parts and classes, which files count, and what the user is told."""

import shutil

import numpy as np
import pytest
from PIL import Image

import datafiles
from decentsgd import data
from decentsgd.data.samples import label_fingerprint
from decentsgd.errors import InputError


def tree(root, *folders):
    """The k-th folder gets 10 + k different images, so that a count tells which folders were read."""
    rng = np.random.default_rng(0)
    for number, folder in enumerate(folders):
        (root / folder).mkdir(parents=True)
        for index in range(10 + number):
            Image.fromarray(rng.integers(256, size=(4, 4), dtype=np.uint8)).save(
                root / folder / f"{index}.png"
            )
    return root


def parts(*names):
    return [f"{name}/{label}" for name in names for label in ("cat", "dog")]


@pytest.mark.parametrize(
    ("names", "sizes", "unused"),
    [
        (("trainval", "test"), (21, 25), None),
        (("Train_Val", "Test"), (21, 25), None),
        (("trainval", "val", "test"), (21, 29), "'val'"),
        (("train", "trainval", "test"), (21, 29), "'trainval'"),
        (("train", "train_eval", "validation_set"), (21, 29), "'train_eval'"),
        (("Training", "Testing"), (21, 25), None),
        (("train", "val", "test"), (21, 25), "'test'"),
        (("seg_train/seg_train", "seg_test/seg_test"), (21, 25), None),
        (("train", "test", "__MACOSX/train"), (21, 25), None),
    ],
)
def test_the_test_part_is_never_one_that_is_trained_on(names, sizes, unused, tmp_path):
    loaded = data.load("folder", tree(tmp_path, *parts(*names)))
    assert (len(loaded.train), len(loaded.test), loaded.classes) == (*sizes, 2)
    assert [note.split("not used: ")[1] for note in loaded.notes] == ([unused] if unused else [])


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (parts("trainval"), "no test images beside"),
        (parts("trainval", "val"), "no test images beside .*trainval: looked for test/CLASS/FILE"),
        (parts("train", "trainval"), "no test images beside"),
        (parts("learn", "test"), "test is named like a part"),
        (["train", "test1"], "test1 is named like a part"),
        (["cat", "dog", *parts("extra")], "extra would be taken for a class, but holds the classes 'cat'"),
        (parts("train", "train/more", "val"), "more would be taken for a class"),
        (parts("pets"), "pets is the only class"),
    ],
)
def test_a_part_is_not_taken_for_a_class(folders, message, tmp_path):
    with pytest.raises(InputError, match=message):
        data.load("folder", tree(tmp_path, *folders))


@pytest.mark.parametrize(
    ("folders", "note"),
    [
        (["invalid", "valid"], "valid is named like a part of a data set, but is taken for a class"),
        (parts("a", "b"), "the classes are 'a', 'b', and their folders 'cat', 'dog' are pooled"),
    ],
)
def test_a_doubtful_class_is_noted(folders, note, tmp_path):
    loaded = data.load("folder", tree(tmp_path, *folders))
    assert loaded.classes == 2 and note in loaded.notes[0]


def test_one_class_spelled_in_several_ways_is_one_class(tmp_path):
    folders = ["train/A", "train/a", "train/cafe\u0301", "train/caf\u00e9", "train/dog"]
    loaded = data.load("folder", tree(tmp_path, *folders, "val/Dog", "val/caf\u00e9 "))
    assert np.bincount(loaded.train.labels).tolist() == [10, 11, 12 + 13, 14]
    assert np.bincount(loaded.test.labels).tolist() == [0, 0, 16, 15]
    with pytest.raises(InputError, match="dog differs from 'Dog' only in case"):
        data.load("folder", tree(tmp_path, "train/Dog"))


def test_an_image_that_differs_from_the_small_rest_is_made_like_them(tmp_path):
    tree(tmp_path, *parts("train", "test"))
    Image.new("RGB", (4, 4)).save(tmp_path / "test/cat/colour.png")
    Image.new("L", (9, 9)).save(tmp_path / "test/cat/large.png")
    loaded = data.load("folder", tmp_path)
    assert loaded.shape == (1, 4, 4) and "made 4×4 and grey like the rest: 2 images" in loaded.notes[0]


def test_copies_of_training_images_are_not_tested_on_and_linked_parts_are_refused(tmp_path):
    tree(tmp_path, *parts("train", "test"))
    shutil.copy(tmp_path / "train/cat/3.png", tmp_path / "test/dog/copy.png")
    loaded = data.load("folder", tmp_path)
    assert len(loaded.test) == 25 and "test/dog/copy.png" in loaded.notes[0]
    assert not {each.tobytes() for each in loaded.train.images} & {e.tobytes() for e in loaded.test.images}
    begun = label_fingerprint(np.repeat([0, 1], [10, 11]), np.repeat([0, 1], [12, 14]))
    assert data.load("folder", tmp_path, resumed=begun).fingerprint == begun
    (tmp_path / "val").symlink_to("train")
    with pytest.raises(InputError, match="both lead to the images in"):
        data.load("folder", tmp_path)
    (tmp_path / "train/cat/again").symlink_to(".")
    with pytest.raises(InputError, match="again is a link to a folder that contains it"):
        data.load("folder", tmp_path)


def test_clutter_is_passed_over_in_silence_and_other_files_with_a_note(tmp_path):
    tree(tmp_path, "cat", "dog", "__MACOSX/cat", "cat/.ipynb_checkpoints", "dog/@eaDir")
    for name in ("cat/._0.png", "cat/Thumbs.db", "cat/.DS_Store", "desktop.ini"):
        (tmp_path / name).write_text("no image")
    clean = data.load("folder", tmp_path)
    assert (len(clean.train), len(clean.test), clean.classes, clean.notes) == (19, 2, 2, ())
    for name in ("cat/a.HEIC", "dog/b.heic", "dog/c.pdf", "stray.png"):
        (tmp_path / name).touch()
    unread, loose = data.load("folder", tmp_path).notes
    assert "3 files ('.heic', '.pdf')" in unread and "cat/a.HEIC" in unread
    assert "1 file ('.png') in no class's folder" in loose


def test_the_advice_for_a_damaged_image_keeps_the_fingerprint_of_the_first_release(tmp_path):
    datafiles.write_image_folder(tmp_path, shape=(3, 100, 100))
    first, second, *_ = (tmp_path / "val/n00000001").iterdir()
    first.write_text("<html>")
    with pytest.raises(InputError, match=f"{first}.*replace it, if need be by another image of its class"):
        data.load("folder", tmp_path)
    shutil.copy(second, first)
    assert data.load("folder", tmp_path).fingerprint == "24 + 6 examples with label checksum bbc8a3cb"


def test_a_run_that_began_without_the_gifs_resumes_without_them(tmp_path):
    before = data.load("folder", tree(tmp_path, "cat", "dog")).fingerprint
    Image.new("L", (4, 4)).save(tmp_path / "cat/new.gif")
    now = data.load("folder", tmp_path).fingerprint
    assert now != before == data.load("folder", tmp_path, resumed=before).fingerprint
    assert data.load("folder", tmp_path, resumed="another").fingerprint == now
