import os
import warnings

import pytest

import quadrants as qd


@pytest.fixture(autouse=True)
def stopped_afterwards():
    yield
    qd.reset()


def test_each_init_starts_from_the_defaults():
    qd.init(debug=True, default_fp=qd.f64, default_ip=qd.i64, opt_level=3, device_memory_GB=4)
    assert (qd.cfg.debug, qd.cfg.default_fp, qd.cfg.default_ip, qd.cfg.opt_level) == (True, qd.f64, qd.i64, 3)
    qd.init()
    assert (qd.cfg.arch, qd.cfg.debug, qd.cfg.default_fp, qd.cfg.fast_math) == (qd.cpu, False, qd.f32, True)


def test_variables_set_options_and_keywords_win(monkeypatch):
    for name, text in {"DEBUG": "1", "RANDOM_SEED": "7", "DEFAULT_FP": "64", "FAST_MATH": "", "ARCH": "python"}.items():
        monkeypatch.setenv(f"QD_{name}", text)
    with pytest.warns(RuntimeWarning, match="QD_RANDOM_SEED is overridden"):
        qd.init(arch=qd.cpu, random_seed=9)
    assert (qd.cfg.debug, qd.cfg.random_seed, qd.cfg.default_fp, qd.cfg.fast_math) == (True, 9, qd.f64, True)
    assert qd.cfg.arch == qd.python
    monkeypatch.setenv("QD_DEBUG", "true")
    with pytest.raises(ValueError, match="QD_DEBUG must be 0 or 1"):
        qd.init()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"colour": 1}, KeyError, "colour"),
        ({"default_fp": qd.i32}, ValueError, "f16, f32, f64"),
        ({"cpu_max_num_threads": "2"}, TypeError, "must be an int"),
        ({"arch": 3}, TypeError, "such as qd.cpu"),
        ({"require_version": "9.0"}, RuntimeError, "needs version 9.0"),
        ({"arch": qd.metal, "enable_fallback": False}, RuntimeError, "metal is unavailable.*not supported"),
    ],
)
def test_a_refused_init_keeps_the_running_session(options, error, message):
    qd.init()
    x = qd.field(qd.i32, 2)
    x[1] = 5
    with pytest.raises(error, match=message):
        qd.init(**options)
    assert x[1] == 5


def test_a_missing_backend_falls_back_with_its_reason():
    with pytest.warns(RuntimeWarning, match="(?s)Falling back to the CPU.*amdgpu is unavailable"):
        qd.init(arch=qd.amdgpu)
    assert qd.cfg.arch == qd.cpu
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        qd.init(arch=[qd.metal, qd.python, qd.cpu])
        assert qd.cfg.arch == qd.python
        qd.init(arch=qd.metal, log_level=qd.ERROR)
    assert not qd.is_logging_effective(qd.WARN)


def test_options_that_only_init_reads_cannot_be_set_later():
    qd.init()
    with pytest.raises(AttributeError, match=r"Give it to qd\.init"):
        qd.cfg.default_fp = qd.f64


def test_extensions():
    qd.init()
    enabled = {ext.name for ext in qd.extension if qd.is_extension_enabled(ext)}
    assert enabled == {"adstack", "assertion", "data64", "quant", "quant_basic", "sparse"}


def test_storage_is_refused_after_a_reset():
    @qd.kernel
    def first(a: qd.Tensor) -> int:
        return a[0]

    qd.init()
    old = [qd.field(qd.i32, 4), qd.ndarray(qd.i32, 4)]
    assert {first(storage) for storage in old * 40} == {0}
    qd.reset()
    with pytest.raises(qd.QuadrantsRuntimeError, match=r"call qd\.init"):
        qd.field(qd.i32, 4)
    qd.init()
    assert {first(storage) for storage in [qd.field(qd.i32, 4), qd.ndarray(qd.i32, 4)] * 40} == {0}
    for storage in old:
        for use in (first, lambda s: s[0], lambda s: s.to_numpy(), lambda s: s.fill(1)):
            with pytest.raises(qd.QuadrantsRuntimeError, match=r"freed by qd\.reset"):
                use(storage)


@pytest.mark.parametrize("allocate", [qd.field, qd.ndarray])
def test_impossible_allocations(backend, allocate):
    for shape in ((2**22, 2**22), (2**16,) * 4):
        with pytest.raises(qd.QuadrantsRuntimeError, match="Not enough memory"):
            allocate(qd.f64, shape)
    with pytest.raises(qd.QuadrantsRuntimeError, match="must be positive"):
        allocate(qd.f64, (-2, -3))
    assert allocate(qd.i32, 3).to_numpy().tolist() == [0, 0, 0]


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="needs /proc")
def test_cycles_leave_no_threads_or_files():
    @qd.kernel
    def paint(x: qd.Template):
        for i in x:
            x[i] = i

    def cycle():
        qd.init()
        paint(qd.field(qd.i32, 1 << 20))
        return len(os.listdir("/proc/self/task")) + len(os.listdir("/proc/self/fd"))

    before = cycle()
    assert max(cycle() for _ in range(5)) <= before
