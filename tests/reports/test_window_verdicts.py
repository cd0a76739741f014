"""The window gives the same verdict as the report."""

import pytest

from recorder.storage.repack import repack
from tests.gui.conftest import qapp, start  # noqa: F401
from tests.reports.edits import DEATHS, FULL_DISK, edited

pytestmark = pytest.mark.full


@pytest.mark.parametrize(
    ("change", "words"),
    [({"gaps": [FULL_DISK]}, "incomplete"), ({"endings": [DEATHS["kernel"]]}, "out of memory")],
)
def test_the_window_does_not_call_such_a_run_clean(start, fixed, tmp_path, change, words):  # noqa: F811
    repack(edited(fixed.path, **change).tables, str(tmp_path / "run.h5"), "")
    user = start(tmp_path / "run.h5")
    user.wait(lambda: words in user.verdict)
    user.wait(lambda: words in user.space.header.status.text().lower())
