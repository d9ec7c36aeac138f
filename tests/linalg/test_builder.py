"""Kernels append triplets, and `build` sums them."""

import subprocess
import sys

import numpy as np
import pytest

import quadrants as qd
from quadrants.linalg import SparseMatrixBuilder

pytestmark = pytest.mark.usefixtures("backend")

Builder, Array = qd.types.sparse_matrix_builder(), qd.types.ndarray()


@qd.kernel
def add(A: Builder, rows: Array, columns: Array, values: Array):
    for k in rows:
        A[rows[k], columns[k]] += values[k]


def dense(builder):
    return builder.build().to_scipy().toarray()


def random_triplets(shape, count, seed=0):
    """The values are whole numbers, so that the order of a sum does not matter."""
    rng = np.random.default_rng(seed)
    rows, columns = (rng.integers(0, extent, count, np.int32) for extent in shape)
    return rows, columns, rng.integers(-9, 10, count).astype(np.float32)


def summed(shape, rows, columns, values):
    expected = np.zeros(shape)
    np.add.at(expected, (rows, columns), values)
    return expected


@pytest.mark.parametrize(("dtype", "storage_format"), [(qd.f32, "col_major"), (qd.f64, "row_major")])
def test_duplicates_are_summed_and_the_builder_is_emptied(dtype, storage_format):
    builder = SparseMatrixBuilder(5, 7, 60, dtype, storage_format)
    triplets = random_triplets((5, 7), 30)
    add(builder, *triplets)
    add(builder, *triplets)
    matrix = builder.build()
    assert (matrix.dtype, matrix.shape) == (dtype, (5, 7))
    assert matrix.to_scipy().format == {"col_major": "csc", "row_major": "csr"}[storage_format]
    assert not dense(builder).any() and not dense(builder).any()
    assert (matrix.to_scipy().toarray() == 2 * summed((5, 7), *triplets)).all()


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("storage_format", ["col_major", "row_major"])
def test_positions_that_repeat_and_then_change(storage_format):
    builder, built = SparseMatrixBuilder(6, 4, 30, storage_format=storage_format), []
    rows, columns, _ = random_triplets((6, 4), 30)
    series = [(rows, columns)] * 3 + [(rows[::-1], columns[::-1])] * 2 + [(rows, 3 - columns)] * 2
    for seed, positions in enumerate([*series, (5 - rows, 3 - columns)]):
        triplets = *positions, random_triplets((6, 4), 30, seed)[2]
        add(builder, *triplets)
        built.append((builder.build(), summed((6, 4), *triplets)))
    assert all((matrix.to_scipy().toarray() == expected).all() for matrix, expected in built)


@pytest.mark.backends("cpu", "vulkan")
def test_many_threads_fill_it_exactly():
    builder, triplets = SparseMatrixBuilder(50, 40, 300_000), random_triplets((50, 40), 300_000)
    for _ in range(3):
        add(builder, *triplets)
        assert (dense(builder) == summed((50, 40), *triplets)).all()


@pytest.mark.backends("cpu")
def test_one_kernel_serves_every_builder_of_a_dtype():
    translations = []

    @qd.kernel
    def diagonal(A: Builder):
        translations.append(A.dtype)
        for i in range(A.num_rows):
            A[i, i] += i

    for size, dtype in [(2, qd.f32), (5, qd.f32), (3, qd.f64), (4, qd.f32), (6, qd.f64)]:
        diagonal(builder := SparseMatrixBuilder(size, size, size, dtype))
        assert (dense(builder) == np.diag(range(size))).all()
    assert translations == [qd.f32, qd.f64]


@pytest.mark.backends("cpu")
def test_slots_are_reserved_in_batches():
    remarks = add.lower(SparseMatrixBuilder(2, 2, 4), *random_triplets((2, 2), 4)).remarks
    assert any("reserves for many iterations at once" in remark for remark in remarks)


def test_funcs_members_and_serial_code():
    @qd.func
    def spring(A: qd.template(), i, j):
        A[i, i] += 1
        A[qd.Vector([i, j])] -= qd.u32(2)

    @qd.func
    def annotated(A: Builder, i):
        A[i, 0] += 0.5

    @qd.data_oriented
    class Chain:
        def __init__(self):
            self.K = SparseMatrixBuilder(3, 3, 9)

        @qd.kernel
        def assemble(self, M: Builder):
            for i in range(2):
                spring(self.K, i, i + 1)
                spring(M, i + 1, i)
            self.K[2, 2] += 7
            annotated(M, 2)

    chain, other = Chain(), SparseMatrixBuilder(3, 3, 9)
    for _ in range(2):
        chain.K = SparseMatrixBuilder(3, 3, 9)
        chain.assemble(other)
        assert dense(chain.K).tolist() == [[1, -2, 0], [0, 1, -2], [0, 0, 7]]
        assert dense(other).tolist() == [[0, 0, 0], [-2, 1, 0], [0.5, -2, 1]]


@pytest.mark.parametrize("capacity", [0, 9])
def test_too_many_triplets(capacity):
    builder, triplets = SparseMatrixBuilder(3, 3, capacity), random_triplets((3, 3), 10)
    add(builder, *triplets)
    with pytest.raises(qd.QuadrantsRuntimeError, match=f"given 10 triplets, but has max_num_triplets={capacity}"):
        builder.build()
    fewer = [part[:capacity] for part in triplets]
    add(builder, *fewer)
    assert (dense(builder) == summed((3, 3), *fewer)).all()


@pytest.mark.backends("cpu", "vulkan", "cuda")
@pytest.mark.parametrize(
    ("type", "positions"),
    [
        (np.int32, [(2, 0), (0, 3), (-1, 0), (0, -1)]),
        (np.int64, [(2**32, 0), (0, -(2**32))]),
        (np.uint64, [(2**63, 0)]),
    ],
)
def test_an_index_out_of_range(type, positions):
    builder, one = SparseMatrixBuilder(2, 3, 4), np.ones(1, np.float32)
    for row, column in positions:
        add(builder, np.array([row], type), np.array([column], type), one)
        index = rf"\({row}, {column}\)" if type is np.int32 else ".*"
        with pytest.raises(IndexError, match=rf"index {index}, which is out of bounds .* shape \(2, 3\)"):
            builder.build()
    add(builder, np.array([1], type), np.array([2], type), one)
    assert dense(builder).tolist() == [[0, 0, 0], [0, 0, 1]]


@pytest.mark.options(debug=True)
def test_debug_mode_names_the_line():
    builder = SparseMatrixBuilder(2, 3, 4)
    with pytest.raises(qd.QuadrantsAssertionError, match=r"(?s)A\[rows\[k\].*Index \(1, 3\) .* shape \(2, 3\)"):
        add(builder, np.int32([1]), np.int32([3]), np.float32([1]))
        qd.sync()
    assert not dense(builder).any()


@pytest.mark.backends("cpu")
@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("A[0, 0] = 1", "cannot be assigned to"),
        ("x = A[0, 0]", "cannot be read"),
        ("A[0, 0] *= 2", r"Only operations '\+=' and '-='"),
        ("A[0, 0] /= 2", r"Only operations '\+=' and '-='"),
        ("qd.atomic_add(A[0, 0], 2)", r"Only operations '\+=' and '-='"),
        ("for i, j in A: pass", "cannot be looped over"),
        ("A[0] += 1", "2 dimensions, but got 1"),
        ("A[0.5, 0] += 1", "must be an integer"),
        ("A[0, 0] += qd.Vector([1, 2])", "is a scalar"),
        ("A.build()", "cannot be called inside a kernel"),
        ("A.print_triplets()", "cannot be called inside a kernel"),
    ],
)
def test_mistakes_in_kernels(define, statement, message):
    module = define(f"@qd.kernel\ndef wrong(A: qd.sparse_matrix_builder()):\n    {statement}")
    with pytest.raises(qd.QuadrantsCompilationError, match=message):
        module.wrong(SparseMatrixBuilder(2, 2, 4))


@pytest.mark.backends("cpu")
def test_wrong_arguments():
    with pytest.raises(TypeError, match="must be f32 or f64, not i32"):
        SparseMatrixBuilder(2, 2, 4, qd.i32)
    with pytest.raises(ValueError, match="`max_num_triplets` must lie between 0 and"):
        SparseMatrixBuilder(2, 2, -1)
    with pytest.raises(TypeError, match=r"`num_cols` must be an integer, not 2\.5"):
        SparseMatrixBuilder(2, 2.5)
    with pytest.raises(ValueError, match="'col_major' or 'row_major', not 'csr'"):
        SparseMatrixBuilder(2, 2, storage_format="csr")
    with pytest.raises(TypeError, match="`A` must be a SparseMatrixBuilder"):
        add(np.eye(2), *random_triplets((2, 2), 1))


def test_printing_keeps_the_triplets(capsys):
    builder = SparseMatrixBuilder(2, 3, 5)
    add(builder, np.int32([1]), np.int32([2]), np.float32([0.1]))
    add(builder, np.int32([0]), np.int32([1]), np.float32([-300]))
    builder.print_triplets()
    assert capsys.readouterr().out == "n=2, m=3, num_triplets=2 (max=5)\n[1, 2] = 0.1\n[0, 1] = -300\n"
    assert builder.build()[0, 1] == -300


@pytest.mark.backends("cpu")
def test_the_backward_pass_adds_no_triplets():
    x, loss = qd.field(qd.f32, 3, needs_grad=True), qd.field(qd.f32, (), needs_grad=True)

    @qd.kernel
    def energy(A: Builder):
        for i in x:
            A[i, i] += x[i]
            loss[None] += x[i] ** 2

    x.fill(3)
    with qd.ad.Tape(loss):
        energy(builder := SparseMatrixBuilder(3, 3, 9))
    assert (dense(builder) == 3 * np.eye(3)).all() and (x.grad.to_numpy() == 6).all()


@pytest.mark.backends("cpu")
def test_without_scipy_only_matrices_are_refused():
    program = """
import sys
sys.modules["scipy"] = None
import quadrants as qd
qd.init(qd.python)
b, x = qd.field(float, 2), qd.field(float, 2)
b.fill(3)
print(qd.linalg.MatrixFreeCG(qd.linalg.LinearOperator(lambda v, out: out.copy_from(v)), b, x), x[1])
qd.linalg.SparseMatrixBuilder(2, 2).build()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.endswith("True 3.0\n")
    assert "ImportError: Sparse matrices need SciPy" in result.stderr and "quadrants-jit[linalg]" in result.stderr
