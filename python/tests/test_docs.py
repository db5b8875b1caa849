import re
from pathlib import Path


def test_the_manuals_examples_run(python):
    manual = (Path(__file__).parents[2] / "docs/python.md").read_text()
    ended = python(*re.findall(r"```python\n(.*?)```", manual, re.DOTALL))
    assert ended.returncode == 0, ended.stderr
    assert "softmax rows=64 cols=1000" in ended.stdout
