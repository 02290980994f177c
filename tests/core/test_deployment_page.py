"""The overview of deployment quotes the pages whose examples other tests run."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


def examples(page):
    return re.findall(r"```\w+\n(.*?)\n```", (DOCS / f"{page}.md").read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("example", examples("deployment"), ids=lambda example: example[:24])
def test_each_example_is_part_of_one_that_is_run(example):
    pages = ("serving", "pytorch", "export", "relax", "verify")
    assert any(example in each for page in pages for each in examples(page))
