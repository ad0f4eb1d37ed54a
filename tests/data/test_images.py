"""Folders of images, from the files to the predictions."""

import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import backprop_baseline.cli
from es import InputError
from es.cli import main
from es.core.tensor_files import load
from es.data import images
from es.run import hosting
from tests.support import same


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def picture(is_top, width=24, height=16):
    """White but for a dark half."""
    grey = np.full((height, width), 255, np.uint8)
    grey[: height // 2] = 51
    return Image.fromarray(grey if is_top else grey[::-1])


def fill(root, count=8):
    for name in ("top", "=bottom"):
        Path(root, name).mkdir(parents=True)
        for number in range(count):
            image = picture(name == "top", 24 + 6 * number, 16 + 4 * number).convert(["RGB", "L"][number % 2])
            image.paste(len(str(root)) * 7 + number * 9, (0, 0, 6, 4))  # no two alike
            image.save(Path(root, name, f"{number}.{['png', 'JPG', 'bmp'][number % 3]}"))
    return Path(root)


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture(True).rotate(90, expand=True).save(path, "JPEG", exif=exif, quality=100)


def turned_with_text_for_its_resolution(path):
    tags = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    picture(True).rotate(90, expand=True).save(path, "JPEG", exif=exif, quality=100)


def transparent(path):
    alpha = picture(True).point(lambda level: 255 * (level < 255))
    Image.merge("LA", [Image.new("L", alpha.size, 51), alpha]).save(path)


FORMS = {
    "turned": turned,
    "resolution as text": turned_with_text_for_its_resolution,
    "damaged EXIF": lambda path: picture(True).save(path, exif=b"Exif\0\0nonsense"),
    "transparent": transparent,
    "16 bits": lambda path: Image.fromarray(np.asarray(picture(True)).astype(np.uint16) * 257).save(path),
    "palette": lambda path: picture(True).convert("RGB").convert("P").save(path, "GIF"),
    "cmyk": lambda path: picture(True).convert("CMYK").save(path, "TIFF"),
}


@pytest.mark.parametrize("form", FORMS)
def test_an_image_is_read_as_a_viewer_shows_it(form):
    FORMS[form](Path("a.png"))
    assert images.outline(Path("a.png"))[:2] == (16, 24)
    expected = np.broadcast_to(np.asarray(picture(True)), (3, 16, 24))
    np.testing.assert_allclose(images.read(Path("a.png"), (3, 16, 24)), expected, atol=2)


def test_given_splits_are_kept_and_strays_and_damage_are_named():
    for part, count in (("Train", 8), ("test", 2), ("val", 1)):
        fill(f"set/{part}", count)
    for stray in ("README.txt", "Train/top/Thumbs.db", "Train/top/._0.png", "Train/top/empty.jpg"):
        Path("set", stray).touch()
    Path("set/Train/top/loop").symlink_to("..")
    cut = Path("set/Train/top/2.bmp")
    cut.write_bytes(cut.read_bytes()[:200])
    examples = images.read_folder(Path("set"), 12, 1)
    assert {name: len(rows) for name, rows in examples.splits.items()} == {"train": 15, "validation": 2, "test": 4}
    assert (examples.recipe.classes, examples.recipe.shape) == (["=bottom", "top"], [3, 8, 12])
    assert examples.notes[1:] == [
        "left out, as they cannot be read: 'Train/top/empty.jpg', 'Train/top/2.bmp'",
        "left out, as they are not images of a class: 'README.txt', 'Train/top/Thumbs.db'",
    ]

    Path("set/test/top").rename("set/test/upper")
    with pytest.raises(InputError, match="has the class 'upper', which"):
        images.read_folder(Path("set"), None, 1)
    with pytest.raises(InputError, match="needs a sub-folder of images for each class"):
        images.read_folder(Path("set/val/top"), None, 1)


def noise(number, channels=1):
    return np.random.default_rng(number).integers(0, 1024, (8, 8, channels)).squeeze()


def write_all(root, write, count=10):
    """Image `number` is of the class `number % 2`."""
    for number in range(2 * count):
        path = Path(root, f"{number % 2}/{number:02}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path, number)
    return [*range(0, 2 * count, 2), *range(1, 2 * count, 2)]  # as they are listed


def deep_colour_png(path, samples):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    parts = b"IHDR" + struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts)))


DEEP = {
    "10 bits": (1, lambda path, samples: Image.fromarray(samples.astype(np.uint16)).save(path)),
    "10 bits in colour": (3, deep_colour_png),
    "floats to 255": (1, lambda path, samples: Image.fromarray(samples.astype(np.float32) / 4).save(path, "TIFF")),
    "tiny floats": (1, lambda path, samples: Image.fromarray(samples.astype(np.float32) * 1e-9).save(path, "TIFF")),
    "signed": (1, lambda path, samples: Image.fromarray(samples.astype(np.int32) - 1000).save(path, "TIFF")),
}


@pytest.mark.parametrize("megabytes", [1, 0.001])
@pytest.mark.parametrize("form", DEEP)
def test_deep_images_are_scaled_by_the_training_sets_range_in_training_and_in_prediction(form, megabytes):
    channels, write = DEEP[form]
    order = write_all("set/train", lambda path, number: write(path, noise(number, channels)))
    write_all("set/test", lambda path, number: write(path, 2 * noise(50 + number, channels)), 1)
    examples = images.read_folder(Path("set"), None, megabytes)
    samples = [*(noise(number, channels) for number in order), 2 * noise(50, channels), 2 * noise(51, channels)]
    samples = np.reshape(samples, (22, 8, 8, channels)).transpose(0, 3, 1, 2)
    trained = samples[examples.splits["train"]]
    expected = 255 * (samples - trained.min()) / np.ptp(trained)
    np.testing.assert_allclose(examples.inputs(np.arange(22)), expected, atol=1e-3)
    (predicted,) = images.inputs(Path("set/test"), examples.recipe.shape, examples.recipe.levels)
    np.testing.assert_array_equal(predicted.x, examples.inputs(np.array([20, 21])))


def test_floats_that_no_range_is_known_for_are_refused():
    DEEP["floats to 255"][1](Path("a.tif"), noise(0))
    with pytest.raises(InputError, match="far outside 0 to 1"):
        list(images.inputs(Path("a.tif"), [1, 8, 8], {}))


def save_noise(path, number, form="PNG"):
    Image.fromarray(noise(number, 3).astype(np.uint8)).save(path, form)


@pytest.mark.parametrize("megabytes", [1, 0])
@pytest.mark.parametrize("form", ["JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM"])
def test_images_that_are_cut_short_are_in_no_split(form, megabytes):
    write_all("set", lambda path, number: save_noise(path, number, form))
    for path in Path("set/0").iterdir():
        path.with_stem(f"cut{path.stem}").write_bytes(path.read_bytes()[:-40])
    examples = images.read_folder(Path("set"), None, megabytes)
    assert [len(rows) for rows in examples.splits.values()] == [14, 2, 4]
    assert len(examples.inputs(np.concatenate(list(examples.splits.values())))) == 20
    assert "cannot be read: '0/cut00.png', '0/cut02.png', '0/cut04.png' and 7 more" in examples.notes[-1]

    for path in Path("set").glob("*/[01]*"):
        path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match=r"has 0 images that can be read.*cannot read set/0/00\.png as an image"):
        images.read_folder(Path("set"), None, megabytes)


def test_equal_images_stay_in_one_split_whatever_their_format():
    write_all("set/train", lambda path, number: save_noise(path, number % 20, ["PNG", "BMP", "TIFF"][number // 20]), 30)
    write_all("set/test", save_noise, 1)
    examples = images.read_folder(Path("set"), None, 1)
    seen = [{image.tobytes() for image in examples.inputs(rows)} for rows in examples.splits.values()]
    assert sum(map(len, seen)) == len(set().union(*seen)) == 20
    assert examples.notes[-1].startswith("left out, as they are in two splits: 'train/0/00.png'")


@pytest.mark.parametrize("train", [main, backprop_baseline.cli.main], ids=["es", "baseline"])
def test_a_streamed_set_trains_to_the_same_bits_and_the_run_predicts(train, capsys):
    fill("set", 12)
    flags = ["train", "set", "--image-size=6", "--model=linear", "--steps=12", "--batch-size=8"]
    flags += ["--population=16"] if train is main else ["--lr=0.05"]
    assert train([*flags, "--out=held"]) == train([*flags, "--out=streamed", "--cache-mb=0.0003"]) == 0
    assert capsys.readouterr().err.count("read from disk as they are needed") == 1
    assert same(load(Path("held/model.safetensors")), load(Path("streamed/model.safetensors")))

    picture(False).save("set/top/0.png")
    assert train(["train", "--resume", "--out=held", "--steps=13"]) == 2
    assert "data have changed" in capsys.readouterr().err
    Path("set").rename("gone")
    Path("new/deep").mkdir(parents=True)
    turned("new/a.jpeg")
    picture(False, 99, 50).save("new/deep/b.webp")
    assert main(["predict", "held", "new", "--out", "out.jsonl"]) == 0
    rows = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert [(row["file"], row["prediction"]) for row in rows] == [("a.jpeg", "top"), ("deep/b.webp", "=bottom")]


@pytest.mark.parametrize("dtype", [">f4", ">i4", ">i2"])
def test_a_compressed_big_endian_tiff_is_read_as_written(dtype):
    samples = (np.arange(16).reshape(1, 4, 4) * 100 - 300).astype(dtype)
    data = zlib.compress(samples.tobytes())
    tags = {256: 4, 257: 4, 258: 8 * samples.itemsize, 259: 8, 262: 1, 273: 110, 279: len(data)}
    tags[339] = 3 if "f" in dtype else 2
    entries = b"".join(struct.pack(">HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    Path("big.tif").write_bytes(b"MM\0*" + struct.pack(">IH", 8, len(tags)) + entries + bytes(4) + data)
    assert images.read_deep(Path("big.tif"), samples.shape).tolist() == samples.tolist()


def test_a_volunteer_puts_its_own_folder_in_place_of_the_hosts():
    own = fill("mine", 1)
    table = hosting.to_travel({"task": "/hosts/photos/"})
    assert hosting.on_arrival(table, [own], [])["task"] == f"{own.resolve()}/"


def test_a_stored_run_without_levels_keeps_its_scale_and_its_split(capsys):
    shutil.copytree(Path(__file__).parents[1] / "stored/release_0_2_0/loaders", ".", dirs_exist_ok=True)
    for path in (Path("run/config.toml"), Path("run/provenance.json")):
        path.write_text(path.read_text().replace("@INPUTS@", str(Path.cwd())))
    assert main(["predict", "run", "set", "--out", "now.jsonl"]) == main(["eval", "run"]) == 0
    now, then = ([*map(json.loads, Path(name).read_text().splitlines())] for name in ("now.jsonl", "predicted.jsonl"))
    assert now == [pytest.approx(row, abs=2e-4) for row in then]
    output, summary = capsys.readouterr(), json.loads(Path("run/summary.json").read_text())
    assert json.loads(output.out.splitlines()[-1]) == pytest.approx(summary["test"])
    assert "changed" not in output.err
    assert main(["train", "--resume", "--out=run", "--steps=6"]) == 0
