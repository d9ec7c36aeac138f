"""Local arrays, and lists with runtime indices. The expected values come from NumPy and from calculus."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import quadrants as qd
from quadrants.math import mat2, vec2

Array = qd.types.ndarray()
host = pytest.mark.backends("python")


@qd.dataclass
class Visit:
    node: qd.i32
    offset: vec2

    @qd.func
    def move(self, by):
        self.offset += by


@qd.func
def push(stack, top: qd.template(), node, offset):
    stack[top] = Visit(node)
    stack[top].move(offset)
    top += 1


@qd.func
def new_stack():
    return qd.local_array(Visit, 24)


@qd.kernel
def sum_leaves(tree: Array, out: qd.types.ndarray(vec2)):
    """For each subtree, the sum of its leaves' positions."""
    for root in out:
        stack, top = new_stack(), 0
        push(stack, top, root, vec2(0))
        while top > 0:
            top -= 1
            here = stack[top]
            here.move(tree[here.node].shift)
            if tree[here.node].children[0] < 0:
                out[root] += here.offset
            else:
                for k in range(2):
                    push(stack, top, tree[here.node].children[k], here.offset)


def test_a_stack_of_structs_walks_a_tree(backend):
    tree = np.zeros(31, [("children", "i4", 2), ("shift", "f4", 2)])
    tree["shift"] = np.random.default_rng(0).integers(-9, 9, (31, 2))
    tree["children"] = [(2 * k + 1, 2 * k + 2) if k < 15 else (-1, -1) for k in range(31)]

    def leaves(k):
        below = [leaf for child in tree["children"][k] if child >= 0 for leaf in leaves(child)]
        return [tree["shift"][k] + leaf for leaf in below or [0]]

    sum_leaves(tree, out := np.zeros((31, 2), np.float32))
    assert_array_equal(out, [np.sum(leaves(k), 0) for k in range(31)])


Link = qd.types.struct(frame=mat2, end=qd.types.struct(at=vec2, count=qd.i32))


@qd.kernel
def reach(as_list: qd.template(), angles: Array, joints: int, tips: qd.types.ndarray(vec2), loss: Array):
    """The arms' links are placed from the base, and then summed from the tip."""
    for arm in tips:
        links = [Link() for _ in range(5)] if qd.static(as_list) else qd.local_array(Link, 20)
        links[0].frame = mat2(1, 0, 0, 1)
        for k in range(joints):
            c, s = qd.cos(angles[arm, k]), qd.sin(angles[arm, k])
            links[k + 1].frame = links[k].frame @ mat2(c, -s, s, c)
            links[k + 1].end.at = links[k + 1].frame[:, 0]
            links[k + 1].end.count += k + 1
        for back in range(joints):
            k = joints - back
            links[k].end.at.y *= links[k].end.count
            links[k - 1].end.at.x += links[k].end.at.x
            links[0].end.at[joints % 2 + 1] += links[k].end.at.y
        tips[arm] = links[0].end.at
        loss[None] += links[0].end.at.sum()


@pytest.mark.backends("cpu", "python")
def test_an_arm_and_its_derivatives(backend):
    check_arm(backend, as_list=False)


@host
def test_an_arm_in_a_list(backend):
    check_arm(backend, as_list=True)


@pytest.mark.backends("vulkan", "cuda")
def test_derivatives_on_a_gpu(backend):
    @qd.kernel
    def powers(x: Array, n: int, loss: Array):
        for i in x:
            terms = qd.local_array(vec2, 4)
            terms[0].x = 1
            for k in range(n):
                terms[k + 1] = terms[k].yx * x[i]
            loss[None] += terms[n].y

    x, loss = qd.ndarray(qd.f32, 3, needs_grad=True), qd.ndarray(qd.f32, (), needs_grad=True)
    x.from_numpy(np.array([1, 2, -3]))
    with qd.ad.Tape(loss):
        powers(x, 3, loss)
    assert x.grad.to_numpy().tolist() == [3, 12, 27]


def check_arm(backend, as_list):
    values = np.random.default_rng(0).uniform(-1, 1, (9, 4))
    angles, loss = qd.ndarray(qd.f32, (9, 4), True, True), qd.ndarray(qd.f32, (), True, True)
    angles.from_numpy(values)
    tips, total, weights = qd.ndarray(vec2, 9), values.cumsum(1), np.arange(1, 5)
    with qd.ad.Tape(loss):
        reach(as_list, angles, 4, tips, loss)
    assert_allclose(tips.to_numpy().T, [np.cos(total).sum(1), np.sin(total) @ weights], atol=1e-5)
    slopes = (weights * np.cos(total) - np.sin(total))[:, ::-1].cumsum(1)[:, ::-1]
    assert_allclose(angles.grad.to_numpy(), slopes, atol=1e-4)
    if backend == "python":
        with qd.ad.FwdMode(loss, angles, values):
            reach(as_list, angles, 4, tips, loss)
        assert_allclose(loss.dual[None], (slopes * values).sum(), rtol=1e-4)


def test_each_trip_starts_with_zeros_and_iterations_share_an_outer_array(backend):
    @qd.kernel
    def histograms(keys: Array, out: Array):
        counts, totals = qd.local_array(qd.math.ivec2, (2, 9)), [0, 0, 0]
        for i in keys:
            for trip in range(3):
                seen = qd.local_array(int, 40)
                seen[keys[i]] += 1
                counts[trip % 2, keys[i] % 9][i % 2] += seen[keys[i]] + seen[39]
            totals[keys[i] % 3] += 1
        for j, k in counts:
            out[j, k] = counts[j, k].x + 100 * counts[j, k].y + 10_000 * totals[k % 3] + len(counts)

    keys, out, expected = np.arange(50, dtype=np.int32) ** 2 % 39, np.zeros((2, 9), np.int32), np.zeros(9, int)
    histograms(keys, out)
    np.add.at(expected, keys % 9, 100 ** (np.arange(50) % 2))
    assert_array_equal(out, np.outer([2, 1], expected) + 10_000 * np.tile(np.bincount(keys % 3, minlength=3), 3) + 2)


@qd.real_func
def quicksort(points: qd.types.ndarray(Visit), low: int, high: int):
    if low < high:
        split = low
        for k in range(low, high + 1):
            if points[k].node <= points[high].node:
                points[split], points[k] = points[k], points[split]
                split += 1
        quicksort(points, low, split - 2)
        quicksort(points, split, high)


@host
def test_a_recursive_func_takes_either_of_two_arrays(backend):
    @qd.kernel
    def sort_rows(keys: Array, out: Array):
        for i in range(keys.shape[0]):
            up, down = qd.local_array(Visit, 7), qd.local_array(Visit, 7)
            down.fill(Visit(offset=[0, 5]))
            for k in up:
                up[k] = Visit(keys[i, k], [k, 0])
                down.node[k], down[k].offset.x = -keys[i, k], k
            quicksort(up, 0, 6)
            quicksort(down, 0, 6)
            for k in up:
                out[i, k] = up[k].offset.x + 10 * down[k].offset.sum()

    keys = np.random.default_rng(0).permutation(21).reshape(3, 7).astype(np.int32)
    sort_rows(keys, out := np.zeros((3, 7), np.float32))
    assert_array_equal(out, keys.argsort() + 10 * ((-keys).argsort() + 5))


@host
def test_a_struct_may_keep_an_array_with_its_count(backend):
    @qd.func
    def append(stack: qd.template(), value):
        stack.items[stack.top] = value
        stack.top += 1

    @qd.func
    def last(stack):
        return stack.items[stack.top - 1]

    @qd.kernel
    def run() -> tuple[vec2, vec2]:
        a, b = [qd.Struct(items=qd.local_array(vec2, 4), top=0) for _ in range(2)]
        append(a, vec2(1, 2))
        append(b, vec2(3, 4))
        append(a, last(a) + last(b))
        return last(a), last(b)

    assert_array_equal(run(), [[4, 6], [3, 4]])


CORNERS = (vec2(0, 1), vec2(2, 3), vec2(4, 5))
VISITS = [Visit(7, [1, 2]), Visit(8, [3, 4])]


@host
def test_constant_and_nested_lists(backend):
    @qd.kernel
    def look_up(i: int, j: int) -> tuple[float, float, int, float]:
        grid = [[0, 1, 2], [3, 4, 5]]
        grid[j][i] = 10 * qd.atomic_max(grid[j][i], 4) + grid[j][i]
        mixed = [1, 2.5]
        mixed[j] *= 3
        node, offset = VISITS[j]
        return CORNERS[i].y + (0.5, 1)[j], node + offset[j], sum(grid[0]) + 100 * sum(grid[1]), sum(mixed)

    assert look_up(1, 0) == (3.5, 8, 16 + 1200, 5.5)
    assert look_up(2, 1) == (6, 12, 3 + 6200, 8.5)


@qd.kernel
def poke(i: int, j: int) -> int:
    before, joints, after = qd.local_array(int, 3), qd.local_array(Visit, (2, 3)), qd.local_array(int, 3)
    joints[1, i].node = 5
    return before[j] + after[j] + joints[1, 2].node


@pytest.mark.options(debug=True)
def test_an_index_is_checked_under_debug(backend):
    assert poke(2, 0) == 5
    for index in (3, -1):
        with pytest.raises(qd.QuadrantsAssertionError, match=rf"\(1, {index}\) is out of bounds for `joints.node`"):
            poke(index, 0)


@pytest.mark.backends("cpu", "vulkan", "cuda")
def test_otherwise_a_bad_index_stays_within_the_array(backend):
    assert {poke(i, j) for i in (3, 5, -1, 2**30) for j in range(3)} == {5}


@host
@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("a = qd.local_array(float, n)", TypeError, "known while compiling"),
        ("a = qd.local_array(float, 0)", TypeError, "positive"),
        ("a = qd.local_array(qd.math.vec4, 20_000)", NotImplementedError, "320,000 bytes"),
        ("a = qd.local_array(str, 2)", TypeError, "not a scalar type"),
        ("a = qd.local_array(float, 2); a[2] = 1", IndexError, r"Index 2 is out of bounds for `a`, of shape \(2,\)"),
        ("a = qd.local_array(float, 2); a[0, 1] = 1", IndexError, r"`a` has 1 dimension\b"),
        ("a = qd.local_array(float, 2); a[0.5 * n] = 1", TypeError, "must be an integer"),
        ("a = qd.local_array(float, 2); a = a", SyntaxError, "whole array"),
        ("a = qd.local_array(float, 2); a[n] = 1", AssertionError, r"Index \(2\) is out of bounds for `a`"),
        ("a = qd.local_array(Pair, 2); a[0] = 1", TypeError, "Expected a struct of x, y"),
        ("a = qd.local_array(Pair, 2); a[0].z = 1", qd.QuadrantsCompilationError, "no member `z`"),
        ("a = qd.Struct(s=qd.local_array(int, 2)); a = qd.Struct(s=x)", SyntaxError, "`s` holds a local array"),
        ("a = [1, 2]; a[n] = 1", AssertionError, "Index 2 is out of bounds"),
        ("a = [1, qd.Vector([1, 2])]; b = a[n]", TypeError, "has a runtime i32 and a vector of 2"),
        ("a = [Pair(), qd.Struct(x=1, y=2)]; b = a[n]", TypeError, "struct type"),
        ("b = [x, x][n]", TypeError, "has an array. Unroll"),
        ("a = []; b = a[n]", TypeError, "empty"),
        ("TABLE[n] = 1", SyntaxError, "cannot be assigned to"),
    ],
)
def test_mistakes(backend, define, body, error, message):
    header = "Pair, TABLE = qd.types.struct(x=int, y=int), [1, 2, 3]\n@qd.kernel\ndef run(n: int, x: qd.Tensor):"
    with pytest.raises(error, match=message) as raised:
        define(f"{header}\n    {body}").run(2, np.zeros(2))
    assert ".py:5" in str(raised.value)
