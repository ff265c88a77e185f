"""The examples in the documentation."""

import re

import pytest
from processes import ROOT

EXAMPLES = {
    page.name: "\n".join(blocks)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page):
    names = {}
    exec(EXAMPLES[page], names)
    out = names["out"] if "out" in names else names["outputs"][0]
    assert out.shape == names["x"].shape and out.isfinite().all()
