"""Whatever the user does, in whatever order, nothing fails."""

import random

import pytest
from PySide6.QtCore import QPoint
from PySide6.QtWidgets import QApplication, QSplitter

from memviewer.gui.widgets.controls import Choice
from tests.support.cli import record

pytestmark = pytest.mark.full

KEYS = [*"11223344TWWSADF,.[]MPX", "Esc", "Alt+Left", "Alt+Right", "Down", "Right"]

DIES_IN_ITS_FIRST_STEP = """
    import torch
    loss = torch.ones(64, 64, requires_grad=True).exp().sum()
    raise ValueError("<b>no</b>")
"""


def wander(user, seed, moves):
    dice = random.Random(seed)
    for _ in range(moves):
        area, roll = user.space.findChild(QSplitter, "charts"), dice.random()
        one, other = (QPoint(dice.randrange(area.width()), dice.randrange(area.height())) for _ in range(2))
        choices = [
            choice for choice in user.space.findChildren(Choice) if choice.isVisible() and choice.count()
        ]
        if isinstance(area.childAt(one), Choice):
            continue
        if roll < 0.45:
            if roll < 0.4:
                user.space.charts.take_focus()
            user.press(dice.choice(KEYS))
        elif roll < 0.65:
            user.click(area, one)
            user.tip(QApplication.widgetAt(area.mapToGlobal(one)) or area, QPoint(one.x(), 30))
        elif roll < 0.75:
            user.drag(area, one, QPoint(other.x(), one.y()))
        elif roll < 0.85:
            user.wheel(area, one, dice.randint(-3, 12))
        elif roll < 0.93 and choices:
            choice = dice.choice(choices)
            choice.setCurrentIndex(dice.randrange(choice.count()))
            choice.activated.emit(choice.currentIndex())
            user.rest()
        elif links := [link for link in user.space.details.page.links if link.changes]:
            user.space.session.go(dice.choice(links).changes)
            user.rest()
        low, high = user.view.range
        assert 0 <= low < high and 0 <= user.view.cursor <= user.view.extent[1] + 1e-6
        assert "Internal error" not in user.details


@pytest.mark.slow
def test_wandering_through_a_recording(start, leaky):
    wander(start(leaky.path), seed=1, moves=80)


def test_a_run_that_died_in_its_first_step_shows_what_it_held(start, tmp_path):
    user = start(record(tmp_path, DIES_IN_ITS_FIRST_STEP, code=1).path, view="leaks")
    assert user.space.header.status.text() == "Ended by ValueError: <b>no</b>"
    assert user.view.axis == "time" and user.row(user.panel.holders, "global loss").values[1] > 0
    wander(user, seed=2, moves=40)
