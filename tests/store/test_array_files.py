import numpy as np
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from heldout_core.store import directory
from heldout_core.store.array_files import decode_arrays, encode_arrays
from heldout_core.store.blobs import Blobs

DTYPES = ["bool", "uint8", "int16", "float16", "float32", "int32", "float64", "int64", "uint64"]
ARRAYS = arrays.arrays(st.sampled_from(DTYPES), arrays.array_shapes(min_side=0, max_side=3))


@given(st.dictionaries(st.text('ab.é"', min_size=1), ARRAYS | ARRAYS.map(np.transpose)))
def test_files_are_interchangeable_with_those_of_the_safetensors_library(expected):
    content = b"".join(encode_arrays(expected))
    library_content = safetensors.numpy.save({k: v.copy(order="C") for k, v in expected.items()})
    for actual in safetensors.numpy.load(content), decode_arrays(library_content):
        assert actual.keys() == expected.keys()
        for name, array in expected.items():
            np.testing.assert_array_equal(actual[name], array, strict=True)
            assert actual[name].flags.aligned


def test_changing_a_mapped_matrix_leaves_its_file_unchanged(tmp_path, monkeypatch):
    monkeypatch.setattr(directory, "MIN_MAPPED_BYTES", 0)
    blobs, matrix = Blobs(str(tmp_path)), np.arange(6.0).reshape(3, 2)
    blobs.write("matrix", *encode_arrays({"columns": list(matrix.T)}))
    decode_arrays(blobs.map("matrix"))["columns"][:] = 0
    np.testing.assert_array_equal(decode_arrays(blobs.map("matrix"))["columns"], matrix.T)
