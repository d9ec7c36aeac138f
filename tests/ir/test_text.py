"""The text form of the IR parses back, at every stage of every target, and bad text is refused at its line."""

import functools
import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import quadrants as qd
from quadrants._runtime import lowered
from quadrants_codegen.abi import STATUS, Variant
from quadrants_codegen.cpu import ops as cpu_ops
from quadrants_codegen.cpu.target import CpuTarget
from quadrants_codegen.cuda import member_masks
from quadrants_codegen.cuda.target import CudaTarget
from quadrants_codegen.gpu import grid
from quadrants_codegen.ir import ops, types
from quadrants_codegen.ir.attributes import Buffer, Message, Space
from quadrants_codegen.ir.builder import Builder
from quadrants_codegen.ir.nodes import Kernel, const
from quadrants_codegen.ir.parser import parse, parse_all
from quadrants_codegen.ir.printer import to_text
from quadrants_codegen.ir.tokens import ParseError
from quadrants_codegen.ir.verifier import verify
from quadrants_codegen.module import Module
from quadrants_codegen.spirv.target import SpirvTarget
from quadrants_codegen.target import Lowering
from tests.cpu.processors import PROCESSORS

Array = qd.types.ndarray()
TARGETS = {
    "cpu": CpuTarget(replace(PROCESSORS["avx2"], always_vectorises=True)),
    "cuda": CudaTarget(),
    "vulkan": SpirvTarget(),
}


@qd.kernel
def scatter(x: Array, counts: Array, points: Array) -> qd.f32:
    total = 0.0
    for i in x:
        points[0, counts[i]] += 1
    for i in x:
        counts[qd.i32(x[i])] += 1
        total += points[i, 0] * points[i, 1] + qd.random()
    for i in x:
        if x[i] > 0:
            points[qd.atomic_add(counts[0], 1), 0] = x[i]
    return total


@qd.kernel
def cooperate(x: Array, counts: Array, points: Array):
    qd.loop_config(block_dim=32)
    for i in x:
        total = qd.simt.block.SharedArray((1,), qd.f16)
        total[0] = 0
        qd.simt.block.sync()
        total[0] += qd.f16(x[i])
        x[i] = qd.simt.subgroup.shuffle(x[i], qd.u32(0)) + total[0]
    for i in x:
        while qd.volatile_load(counts[0]) < i:
            pass
        counts[0] += 1


@qd.real_func
def descend(n: qd.i32) -> qd.i32:
    assert n >= 0, f"# it's {{{n}}}\n"
    return 0 if n == 0 else descend(n - 1) + 1


@qd.func
def swap(a: qd.template(), b: qd.template()):
    a, b = b, a


@qd.kernel
def call(x: Array, counts: Array, points: Array):
    a, b = counts[0], descend(counts[1])
    swap(a, b)
    swap(a, b)
    print(f"{a:4d}", x[b])
    for i in x:
        x[i] = float("nan")


@qd.kernel
def large(x: Array, counts: Array, points: Array):
    if counts[0]:
        for k in qd.static(range(400)):
            x[k] = x[k + 1] * 2


@qd.kernel(graph=True)
def repeat(x: Array, counts: Array, points: Array, flag: qd.types.ndarray(qd.i32, 0)):
    while qd.graph.do_while(flag):
        for i in x:
            x[i] += 1
        flag[()] -= 1


@qd.kernel
def batch(x: Array, counts: Array, points: Array):
    qd.loop_config(serialize=True)
    for env in counts:
        if counts[env]:
            points[counts[env], env] = 1
    for i in counts:
        x[counts[i]] += 1
        x[counts[i] + 1] += 1


KERNELS = [scatter, cooperate, call, large, repeat, batch]


@functools.cache
def stages(kernel, arch):
    """The IR as the frontend gives it, and then before and after each pass."""
    found, check = [], Lowering.check

    def note(lowering, ir, after):
        found.append(ir)
        check(lowering, ir, after)

    qd.init(qd.python, debug=kernel is call, unrolling_limit=0)
    try:
        with mock.patch.object(Lowering, "check", note), mock.patch.object(lowered, "_target", lambda _: TARGETS[arch]):
            arrays = np.zeros(401, np.float32), np.zeros(4, np.int32), np.zeros((4, 2), np.float32)
            kernel.lower(*arrays, *[np.zeros((), np.int32)] * (kernel is repeat))
    finally:
        qd.reset()
    return list({id(ir): ir for ir in found}.values())


# Only the CPU moves code into functions, which is what `large` is for.
CASES = [(kernel, arch) for kernel in KERNELS for arch in TARGETS if kernel is not large or arch == "cpu"]
every_case = pytest.mark.parametrize(("kernel", "arch"), CASES, ids=lambda each: getattr(each, "__name__", each))


@every_case
def test_every_stage_parses_back(kernel, arch):
    for text, ir in {to_text(ir): ir for ir in stages(kernel, arch)}.items():
        parsed = parse(text)
        verify(parsed, "parsing")
        assert to_text(parsed) == text
        assert to_text(parsed, canonical=True) == to_text(ir, canonical=True)


def without_names(assembly):
    """For people who read it, SPIR-V's assembly names its ids after the buffers, and has source lines in comments."""
    numbers, code = {}, re.sub(r" *(OpName|;).*\n", "", assembly)
    return re.sub(r"%[\w.]+", lambda id: str(numbers.setdefault(id[0], len(numbers))), code)


@every_case
def test_the_canonical_text_holds_all_that_code_depends_on(kernel, arch):
    """It is the key of the cache. If a kernel that is made from it alone compiles alike, the key misses nothing."""

    def code(ir):
        module = Module(ir, TARGETS[arch])
        texts = [module.lower(task, Variant.plain(ir)).text for task in module.schedule.tasks]
        return list(map(without_names, texts)) if arch == "vulkan" else texts

    original = stages(kernel, arch)[0]
    parsed = parse(to_text(original, canonical=True))
    assert code(replace(parsed, name=original.name)) == code(original)


def test_the_kernels_reach_what_is_particular_to_each_target():
    text = "".join(to_text(ir) for case in CASES for ir in stages(*case))
    own = {
        op.name for module in (cpu_ops, member_masks, grid) for op in vars(module).values() if isinstance(op, ops.Op)
    }
    assert own and {name for name in own if not re.search(rf"(^ +|= ){name}\b", text, re.MULTILINE)} == set()
    attributes = ["Row(", "ChunkPlan(", "WorkQueue(", "Word(", "OverBlocks(", "{add}", "{&", "{^", "message0(", " of @"]
    assert [each for each in attributes if each not in text] == []


@pytest.mark.parametrize("type", types.ALL, ids=str)
def test_constants_keep_their_bits(type):
    width, rng = 8 * type.size, np.random.default_rng(0)
    patterns = [0, 1, 1 << width - 1, (1 << width) - 1, *rng.integers(0, 1 << width, 50, np.uint64).tolist()]
    values = [type.from_bits(bits & 1 if type is types.u1 else bits) for bits in patterns]
    values += [type.numpy(x) for x in (np.inf, -np.inf, np.nan, 1e-7)] if type.is_float else []
    b, cell = Builder(), Buffer("cell", type, Space.SCRATCH)
    for value in values:
        b.store(cell, const(type, value))
    parsed = parse(to_text(Kernel("k", b.region)))
    assert [node.args[0].attr.tobytes() for node in parsed.body] == [value.tobytes() for value in values]


def test_awkward_names_and_messages_survive():
    names = ["", "0", "0", "a b", "a_b", "p.x[1]", "größe", "it's", "nan", "", "else"]
    parts = ("# {'\"\\\n\0 \u2028 😀", (types.f32, "#.3g"), "")
    b = Builder()
    for name in names:
        b.store(Buffer(name, types.i32, Space.LOCAL), 1)
    b.emit(ops.PRINT, args=(const(types.f32, 1),), attr=Message(parts))
    *stores, shown = parse(text := to_text(Kernel("<lambda>", b.region))).body
    assert len({node.attr for node in stores}) == len(names)
    assert shown.attr.parts == parts
    assert to_text(parse(text)) == text


def test_text_may_be_written_by_hand():
    text = """
# Any name, indent and comment will do.
global @x: f32[?]

kernel scale($factor: f32, @x) -> () [logical]
    %i: i64 = for i64(0), extent(@x, 0)  # Every element.
        %old: f32 = load @x[%i]

        %new: f32 = mul %old, $factor {fast}
        store @x[%i], %new
"""
    kernel = parse(text)
    (loop,) = kernel.body
    load, product, store = loop.regions[0]
    assert (load.op, load.attr, load.args) == (ops.LOAD, kernel.buffers[0], (loop,))
    assert (product.args, product.attr, store.args) == ((load, kernel.scalars[0]), True, (loop, product))


def test_known_buffers_keep_their_identity():
    text = "scratch @status: {}[]\nkernel k(@status) -> () []"
    assert parse(text.format("u32"), [STATUS]).buffers[0] is STATUS
    assert parse(text.format("i32"), [STATUS]).buffers[0] is not STATUS


def test_several_kernels_each_have_their_own_names():
    one = "global @x: {}[]\nkernel k(@x) -> () []\n  %0: void = call {{&f}}\nfunction &f() -> ()\n"
    kernels = parse_all(one.format("i32") + one.format("f64"))
    assert [kernel.buffers[0].type for kernel in kernels] == [types.i32, types.f64]


HEAD = "global @x: i32[?]\nkernel k($0: i32, @x) -> () [logical]\n"


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("", 1, "no `kernel` follows"),
        ("hello", 1, "expected a declaration, `kernel` or `function`, but found `hello`"),
        ("  break\nkernel k() -> () []", 1, "no `kernel` comes before it"),
        ("kernel k() -> () []\nkernel k() -> () []", 2, "a second kernel begins here"),
        ("global @x: i33[]\nkernel k() -> () []", 1, "expected a type, but found `i33`"),
        ("global @x: i32[2] strides [1, 1]\nkernel k() -> () []", 1, "as many strides as extents"),
        ("local @x: i32[]\nlocal @x: i32[]\nkernel k() -> () []", 2, "@x is defined twice"),
        ("kernel k(@y) -> () []", 1, "@y is not defined"),
        ("kernel k() -> () [legible]", 1, "expected a property, but found `legible`"),
        ("kernel k() -> (", 1, "expected a buffer, but the line ends"),
        (HEAD + "  %a: i32 = plus $0, $0", 3, "expected an op, but found `plus`"),
        (HEAD + "  %a = add $0, $0", 3, "expected `:`, but found `=`"),
        (HEAD + "\n  # A comment.\n  %a: i32 = add $0, %b", 5, "%b is not defined"),
        (HEAD + "  %a: i32 = add $0, $1", 3, "$1 is not defined"),
        (HEAD + "  %a: i32 = add $0, 1", 3, "expected an operand, but found `1`"),
        (HEAD + "  %a: i32 = add $0 $0", 3, "expected the end of the line, but found `$0`"),
        (HEAD + "  %a: i32 = neg $0\n  %a: i32 = neg $0", 4, "%a is defined twice"),
        (HEAD + "  %a: u8 = neg u8(256)", 3, "u8 cannot hold 256"),
        (HEAD + "  %a: i32 = neg i32(1.5)", 3, "expected an integer, but found `1.5`"),
        (HEAD + "  %a: f32 = neg f32(nan 0x1)", 3, "0x1 is no f32 NaN"),
        (HEAD + "  %a: i32 = neg $0 !quick", 3, "expected a hint, but found `quick`"),
        (HEAD + "  store @x[$0]", 3, "expected `,`, but the line ends"),
        (HEAD + "  store @x[$0 $0], $0", 3, "expected `,` or `]`, but found `$0`"),
        (HEAD + "  store @x[$0], $0\n    break", 4, "the indent matches no region"),
        (HEAD + "  loop\n      break\n    break", 5, "the indent matches no region"),
        (HEAD + "  loop\n    break\n  else", 5, "this `else` follows no `if`"),
        (HEAD + "  %a: void = call {&f}", 3, "&f is not defined"),
        (HEAD + "  parallel {ParallelOptions(size=1)}", 3, "not the members of a ParallelOptions"),
        (HEAD + "  parallel {Options()}", 3, "expected an attribute, but found `Options`"),
        (HEAD + "  print {message0(3)}", 3, "each part of a message is a string"),
        (HEAD + "  print {message0('a)}", 3, "expected an attribute, but found `'`"),
        (HEAD + "  print {message0('\\x')}", 3, "a string has a bad escape"),
    ],
)
def test_bad_text_is_refused_at_its_line(text, line, cause):
    with pytest.raises(ParseError, match=rf"^line {line}: .*{re.escape(cause)}") as error:
        parse(text)
    assert error.value.line == line and text.split("\n")[line - 1].strip() in str(error.value)


def test_damaged_text_never_raises_anything_else():
    texts = [
        to_text(stages(call, "cpu")[0]),
        next(t for t in map(to_text, stages(scatter, "cpu")) if "WorkQueue(" in t),
    ]
    rng, refused = np.random.default_rng(0), 0
    for text in texts * 60:
        words = re.findall(r"\w+|\s+|.", re.sub(r" +# \w+:\d+", "", text))
        words[rng.integers(len(words))] = rng.choice(["", words[rng.integers(len(words))]])
        try:
            parse("".join(words))
        except ParseError:
            refused += 1
    assert refused > 60
