"""The pages of the manual, and the Python in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
ON_TWO_RANKS = ROOT / "docs/large-models.md"  # its snippet runs in tests/scale/two_ranks.py
RECIPES = ROOT / "docs/recipes.md"  # its snippets run in tests/test_recipes.py


def text_of(page):
    return page.read_text(encoding="utf-8")


def program_of(page):
    """Its snippets, one after another."""
    return "\n".join(re.findall(r"^```python\n(.*?)^```", text_of(page), re.DOTALL | re.MULTILINE))
