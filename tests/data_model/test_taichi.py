"""What a program that was written for Taichi finds, beyond upstream's language."""

import numpy as np
import pytest

import quadrants as qd
from quadrants.graph import Arg, ArgKind, GraphBuilder

pytestmark = [pytest.mark.backends("cpu"), pytest.mark.usefixtures("backend")]


@pytest.mark.parametrize(
    "kind", ["Assertion", "Compilation", "Index", "Name", "Runtime", "RuntimeType", "Syntax", "Type"]
)
def test_the_exceptions_have_taichis_names_too(kind):
    name = f"Taichi{kind}Error"
    assert getattr(qd, name) is getattr(qd.lang.exception, name) is getattr(qd, f"Quadrants{kind}Error")


@pytest.mark.parametrize("name", ["opengl", "gles", "dx11", "dx12"])
def test_its_other_backends_count_as_absent(name):
    with pytest.warns(RuntimeWarning, match=f"{name} is unavailable.*Try qd.vulkan"):
        qd.init(arch=getattr(qd, name))
    assert qd.cfg.arch == qd.cpu


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: qd.ui.Window("title", (4, 4)), r"qd\.ui: .*Use qd\.GUI"),
        (lambda: qd.aot.Module(), r"qd\.aot: .*Call the kernels from Python"),
        (lambda: qd.types.rw_texture(num_dimensions=2), r"qd\.types\.rw_texture: .*in a field"),
        (lambda: Arg(ArgKind.TEXTURE, "t"), r"qd\.Texture: "),
        (lambda: qd.Vector.field(2, float, 3).to_paddle(), r"to_paddle: .*to_numpy"),
        (lambda: qd.lang.kernel_impl, r"qd\.lang\.kernel_impl: .*directly under `qd`"),
    ],
)
def test_a_refusal_says_what_to_do(use, message):
    with pytest.raises(qd.QuadrantsUnsupportedError, match=message):
        use()


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("import quadrants.ui", r"qd\.ui: .*Use qd\.GUI"),
        ("import quadrants.lang.matrix", r"qd\.lang\.matrix: .*directly under `qd`"),
        ("from quadrants.lang import kernel_impl", r"qd\.lang\.kernel_impl: .*directly under `qd`"),
        ("from quadrants.ui.gui import GUI", r"qd\.ui: .*Use qd\.GUI"),
        ("from quadrants.aot import Module", r"qd\.aot: .*Call the kernels from Python"),
        ("from quadrants.tools.image import imread", r"qd\.tools\.image: .*the module above"),
        ("import quadrants.profiler.kernel_metrics", r"qd\.profiler\.kernel_metrics: "),
        ("import quadrants.linalg.sparse_matrix", r"qd\.linalg\.sparse_matrix: "),
    ],
)
def test_an_import_is_refused_in_the_same_way(statement, message):
    with pytest.raises(qd.QuadrantsUnsupportedError, match=message) as caught:
        exec(statement, {})
    assert isinstance(caught.value, ModuleNotFoundError)


def test_a_name_of_the_math_module_is_pointed_to():
    @qd.kernel
    def length() -> float:
        return qd.vec3(1).norm()

    with pytest.raises(qd.QuadrantsCompilationError, match=r"Did you mean `qd\.math\.vec3`"):
        length()
    with pytest.raises(AttributeError, match=r"'quat_mul'\. Did you mean `qd\.math\.quat_mul`"):
        _ = qd.quat_mul
    with pytest.raises(AttributeError, match=r"'quat_add'$"):
        _ = qd.quat_add


def test_a_probe_of_lang_is_not_an_error():
    assert not hasattr(qd.lang, "kernel_impl")


def test_a_compute_graph_launches_in_order():
    @qd.kernel
    def add(a: qd.types.ndarray(), n: int):
        for i in a:
            a[i] += n

    @qd.kernel
    def double(a: qd.types.ndarray()):
        for i in a:
            a[i] *= 2

    array, number = Arg(ArgKind.NDARRAY, "a", qd.i32, ndim=1), Arg(ArgKind.SCALAR, "n", qd.i32)
    builder = GraphBuilder()
    step = builder.create_sequential()
    builder.dispatch(double, array)
    step.dispatch(add, array, number)
    builder.append(step)
    builder.append(step)
    step.dispatch(double, array)
    graph, a = builder.compile(), np.arange(3, dtype=np.int32)
    builder.dispatch(double, array)

    with pytest.raises(qd.TaichiRuntimeError, match="a value for 'n'"):
        graph.run({"a": a})
    graph.run({"a": a, "n": 5})
    assert a.tolist() == [((x * 2 + 5) * 2 + 5) * 2 for x in range(3)]
    with pytest.raises(TypeError, match="Arg for each parameter, not ndarray"):
        builder.dispatch(double, a)
