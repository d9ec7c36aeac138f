import pytest

from tests.cuda import hooks
from tests.optional import unavailable


@pytest.fixture(autouse=True)
def _cuda_is_testable():
    if reason := hooks.install():
        unavailable(reason)


@pytest.fixture
def simulator():
    """The simulated driver, for tests that count its calls or make them fail."""
    from tests import ptxsim

    driver = ptxsim.installed() or pytest.skip("this test looks inside the simulator, and a real GPU is in use")
    attributes = dict(driver.attributes)
    yield driver
    driver.attributes = attributes
    driver.failures.clear()


@pytest.fixture
def launches(simulator, monkeypatch):
    """Each launch that the driver is given: its stream, its blocks, their threads, and its words."""
    seen = []
    monkeypatch.setattr(simulator, "on_launch", lambda *launch: seen.append(launch))
    return seen
