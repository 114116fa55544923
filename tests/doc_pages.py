"""Reading the pages under docs/ and their examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def read_page(name):
    return (ROOT / "docs" / name).read_text("utf-8")


def read_sections(name):
    """Return the text under each second-level heading."""
    _, *parts = re.split(r"^## (.*)$", read_page(name), flags=re.M)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def extract_code_blocks(markdown):
    """Return the language and the code of each example."""
    return re.findall(r"^```(python|sh)\n(.*?)^```", markdown, re.M | re.S)
