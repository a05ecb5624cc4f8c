import threading

import pytest
import torch
from PIL import Image

from rankdeck.runner.train import images
from rankdeck.runner.train.errors import UsageError
from rankdeck.runner.train.options import parse
from tests.lab import wait_until
from tests.runner.train import faults
from tests.runner.train.ranks import losses, metrics, train

COLOURS = {"blue": (0, 0, 255), "red": (255, 0, 0)}


def fill(folder, count=3):
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            Image.new("RGB", (20 + number, 40), colour).save(folder / name / f"{number}.PNG")
    return folder


def load(source, *flags):
    return images.load_images(parse(["--dataset", *map(str, (source, *flags))]))


def test_a_folder_of_classes_with_its_own_held_out_part(tmp_path):
    fill(tmp_path / "train")
    fill(tmp_path / "val", 1)
    (tmp_path / "train/red/._0.png").write_text("left by macOS")
    Image.new("L", (9, 9)).save(tmp_path / "train/red/grey.jpg")
    samples, held_out, classes = load(tmp_path)
    inputs, labels = samples.load([0, 3])
    assert (classes, len(samples.ids), len(held_out.ids), labels.tolist()) == (["blue", "red"], 7, 2, [0, 1])
    assert inputs["pixel_values"].mean((2, 3)).tolist() == [[-1, -1, 1], [1, -1, -1]]


def test_train_may_be_a_class_but_unsorted_splits_are_not_classes(tmp_path):
    (fill(tmp_path) / "red").rename(tmp_path / "train")
    assert load(tmp_path)[2] == ["blue", "train"]
    (tmp_path / "blue").rename(tmp_path / "test1")
    with pytest.raises(UsageError, match="train needs a subfolder"):
        load(tmp_path)


def test_held_out_images_from_elsewhere_take_the_training_labels_and_size(tmp_path):
    import datasets

    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["red", "blue"]))
    red = {"image": [Image.new("RGB", (9, 9), COLOURS["red"])], "label": [0]}
    splits = {"train": {name: 2 * each for name, each in red.items()}, "test": red}
    rows = {name: datasets.Dataset.from_dict(each, features) for name, each in splits.items()}
    datasets.DatasetDict(rows).save_to_disk(tmp_path / "held")
    _, held_out, classes = load(fill(tmp_path / "images"), "--eval-dataset", tmp_path / "held", "--model", "resnet50")
    inputs, labels = held_out.load(list(held_out.ids))
    assert ([classes[each] for each in labels], inputs["pixel_values"].shape[-1]) == (["red"], 224)
    with pytest.raises(UsageError, match="has the class blue, which the training images lack"):
        load("synthetic_image", "--eval-dataset", tmp_path / "held")


def test_16_bit_greys_keep_their_shade(tmp_path):
    Image.new("I;16", (9, 9), 2**15).save(fill(tmp_path) / "blue/0.PNG")
    assert load(tmp_path)[0].load([0])[0]["pixel_values"].abs().max() < 0.01


def test_a_set_too_large_for_memory_gives_the_same_pixels(tmp_path, monkeypatch):
    cached = load(fill(tmp_path))[0]
    monkeypatch.setattr(images, "_MOST_CACHED", 0)
    assert torch.equal(*(each.load([4, 1])[0]["pixel_values"] for each in (cached, load(tmp_path)[0])))


def test_images_are_decoded_ahead_in_workers_and_once_only(tmp_path, monkeypatch):
    expected = load(fill(tmp_path))[0].load([4, 1, 0])[0]["pixel_values"]
    monkeypatch.setattr(images, "_MOST_CACHED", 0)
    samples, threads, open_image = load(tmp_path)[0], [], Image.open
    monkeypatch.setattr(Image, "open", lambda file: threads.append(threading.current_thread()) or open_image(file))
    samples.read_ahead([4, 1])
    wait_until(lambda: len(threads) == 2, what="the images to be read unasked")
    samples.read_ahead([4, 1, 0])
    assert torch.equal(samples.load([4, 1, 0])[0]["pixel_values"], expected)
    assert len(threads) == 3
    assert threading.current_thread() not in threads


def test_reading_ahead_changes_no_step(nodes, tmp_path):
    flags = ("--dataset", fill(tmp_path / "images", 5), "--width", 2, "--global-batch-size", 6, "--max-steps", 8)
    train(nodes[:2], *flags, "--sync", "full", prepare=faults.no_cache_of_images)
    train(nodes[2:], *flags)
    assert losses(nodes[0]) == pytest.approx(losses(nodes[2]), abs=1e-5)


def test_a_changed_image_changes_the_fingerprint_and_a_broken_one_is_named(tmp_path):
    before = load(fill(tmp_path))[0].fingerprint
    Image.new("RGB", (20, 40)).save(tmp_path / "red/1.PNG")
    assert load(tmp_path)[0].fingerprint != before
    (tmp_path / "red/1.PNG").write_bytes((tmp_path / "red/1.PNG").read_bytes()[:45])
    with pytest.raises(UsageError, match=r"red/1\.PNG is not a readable image"):
        load(tmp_path)


def test_a_folder_with_no_classes(tmp_path):
    with pytest.raises(UsageError, match="a subfolder of images for each class"):
        load(tmp_path)


def test_a_missing_folder_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(UsageError, match="does not exist"):
        load(tmp_path / "absent")


def test_cifar100_from_a_local_copy_of_its_layout(tmp_path, monkeypatch):
    import datasets

    features = datasets.Features(
        img=datasets.Image(),
        fine_label=datasets.ClassLabel(names=list(COLOURS)),
        coarse_label=datasets.ClassLabel(names=["colour"]),
    )
    pictures = [Image.new("RGB", (32, 32), colour) for colour in COLOURS.values()]
    rows = datasets.Dataset.from_dict({"img": pictures, "fine_label": [0, 1], "coarse_label": [0, 0]}, features)
    for split in ("train", "test"):
        rows.to_parquet(tmp_path / f"uoft-cs/cifar100/data/{split}-00000-of-00001.parquet")
    # load_dataset() prefers a folder of the same name to the hub.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    samples, held_out, classes = load("cifar100")
    inputs, labels = samples.load([1])
    assert (classes, len(held_out.ids), labels.tolist()) == (["blue", "red"], 2, [1])
    assert inputs["pixel_values"].mean((2, 3)).tolist() == [[1, -1, -1]]


@pytest.mark.slow
def test_resnet50_survives_a_pass_of_one_image_and_loads_with_transformers(nodes, tmp_path):
    import transformers

    flags = ("--model", "resnet50", "--dataset", fill(tmp_path / "images"), "--image-size", 32)
    train(nodes[:2], *flags, "--global-batch-size", 3, "--max-steps", 2, "--eval-samples", 2)
    model = transformers.AutoModelForImageClassification.from_pretrained(nodes[0] / "output/final")
    assert (model.config.id2label, list(model.config.depths)) == ({0: "blue", 1: "red"}, [3, 4, 6, 3])
    assert [rank["samples"] for rank in metrics(nodes[0])[0]["ranks"]] == [2, 1]
