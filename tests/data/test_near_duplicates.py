import io

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from heldout_core.data.near_duplicates import (
    add_duplicate_groups,
    group_image_values,
    group_pixel_arrays,
)
from heldout_core.data.neighbours import MAX_EXACT_POINTS, find_neighbours
from heldout_core.data.spec import DataSpec
from heldout_core.errors import InvalidInput
from heldout_core.readers.files import read_file
from heldout_core.services.preparation import prepare_rows
from tests.images import (
    add_noise,
    encode_image,
    encode_npz,
    encode_zip,
    make_class_files,
    make_photograph,
)

EDITS = {
    "resized": lambda image: image.resize((60, 45)),
    "recompressed": lambda image: Image.open(io.BytesIO(encode_image(image, "JPEG", quality=40))),
    "cropped": lambda image: image.crop((5, 4, 91, 68)),
    "cropped on one side": lambda image: image.crop((8, 0, 96, 72)),
    "noisy": lambda image: Image.fromarray(add_noise(np.asarray(image), 20)),
}
PIXELS = np.random.default_rng(0).integers(256, size=(90, 8, 8), dtype=np.uint8)
LABELS = np.arange(90) % 3


def prepare_content(content, test_content=None, **fields):
    data, test = (
        file and add_duplicate_groups(read_file(file)[0]) for file in (content, test_content)
    )
    if test:
        fields["split"] = {"test_dataset": "t"}
    return prepare_rows(DataSpec(dataset="d", **fields), data, test, lambda _: None)


def get_messages(prepared):
    return {finding.code: finding.message for finding in prepared.findings}


def count_divided_groups(prepared, groups):
    return sum(len({*groups[part]}) for part in prepared.parts) - len({*groups})


def copy_files(files, prefix):
    return {
        prefix + name: encode_image(EDITS["cropped"](Image.open(io.BytesIO(content))))
        for name, content in files.items()
    }


@pytest.mark.parametrize("edit", EDITS)
def test_each_copy_is_grouped_with_its_original_alone(edit):
    originals = [make_photograph(seed) for seed in range(30)]
    images = [*originals, *map(EDITS[edit], originals[:10])]
    assert group_image_values([*map(encode_image, images)]).tolist() == [*range(30), *range(10)]


def test_many_copies_form_one_group():
    expected = np.arange(10).repeat(30)
    assert np.array_equal(group_pixel_arrays(add_noise(PIXELS[expected], 3)), expected)


def test_different_digits_are_not_duplicates():
    pixels = load_digits().images.astype(np.uint8)
    assert group_pixel_arrays(pixels).max() + 1 == len(pixels)


def test_forest_finds_the_nearby_twin_of_each_point():
    generator = np.random.default_rng(0)
    centers = generator.normal(size=(MAX_EXACT_POINTS, 20))
    points = (centers.repeat(2, axis=0) + generator.normal(0, 0.02, (2 * len(centers), 20))).astype(
        "f4"
    )
    indices = np.arange(len(points))
    neighbours, _ = find_neighbours(points, indices, 2)
    assert np.mean(neighbours[:, 0] == indices ^ 1) > 0.999
    assert (neighbours[:, 0] != neighbours[:, 1]).all()


def test_copies_of_arrays_stay_in_one_partition_and_fold():
    originals = np.random.default_rng(0).permutation(np.arange(90).repeat(4))
    content = encode_npz(x=add_noise(PIXELS[originals], 3), y=LABELS[originals])
    prepared = prepare_content(content)
    assert "360 images are in 90 groups" in get_messages(prepared)["near_duplicates"]
    assert count_divided_groups(prepared, originals) == 0
    unsealed_originals = originals[np.append(*prepared.parts[:2])]
    train, scored = prepared.unsealed.get_fold(5, 0, 0)
    assert not {*unsealed_originals[train]} & {*unsealed_originals[scored]}
    independent = prepare_content(content, split={"duplicates": "independent"})
    assert count_divided_groups(independent, originals) > 0


def test_class_of_alike_images_is_split_as_usual():
    prepared = prepare_content(encode_npz(x=add_noise(PIXELS[LABELS], 3), y=LABELS))
    assert [*get_messages(prepared)] == ["similar_images"]
    assert {*prepared.sealed.labels} == {0, 1, 2}


def test_array_of_groups_is_followed():
    groups = np.arange(90) // 6
    content = encode_npz(x=PIXELS, y=LABELS, groups=groups)
    assert count_divided_groups(prepare_content(content), groups) == 0
    assert count_divided_groups(prepare_content(content, split={"group": None}), groups) > 0
    with pytest.raises(InvalidInput, match="array `groups`"):
        prepare_content(encode_npz(x=PIXELS, y=LABELS), split={"group": "group"})


def test_copies_among_given_test_arrays_are_reported():
    test = add_noise(PIXELS[55:], 3)
    content = encode_npz(x=PIXELS[:60], y=LABELS[:60], x_test=test, y_test=LABELS[55:])
    separate_files = encode_npz(x=PIXELS[:60], y=LABELS[:60]), encode_npz(x=test, y=LABELS[55:])
    for prepared in prepare_content(content), prepare_content(*separate_files):
        assert get_messages(prepared)["copies_across_files"].startswith("5 of 35 test images")


def test_copies_of_photographs_stay_in_one_partition():
    files = make_class_files(10)
    copies = {name.replace(".", "_b."): file for name, file in copy_files(files, "").items()}
    prepared = prepare_content(encode_zip(files | copies))
    assert "40 images are in 20 groups" in get_messages(prepared)["near_duplicates"]
    assert count_divided_groups(prepared, np.arange(40) // 2) == 0


@pytest.mark.parametrize("directory", ["test/", "val/", None])
def test_given_test_images_are_sealed_and_their_copies_reported(directory):
    train = make_class_files(10, prefix="train/")
    prefix = directory or ""
    test = make_class_files(2, prefix=prefix, first_seed=50)
    test |= copy_files({"red/copy.png": train["train/red/red3.png"]}, prefix)
    contents = [encode_zip(train | test)] if directory else [encode_zip(train), encode_zip(test)]
    prepared = prepare_content(*contents)
    assert [*map(len, prepared.parts)] == [17, 3, 5]
    messages = get_messages(prepared)
    assert "near_duplicates" in messages
    assert ("validation_as_test" in messages) == (directory == "val/")
    assert prepared.sealed.notes == [messages["copies_across_files"]]
    assert prepared.sealed.notes[0].startswith("1 of 5 test images")


def test_groups_come_from_a_column_or_from_file_names():
    groups = np.arange(40) // 4
    paths = [f"{'ab'[index % 2]}/p{group}_{index}.png" for index, group in enumerate(groups)]
    files = dict(zip(paths, make_class_files(20).values(), strict=True))
    rows = [f"{path},{group}" for path, group in zip(paths, groups, strict=True)]
    prepared = prepare_content(encode_zip(files | {"a.csv": "\n".join(["file,group", *rows])}))
    assert count_divided_groups(prepared, groups) == 0
    prepared = prepare_content(encode_zip(files), split={"group": "file_name", "group_stem": 1})
    assert count_divided_groups(prepared, groups[np.argsort(paths)]) == 0


def test_run_names_the_images_that_were_left_out():
    files = make_class_files(50) | {"red/empty.jpg": b""}
    assert "'red/empty.jpg'" in get_messages(prepare_content(encode_zip(files)))["reading_warnings"]


def test_unused_partition_directories_are_not_a_feature():
    files = make_class_files(10, prefix="train/") | make_class_files(
        10, prefix="test/", first_seed=50
    )
    prepared = prepare_content(encode_zip(files), split={"column": None})
    assert [*prepared.unsealed.feature_schema.columns] == ["image"]
    assert len(prepared.parts[2]) == 6
