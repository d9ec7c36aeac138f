"""The walk-throughs show what the compiler gives today."""

import itertools

import pytest

from tests import listings


@pytest.mark.parametrize("name", ["histogram", "gradient"])
def test_the_listings_are_current(name):
    page = listings.ROOT / f"docs/source/walkthrough_{name}.md"
    text = page.read_text("utf-8")
    assert "<!-- listing:" in text
    assert listings.evaluate(page)[0] == text, "Run `python -m tests.listings`, and check the prose against the diff."


def test_every_pass_that_changes_the_histogram_is_named():
    text, names = listings.evaluate(listings.ROOT / "docs/source/walkthrough_histogram.md")

    def body(stage):
        return [line for line in stage.ir.splitlines() if line.startswith(" ")]

    changing = {
        after.name
        for target in ("cpu", "cuda", "vulkan")
        for before, after in itertools.pairwise(names[target].stages)
        if body(before) != body(after)
    }
    assert changing and {name for name in changing if f"`{name}`" not in text} == set()
