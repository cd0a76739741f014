"""Each kind's page has an example that leaks in that way, and a repair that works."""

import re

import pytest

from tests.support.cli import ROOT
from tests.support.forked import diagnose_all

pytestmark = pytest.mark.full

PAGES = {page.stem: page.read_text() for page in (ROOT / "docs" / "leaks").glob("[a-z]*.md")}


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    scripts = {}
    for kind, page in PAGES.items():
        scripts[kind] = failing = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
        old, new = re.search(r"```diff\n-(.*)\n\+(.*)\n```", page).groups()
        assert old in failing.splitlines()
        scripts[f"{kind}-repaired"] = failing.replace(old, new)
    return diagnose_all(tmp_path_factory.mktemp("pages"), scripts)


@pytest.mark.parametrize("kind", sorted(PAGES))
def test_the_example_leaks_and_its_repair_does_not(findings, kind):
    assert [finding.kind for finding in findings[kind] if finding.severity == "leak"] == [kind]
    assert [finding for finding in findings[f"{kind}-repaired"] if finding.severity != "note"] == []
