import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_manuals_examples_run(python, page):
    manual = (Path(__file__).parents[2] / page).read_text()
    ended = python(*re.findall(r"```python\n(.*?)```", manual, re.DOTALL))
    assert ended.returncode == 0, ended.stderr
    assert re.search(r"simd CHUNK=\d+ +cpu", ended.stdout)
