"""Random programs on quantised fields, against Python running the same source on a plain model of each field.

The suite runs a few seeds. For more, set `QD_FUZZ_SEEDS=100:2000`.
"""

import linecache
import os
import random
import types

import numpy as np
import pytest

import quadrants as qd
from tests.quant.model import Fixed, Float, Int, packed, quant_array, stored_together

pytestmark = [pytest.mark.usefixtures("backend"), pytest.mark.filterwarnings("error:bit_vectorize")]
SEEDS = range(*map(int, os.environ.get("QD_FUZZ_SEEDS", "0:4").split(":")))


def define(lines, names):
    source, file = "\n".join(lines) + "\n", f"<quantised {hash(tuple(lines))}>"
    linecache.cache[file] = (0, None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), names)
    return names["program"]


# ---------------------------------------------------------------- members of words


class Model:
    """A field whose values are rounded at each store. `group` lists those that share its exponent."""

    def __init__(self, kind, group=None):
        self.kind, self.group, self.values = kind, group, {}

    def __getitem__(self, i):
        value = self.values.get(i, 0)
        return value if isinstance(self.kind, Int) else np.float32(value)

    def __setitem__(self, i, value):
        if not self.group:
            self.values[i] = self.kind.stored(value)
            return
        given = [value if model is self else model[i] for model in self.group]
        for model, stored in zip(self.group, stored_together([model.kind for model in self.group], given)):
            model.values[i] = stored


def draw_kind(draw, most_bits, has_floats):
    signed, exp = draw.random() < 0.6, draw.randint(1, 6)
    if has_floats and most_bits > exp + 1 and draw.random() < 0.4:
        return Float(exp, draw.randint(1, min(most_bits - exp, 23)), signed)
    if draw.random() < 0.4:
        return Fixed(draw.randint(1, min(most_bits, 22)), signed, 2.0 ** draw.randint(-6, 2))
    return Int(draw.randint(1, min(most_bits, 24)), signed, qd.i32)


def draw_word(draw, length):
    """Fields that share their words, each with its model."""
    bits, form = draw.choice([8, 16, 32, 64]), draw.random()
    if form < 0.3:
        lanes = draw.choice([2, 3, 4, 6])
        kind = draw_kind(draw, bits // lanes, has_floats=False)
        return [(quant_array(kind, (length // lanes,), (lanes,), bits), Model(kind))]
    if form < 0.55:
        exp, count, group = draw.randint(2, 4), draw.randint(2, 2 + (bits > 8)), []
        kinds = [Float(exp, draw.randint(2, min((bits - exp) // count, 23)), draw.random() < 0.7) for _ in range(count)]
        group += [Model(kind, group) for kind in kinds]
        return list(zip(packed(*kinds, bits=bits, shape=length, shared_exponent=True), group))
    kinds = []
    while (free := bits - sum(kind.bits for kind in kinds)) and len(kinds) < 4:
        kinds.append(draw_kind(draw, free, has_floats=True))
    return list(zip(packed(*kinds, bits=bits, shape=length), map(Model, kinds)))


def draw_statement(draw, models):
    """Each iteration has its own elements, and yet shares a quant array's words with other iterations."""
    target = draw.choice(list(models))
    kind = models[target].kind
    alike = [name for name, model in models.items() if isinstance(model.kind, Int) == isinstance(kind, Int)]
    source = f"{draw.choice(alike)}[i]"
    if isinstance(kind, Int):
        value = draw.choice([source, f"{source} * 3 - i", f"{source} >> 1", str(draw.randint(-99, 99))])
        operator = draw.choice(["=", "=", "+=", "-=", "&=", "|=", "^="])
    else:
        value = draw.choice([source, f"-{source}", f"{source} * 0.75", f"inputs[i] * {2.0 ** draw.randint(-8, 8)}"])
        operator = draw.choice(["=", "=", "*=", "+=", "-="][: 3 if isinstance(kind, Fixed) else 5])
    condition = f"if i % {draw.randint(2, 3)}: " * (draw.random() < 0.2)
    # The write to `marks` keeps stores that share an exponent apart, so that each rounds as the model's does.
    return [f"        {condition}{target}[i] {operator} {value}", "        marks[i] = i"]


@pytest.mark.options(fast_math=False)
def test_members_of_words_agree_with_their_models():
    length = 24
    for seed in SEEDS:
        draw = random.Random(seed)
        pairs = {f"f{n}": pair for n, pair in enumerate(pair for _ in range(2) for pair in draw_word(draw, length))}
        fields, models = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
        lines = ["def program(inputs: Array, marks: Array):", f"    for i in range({length}):"]
        lines += [line for _ in range(8) for line in draw_statement(draw, models)]
        inputs, marks = np.random.default_rng(seed).normal(size=length).astype(np.float32), np.zeros(length, np.int32)
        for name, model in models.items():
            fields[name].from_numpy(first := np.roll(inputs, draw.randrange(length)) * 9)
            for i, value in enumerate(first.tolist()):
                model[i] = value
        qd.kernel(define(lines, fields | {"Array": qd.types.ndarray()}))(inputs, marks)
        define(lines, models | {"Array": None})(inputs, marks)
        for name, model in models.items():
            expected = [model[i] for i in range(length)]
            assert fields[name].to_numpy().tolist() == expected, "\n".join([f"seed {seed}, {model.kind}", *lines])


# ---------------------------------------------------------------- loops over bits


def draw_integer(draw, depth):
    if not depth or draw.random() < 0.2:
        cell = f"{draw.choice('ab')}[i, j + {draw.choice([0, 0, 1, -1, 5, -9, 'n'])}]"
        return draw.choice([cell, cell, cell, "x", "y", "i", "j", "n", str(draw.randint(-3, 3))])
    a, b = draw_integer(draw, depth - 1), draw_integer(draw, depth - 1)
    binary = [f"({a} {operator} {b})" for operator in "++-&|^"]
    others = [f"min({a}, {b})", f"max({a}, {b})", f"(~{a})", f"(-{a})", f"(({a} & 7) * ({b} & 3))"]
    choices = [f"int({draw_condition(draw, depth - 1)})", f"({a} if {draw_condition(draw, depth - 1)} else {b})"]
    return draw.choice(binary + others + choices)


def draw_condition(draw, depth):
    sides = [draw_integer(draw, depth), draw_integer(draw, 0)]
    if draw.random() < 0.3:  # The index against a bound, also where the sum wraps within a word.
        start = draw.choice([0, 0, 2**31 - 1 - draw.randint(9, 30)])
        sides = [f"wrap(j + {start})", str(draw.choice([0, 9, 17, 32, 5 - 2**31, 2**31 - 3]))]
    draw.shuffle(sides)
    test = f" {draw.choice(['<', '<=', '>', '>=', '==', '!='])} ".join(sides)
    return f"({test} {draw.choice(['and', 'or'])} {draw_condition(draw, 0)})" if depth and draw.random() < 0.3 else test


def draw_block(draw, depth):
    for _ in range(draw.randint(1, 3)):
        indent, form = "    " * depth, draw.random()
        if form < 0.3 and depth < 4:
            loop = [f"for k{depth} in range({draw.randint(0, 3)}):"]
            for heading in draw.choice([loop, *[[f"if {draw_condition(draw, 1)}:", "else:"][:n] for n in (1, 2)]]):
                yield indent + heading
                yield from draw_block(draw, depth + 1)
        elif form < 0.4:
            yield f"{indent}if {draw_condition(draw, 1)}: continue"
        else:
            target = draw.choice(["x =", "y =", "x +=", "out[i, j] =", "moved[i, j - 3] =", "total[None] +="])
            yield f"{indent}{target} {draw_integer(draw, 2)}"


class Bits(dict):
    """A model of a quant array of bits. Looping over it gives its indices."""

    def __init__(self, kind, values):
        super().__init__((index, kind.stored(value)) for index, value in np.ndenumerate(values))
        self.kind = kind

    def __setitem__(self, index, value):
        super().__setitem__(index, self.kind.stored(value))


def test_sliced_loops_agree_with_python():
    for seed in SEEDS:
        draw, fields, models = random.Random(seed), {}, {}
        bits, n = draw.choice([8, 16, 32, 64]), draw.randint(-9, 9)
        lanes = draw.choice([bits, bits, draw.randint(2, bits)])
        words = (2, 50 // lanes + 1)
        for number, name in enumerate(["a", "b", "out", "moved"]):
            kind = Int(1, draw.random() < 0.3, qd.i32)
            fields[name] = quant_array(kind, words, (1, lanes), bits)
            fields[name].from_numpy(values := np.random.default_rng([seed, number]).integers(0, 2, fields[name].shape))
            models[name] = Bits(kind, values)
        fields["total"], models["total"] = qd.field(qd.i32, ()), {None: 0}
        lines = [
            "def program(n: int):",
            "    qd.loop_config(bit_vectorize=True)",
            "    for i, j in a:",
            f"        if j < 9 or j >= {words[1] * lanes - 9}: continue",
            "        x, y = 0, 1",
            *draw_block(draw, 2),
            *draw_block(draw, 2),
            "        total[None] += x - y",
        ]
        qd.kernel(define(lines, fields | {"qd": qd, "wrap": qd.i32}))(n)
        plain = {"qd": types.SimpleNamespace(loop_config=dict), "wrap": Int(32).stored}
        define(lines, models | plain)(n)
        report = "\n".join([f"seed {seed}, {lanes} of {bits} bits, n = {n}", *lines])
        assert fields["total"][None] == Int(32).stored(models["total"][None]), report
        for name in ("out", "moved"):
            assert dict(np.ndenumerate(fields[name].to_numpy())) == models[name], report
