"""Reads the code out of the documentation, so that tests can run it."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def code_blocks(page, language="python"):
    """The ``code-block`` bodies of a page, given relative to the repository, in order."""
    text = (ROOT / page).read_text(encoding="utf-8")
    pattern = rf"^\.\. code-block:: {language}\n((?:\n| +.*\n)+)"
    return [textwrap.dedent(body).strip() + "\n" for body in re.findall(pattern, text, re.M)]
