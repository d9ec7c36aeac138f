import pytest


@pytest.fixture(autouse=True)
def no_display(monkeypatch, tmp_path):
    """No test opens a window on the developer's desktop, or writes into the checkout."""
    monkeypatch.setenv("QD_GUI_DISPLAY", "none")
    monkeypatch.delenv("QD_GUI_FRAMES", raising=False)
    monkeypatch.delenv("QD_GUI_OUTPUT", raising=False)
    monkeypatch.chdir(tmp_path)
