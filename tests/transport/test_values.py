import io

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from plait.errors import InputError, TransportError
from plait.transport import values


def dumped(value):
    sink = io.BytesIO()
    values.dump(value, sink)
    return sink.getvalue()


def restored(value):
    return values.load(io.BytesIO(dumped(value)))


plain = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text() | st.integers() | st.tuples(st.integers()), inner)
    ),
    max_leaves=8,
)


@given(plain)
def test_plain_values_come_back_with_their_types(value):
    assert repr(restored(value)) == repr(value)


@given(arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)))
def test_arrays_come_back_with_their_bits_and_layout(array):
    for form in (array, array.T):
        [back] = restored([form])
        assert (back.dtype, back.shape, back.tobytes()) == (form.dtype, form.shape, form.tobytes())
        assert back.flags.f_contiguous == form.flags.f_contiguous
        assert back.flags.writeable


def test_numpy_scalars_generators_and_sparse_matrices_come_back():
    rng, matrix = np.random.default_rng(5), scipy.sparse.random_array((6, 4), density=0.4, rng=1)
    scalars, same_rng, same_matrix = restored(((np.float32(0.1), np.float64(2)), rng, matrix))
    assert repr(scalars) == "(np.float32(0.1), np.float64(2.0))"
    assert same_rng.random() == rng.random()
    np.testing.assert_array_equal(same_matrix.toarray(), matrix.toarray())


@pytest.mark.parametrize("value", [{1}, object(), np.array([None]), np.ma.masked_array([1])])
def test_what_would_need_pickle_is_refused(value):
    with pytest.raises(InputError, match="cannot send or store"):
        values.check({"inside": [value]})


@settings(max_examples=500)
@given(st.data())
def test_a_damaged_value_gives_a_clean_error_or_some_value(data):
    whole = dumped({"w": np.arange(6.0).reshape(2, 3), "t": (np.int8(1), 2**70)})
    at = data.draw(st.integers(0, len(whole) - 1))
    with pytest.raises(TransportError):
        values.load(io.BytesIO(whole[:at]))
    damaged = whole[:at] + data.draw(st.binary(min_size=1, max_size=1)) + whole[at + 1 :]
    try:
        values.load(io.BytesIO(damaged))
    except TransportError as error:
        assert "damaged" in str(error)  # noqa: PT017
