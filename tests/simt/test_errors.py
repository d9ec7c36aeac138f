"""What would hang or corrupt a GPU, what exceeds a limit, and bad arguments: each is an error at the user's line."""

import pytest

import quadrants as qd
from quadrants._devices.vulkan import connection
from quadrants.simt import block, subgroup

pytestmark = pytest.mark.options(debug=True)


def line_of(kernel, offset):
    return f"test_errors.py:{kernel.__wrapped__.__code__.co_firstlineno + offset}"


@pytest.mark.backends("cpu", "python")
@pytest.mark.parametrize("waits", [False, True], ids=["plain", "with a waiting loop"])
def test_a_barrier_that_only_some_threads_reach(backend, waits):
    flag = qd.field(qd.i32, ())

    @qd.kernel
    def kernel(stragglers: int, quitters: int):
        qd.loop_config(block_dim=64)
        for i in range(100):
            if i % 64 < quitters:
                continue
            for _ in range(2 + (i < stragglers)):
                block.sync()
            if qd.static(waits):
                while qd.atomic_and(flag[None], 0):
                    pass

    kernel(0, 0)
    kernel(64, 5)
    with pytest.raises(qd.QuadrantsAssertionError, match=rf"(?is){line_of(kernel, 7)}.*only .* this barrier"):
        kernel(40, 0)


@pytest.mark.parametrize("index", [8, -1])
def test_a_shared_index_out_of_range(backend, index):
    @qd.kernel
    def kernel(index: int):
        qd.loop_config(block_dim=8)
        for i in range(8):
            cells = block.SharedArray(8, qd.i32)
            cells[index if i == 3 else i] = i
            block.sync()

    with pytest.raises(qd.QuadrantsAssertionError, match=rf"(?s){line_of(kernel, 5)}.*\({index}\) is out of bounds"):
        kernel(index)


@pytest.mark.backends("python")
@pytest.mark.parametrize("between", [lambda: None, block.sync, subgroup.sync], ids=["nothing", "block", "subgroup"])
def test_a_race_names_both_lines(backend, between):
    out = qd.field(qd.i32, 128)

    @qd.kernel
    def kernel():
        qd.loop_config(block_dim=128)
        for i in out:
            cells = block.SharedArray(128, qd.i32)
            cells[i] = i
            between()
            out[i] = cells[127 - i]

    if between is block.sync:
        kernel()
        assert out[0] == 127
    else:
        with pytest.raises(qd.QuadrantsAssertionError, match="a race on shared memory") as caught:
            kernel()
        assert line_of(kernel, 5) in str(caught.value)
        assert line_of(kernel, 7) in str(caught.value)


def run(use, block_dim=64):
    out = qd.field(qd.f32, 64)

    @qd.kernel
    def kernel():
        qd.loop_config(block_dim=block_dim)
        for i in out:
            out[i] = use(i)

    kernel()


def test_limits(backend):
    limit = f"{connection.open_queue().adapter.max_shared_bytes:,}" if backend == "vulkan" else "49,152"
    with pytest.raises(qd.QuadrantsUnsupportedError, match=f"needs 80,000 bytes of shared memory.* allows {limit}"):
        run(lambda i: block.SharedArray((100, 100), qd.f64)[i, i])
    with pytest.raises(qd.QuadrantsUnsupportedError, match=r"block_dim is 2048.* allows 1024"):
        run(block.sync_count_nonzero, 2048)


@pytest.mark.backends("python")
@pytest.mark.parametrize(
    ("use", "text"),
    [
        (lambda i: block.SharedArray(i, qd.f32), "shape must be an integer or a tuple of integers"),
        (lambda i: block.SharedArray((4, 0), qd.f32), "positive and known while compiling"),
        (lambda i: block.SharedArray(4, "f32"), "is not a scalar type"),
        (
            lambda i: block.reduce_add(i, 48, qd.i32),
            "reduce_add: block_dim must be a positive multiple of subgroup size",
        ),
        (lambda i: block.reduce_min(i, 128, None), "dtype must be a type"),
        (lambda i: block.radix_rank_match_atomic_or(i, 128, 8, 0, 8, None, None), "must equal 1 << radix_bits"),
        (lambda i: block.radix_rank_match_atomic_or(i, 128, 7, 0, 7, None, None), "bins must be a SharedArray of 128"),
        (lambda i: subgroup.reduce_add_tiled(i, 7), "log2_size must be from 0 to 6, not 7"),
        (lambda i: subgroup.reduce_add_tiled(i, None), "log2_size must be an integer"),
        (lambda i: subgroup.inclusive_or_tiled(i, i), "log2_size must be an integer that is known while compiling"),
        (lambda i: subgroup.inclusive_xor(i / 2), "f32"),
        (lambda i: subgroup.reduce_add(i, 5), "reduce_add: too many positional arguments"),
        (lambda i: subgroup.shuffle("text", 0), "Threads can exchange numbers"),
        (lambda i: subgroup.shuffle(i, 0.5), "must be an integer"),
        (lambda i: subgroup.ballot(qd.Vector([i, i])), "A predicate must be one number"),
    ],
)
def test_bad_arguments(backend, use, text):
    with pytest.raises(qd.QuadrantsCompilationError, match=text):
        run(use, 128)


@pytest.mark.backends("python")
def test_a_block_dim_that_is_not_the_loops(backend):
    with pytest.raises(qd.QuadrantsCompilationError, match="given as 128, but the loop's is 256"):
        run(lambda i: block.inclusive_max(i, 128, qd.i32), 256)
    width = subgroup.group_size()
    with pytest.warns(UserWarning, match=f"given as {width}, but the loop's is 256. Each subgroup will work alone"):
        run(lambda i: block.reduce_add(i, width, qd.i32), 256)


@pytest.mark.backends("python")
@pytest.mark.parametrize("use", [block.sync, subgroup.invocation_id, lambda: block.SharedArray(2, int)])
def test_outside_a_kernel(backend, use):
    with pytest.raises(qd.QuadrantsSyntaxError, match=r"can only be used inside a @qd\.kernel"):
        use()


@pytest.mark.backends("python")
def test_a_shared_array_is_not_filled_before_its_loop(backend):
    @qd.kernel
    def kernel():
        cells = block.SharedArray(2, int)
        cells[0] = 1
        for _ in range(4):
            cells[1] = cells[0]

    with pytest.raises(qd.QuadrantsSyntaxError, match="both inside and outside a parallel loop"):
        kernel()


@pytest.mark.parametrize("in_blocks", [False, True])
def test_a_failure_ends_those_that_wait_for_it(backend, in_blocks):
    """Each iteration waits for an earlier block, and one in the first never answers."""
    ready = qd.field(qd.i32, 128 if backend in ("python", "cuda") else 4096)

    @qd.kernel
    def chain():
        qd.loop_config(block_dim=32)
        for i in ready:
            if qd.static(in_blocks):
                block.sync()
            assert i != 5, "no answer"
            if i >= 32:
                while qd.volatile_load(ready[i % 32]) == 0:
                    pass
            qd.atomic_exchange(ready[i], 1)

    with pytest.raises(qd.QuadrantsAssertionError, match="no answer"):
        chain()
