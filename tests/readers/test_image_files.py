import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from heldout.directories import open_directory_zip
from heldout.errors import ServiceError
from heldout.output_directory import save_files
from heldout.sources import load_spec
from heldout_core.errors import InvalidInput
from heldout_core.readers.files import read_file, read_rows
from heldout_core.readers.image_files import decode_image, normalize_image
from heldout_core.readers.options import ReadOptions
from tests.images import encode_image, encode_zip, make_class_files, make_photograph

PHOTOGRAPH = make_photograph(0)
FILES = make_class_files(3)
GRADIENT = np.arange(256).reshape(16, 16)


def normalize_pixels(content):
    return np.asarray(decode_image(normalize_image(content, "a"))).astype(int)


def read_zip(files, **options):
    return read_file(encode_zip(files), ReadOptions(**options))


@pytest.mark.parametrize("file_format", ["PNG", "BMP", "TIFF", "PPM"])
def test_lossless_formats_keep_their_pixels(file_format):
    assert np.array_equal(normalize_pixels(encode_image(PHOTOGRAPH, file_format)), PHOTOGRAPH)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(
    ("size", "expected_size"), [((96, 72), (96, 72)), ((800, 400), (512, 256))]
)
def test_exif_orientation_is_applied(file_format, size, expected_size):
    exif = Image.Exif()
    exif[0x0112] = 6
    rotated = make_photograph(0, size).transpose(Image.Transpose.ROTATE_90)
    options = {} if file_format == "TIFF" else {"quality": 95}
    pixels = normalize_pixels(encode_image(rotated, file_format, exif=exif, **options))
    assert np.abs(pixels - make_photograph(0, expected_size)).mean() < 4


def test_cmyk_becomes_rgb():
    pixels = normalize_pixels(encode_image(PHOTOGRAPH.convert("CMYK"), "JPEG", quality=95))
    assert np.abs(pixels - PHOTOGRAPH).mean() < 3


@pytest.mark.parametrize(
    ("values", "file_format"),
    [
        ((GRADIENT * 257).astype(np.uint16), "PNG"),
        (np.rint(GRADIENT * 4095 / 255).astype(np.uint16), "TIFF"),
        ((GRADIENT / 255).astype(np.float32), "TIFF"),
    ],
)
def test_deep_pixels_are_scaled_to_8_bits(values, file_format):
    content = encode_image(Image.fromarray(values), file_format)
    assert np.array_equal(normalize_pixels(content), GRADIENT)


@pytest.mark.parametrize(("ink", "background"), [(0, 255), (255, 0)])
def test_transparency_gets_a_background_that_shows_the_drawing(ink, background):
    pixels = np.full((4, 4, 4), ink, dtype=np.uint8)
    pixels[..., 3] = 255 * np.eye(4)
    expected = np.where(np.eye(4), ink, background)
    assert np.array_equal(normalize_pixels(encode_image(Image.fromarray(pixels)))[..., 0], expected)


@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_pixel_limit_is_checked_before_decoding(side):
    content = encode_image(PHOTOGRAPH)
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    content = content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]
    with pytest.raises(InvalidInput, match=r"'red/huge\.png'.*80,000,000 pixels"):
        read_zip(FILES | {"red/huge.png": content})


def test_class_directories_are_read_without_stray_files():
    strays = ["__MACOSX/set/red/._red0.png", "set/.DS_Store", "set/red/Thumbs.db", "set/notes.txt"]
    files = make_class_files(3, prefix="set/") | dict.fromkeys(strays, b"\0\1")
    table, reading = read_zip(files | {"set/cover.png": FILES["red/red0.png"]})
    assert table.types == {"image": "image", "label": "category", "file_name": "text"}
    assert table.frame["label"].tolist() == ["green"] * 3 + ["red"] * 3
    assert table.frame["image"].tolist() == [files[name] for name in table.frame["file_name"]]
    assert all(name in " ".join(reading.notes) for name in ("cover.png", "notes.txt"))


def test_corrupt_image_is_named():
    corrupt = {"red/cut.png": FILES["red/red0.png"][:200]}
    with pytest.raises(InvalidInput, match=r"'red/cut\.png' is corrupt"):
        read_zip(FILES | corrupt)
    table, reading = read_zip(make_class_files(50) | corrupt)
    assert (len(table.frame), len(table.identity_cells)) == (100, 100)
    assert "red/cut.png" in reading.notes[0]


@pytest.mark.parametrize(
    ("paths", "labels", "parts"),
    [
        ("bus/1 train/1", "bus train", None),
        ("x/a/day/1 x/b/night/1", "a b", None),
        ("test/a/1 test/unknown/1 train/a/1", "a unknown a", "test test train"),
        ("Testing/b/1 Training/a/1 Training/b/1 val/a/1", "b a b a", "test train train validation"),
        ("seg_train/seg_train/a/1 seg_train/seg_train/b/1 seg_test/unknown/1", "a b", None),
        ("dev/a/1 eval/a/1 train/a/1 train/b/1", "a a a b", "validation test train train"),
        ("new/1 train/a/1 train/b/1", "a b", None),
        ("a/test/1 a/train/1 b/train/1", "a a b", "test train train"),
        ("test/a/1 train/A/1 train/B/1", "A A B", "test train train"),
    ],
)
def test_directories_give_labels_and_partitions(paths, labels, parts):
    table, _ = read_zip({f"{path}.png": FILES["red/red0.png"] for path in paths.split()})
    assert table.frame["label"].tolist() == labels.split()
    assert (" ".join(table.frame["split"]) if "split" in table.types else None) == parts


@pytest.mark.parametrize("template", ["{}.png", "{}", "photos/{}.png", r"C:\data\photos\{}.PNG"])
def test_table_names_the_files(template):
    files = {f"set/photos/{index}.png": content for index, content in enumerate(FILES.values())}
    rows = [f"{template.format(index)},{'ab'[index % 2]},{index}.5" for index in (4, 1, 2)]
    table, _ = read_zip(files | {"set/labels.csv": "\n".join(["image,label,size", *rows])})
    assert [*table.types] == ["image", "label", "size", "file_name"]
    assert table.frame["size"].tolist() == [4.5, 1.5, 2.5]
    assert table.frame["image"].tolist() == [files[f"set/photos/{i}.png"] for i in (4, 1, 2)]


def test_tables_of_partitions_are_joined():
    contents = iter(FILES.values())
    files = {
        f"{part}/{index}.png": next(contents) for part in ("train", "test") for index in (1, 2)
    }
    tables = dict.fromkeys(["train.csv", "sample_submission.csv"], "id,kind\n1.png,a\n2.png,b\n")
    table, _ = read_zip(files | tables | {"test.csv": "id,kind\n2.png,a\n\n1.png,c\n"})
    assert table.frame[["file_name", "kind", "split"]].to_numpy().tolist() == [
        ["test/2.png", "a", "test"],
        ["test/1.png", "c", "test"],
        ["train/1.png", "a", "train"],
        ["train/2.png", "b", "train"],
    ]


def test_missing_file_of_a_table_is_named():
    text = "file,label\nred0.png,a\nred1.png,b\nlost.png,a\n"
    with pytest.raises(InvalidInput, match=r"Row 3 of 'a\.csv' has 'lost\.png'"):
        read_zip(FILES | {"a.csv": text})


@pytest.mark.parametrize(
    "names",
    [
        ["b/1.png", "a/0.png", "b/0.png"],
        ["x1.png", "x2.png", "a/0.png"],
        ["x1.png", "x2.png", "x3.png"],
    ],
    ids=["same name in another directory", "most are missing", "all are missing"],
)
def test_table_with_missing_files_is_not_read_with_other_images_or_without_any(names):
    paths = ["b/0.png", *(f"a/{index}.png" for index in range(25))]
    table = "\n".join(["file,size", *(f"{name},1" for name in names)])
    with pytest.raises(InvalidInput, match=f"Row 1 .* '{names[0]}'.* no such image"):
        read_zip(dict.fromkeys(paths, FILES["red/red0.png"]) | {"a.csv": table})


def test_subdirectories_of_a_class_are_reported():
    table, _ = read_zip(make_class_files(2, prefix="x/") | make_class_files(2, prefix="y/"))
    assert "'x/green' and 'x/red' all have the class 'x'" in table.warnings[0]
    assert not read_zip(make_class_files(2, prefix="train/") | make_class_files(2, prefix="val/"))[
        0
    ].warnings


def test_table_with_illustrations_is_a_table():
    table, _ = read_zip(FILES | {"data.csv": "x,y\n1,2\n3,4\n"})
    assert [*table.types] == ["x", "y"]


def test_images_without_labels_are_read_only_for_prediction():
    content = FILES["red/red0.png"]
    for file, names in (content, ["a.png"]), (encode_zip({"b.png": content}), ["b.png"]):
        table = read_rows(file, {"image": "image"}, file_name="a.png")
        assert table.frame.to_dict("list") == {"image": [content], "file_name": names}
        with pytest.raises(InvalidInput, match="subdirectory"):
            read_file(file)


def test_row_identity_ignores_names_and_labels():
    renamed = {f"{'ab'[index % 2]}/{index}.png": FILES[name] for index, name in enumerate(FILES)}
    first, second = (read_zip(files)[0].build_identity_frame() for files in (FILES, renamed))
    assert sorted(first.to_numpy().tolist()) == sorted(second.to_numpy().tolist())


def test_directory_is_packed_without_hidden_files_and_saved_results(tmp_path):
    with pytest.raises(ServiceError, match="no images"), open_directory_zip(tmp_path):
        pass
    for name, content in (FILES | {".cache/a.png": b""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    save_files(tmp_path / "results", {"plot.png": FILES["red/red0.png"]})
    (tmp_path / "red/cycle").symlink_to(tmp_path)
    with open_directory_zip(load_spec(str(tmp_path))["dataset"]) as file:
        assert read_file(file.read())[0].frame["file_name"].tolist() == sorted(FILES)
