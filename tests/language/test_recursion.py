"""Real funcs recurse to a depth that is known only at run time."""

import math

import numpy as np
import pytest

import quadrants as qd

Array = qd.types.ndarray()


@qd.real_func
def fibonacci(n: qd.i32) -> qd.i32:
    if n < 2:
        return n
    return fibonacci(n - 1) + fibonacci(n - 2)


@qd.real_func
def is_even(n: qd.i32) -> qd.i32:
    return 1 if n == 0 else is_odd(n - 1)


@qd.real_func
def is_odd(n: qd.i32) -> qd.i32:
    return 0 if n == 0 else is_even(n - 1)


def test_direct_and_mutual_recursion_in_a_parallel_loop(backend):
    @qd.kernel
    def fill(out: Array):
        for i in range(out.shape[0]):
            out[i, 0], out[i, 1], out[i, 2] = fibonacci(i), is_even(i), is_odd(i + 3)

    out, numbers = np.zeros((11, 3), np.int32), [0, 1]
    while len(numbers) < 11:
        numbers.append(sum(numbers[-2:]))
    fill(out)
    assert out.tolist() == [[numbers[i], 1 - i % 2, (i + 3) % 2] for i in range(11)]


def test_references_vectors_tuples_and_loops(backend):
    vec2 = qd.types.vector(2, qd.f32)

    @qd.real_func
    def count_subsets(first: qd.i32, left: qd.i32, n: qd.i32, count: qd.ref(qd.i32)):
        if left == 0:
            count += 1
            return
        for k in range(first, n):
            count_subsets(k + 1, left - 1, n, count)

    @qd.real_func
    def halve(v: vec2, steps: qd.i32) -> tuple[vec2, qd.i32]:
        if steps == 0:
            return v, 0
        kept = qd.Vector([1.0, 2.0, 4.0])
        inner, depth = halve(v / 2, steps - 1)
        return inner + kept[steps % 3], depth + 1

    @qd.kernel
    def use(out: Array) -> tuple[qd.i32, vec2, qd.i32]:
        count = 0
        count_subsets(0, 3, 7, count)
        for i in out:
            count_subsets(0, i, 5, out[i])
        v, depth = halve(vec2(16, 32), 4)
        return count, v, depth

    out = np.zeros(6, np.int32)
    count, v, depth = use(out)
    assert (count, v.to_list(), depth) == (math.comb(7, 3), [1 + 9, 2 + 9], 4)
    assert out.tolist() == [math.comb(5, k) for k in range(6)]


def test_a_reference_may_be_an_entry_or_be_passed_twice(backend):
    @qd.real_func
    def grow(n: qd.i32, a: qd.ref(qd.i32), b: qd.ref(qd.i32)):
        if n > 0:
            a += b
            grow(n - 1, b, a)

    @qd.kernel
    def use(n: qd.i32) -> tuple[qd.i32, qd.i32, qd.i32]:
        x, v = 1, qd.Vector([1, 1])
        grow(n, x, x)
        grow(n, v[0], v[n % 3])
        return x, v[0], v[1]

    assert use(4) == (2**4, 5, 8)


def test_one_recursion_calls_another_before_and_after_itself(backend):
    @qd.real_func
    def total(n: qd.i32) -> qd.i32:
        return 0 if n == 0 else fibonacci(n) + total(n - 1) + fibonacci(n)

    @qd.kernel
    def use(n: qd.i32) -> qd.i32:
        return total(n)

    assert use(5) == 2 * sum([1, 1, 2, 3, 5])


def test_recursion_through_a_plain_func_with_an_array(backend):
    @qd.func
    def below(tree: qd.template(), node, side):
        return total(tree, 2 * node + side)

    @qd.real_func
    def total(tree: qd.template(), node: qd.i32) -> qd.f32:
        if node >= tree.shape[0]:
            return 0
        return tree[node] + below(tree, node, 1) + below(tree, node, 2)

    @qd.kernel
    def use(tree: Array) -> qd.f32:
        return total(tree, 0)

    assert use(np.arange(20, dtype=np.float32)) == sum(range(20))


@qd.real_func
def depth_of(n: qd.i32) -> qd.i32:
    return 0 if n == 0 else depth_of(n - 1) + 1


@qd.kernel
def descend(n: qd.i32) -> qd.i32:
    return depth_of(n)


def test_too_deep_a_recursion_is_an_error_and_the_next_launch_works(backend):
    with pytest.raises(qd.QuadrantsAssertionError, match=r"recursion of `depth_of` is deeper than [\d,]+ calls"):
        descend(-1)
    assert descend(500) == 500


@pytest.mark.backends("cpu")
def test_the_cpu_recurses_a_hundred_thousand_calls_deep(backend):
    assert descend(100_000) == 100_000


@pytest.mark.backends("cpu")
@pytest.mark.parametrize(
    "decorator, result, step, cause",
    [
        ("real_func", "", "pass", "needs an annotation for its result"),
        ("real_func", " -> int", "qd.simt.block.sync()", "cannot use blocks"),
        ("func", " -> int", "pass", "use @qd.real_func"),
    ],
)
def test_recursion_that_cannot_work_says_why(backend, define, decorator, result, step, cause):
    module = define(
        f"@qd.{decorator}\ndef down(n: int){result}:\n    {step}\n    return down(n - 1) if n else 0\n"
        "@qd.kernel\ndef use():\n    for i in range(4):\n        down(i)\n"
    )
    with pytest.raises(qd.QuadrantsCompilationError, match=cause):
        module.use()


@pytest.mark.backends("python")
def test_a_reference_that_cannot_be_passed_on_is_named(backend, define):
    module = define(
        "@qd.real_func\ndef down(total: qd.template(), n: int):\n    if n:\n        total += n\n"
        "        down(total, n - 1)\n"
        "@qd.kernel\ndef use():\n    outer = 0\n    for i in range(4):\n        down(outer, i)\n"
    )
    with pytest.raises(qd.QuadrantsUnsupportedError, match=r"\^\n`down` is recursive.*`total`.*outside the parallel"):
        module.use()
