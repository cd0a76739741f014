"""The light and dark looks."""

from __future__ import annotations

import re

from PySide6.QtCore import Qt
from PySide6.QtGui import QColor, QFont, QFontDatabase, QGuiApplication, QPalette
from PySide6.QtWidgets import QApplication, QWidget

from memviewer.common.palette import colour

_ROLES = {
    "Window": "window",
    "WindowText": "text",
    "Base": "base",
    "AlternateBase": "raised",
    "Text": "text",
    "Button": "raised",
    "ButtonText": "text",
    "Highlight": "selected",
    "HighlightedText": "text",
    "Link": "accent",
    "PlaceholderText": "muted",
    "ToolTipBase": "raised",
    "ToolTipText": "text",
    "Mid": "border",
}

_STYLE = """
QToolTip { color: $text; background: $raised; border: 1px solid $border; padding: 4px; }
QMenuBar { background: $window; }
QMenuBar::item:selected, QMenu::item:selected { background: $selected; }
QSplitter::handle { background: $border; }
QTreeView, QListView, QTextBrowser, QScrollArea, QGraphicsView { border: none; background: $base; }
QHeaderView::section { background: $base; color: $muted; border: none; border-bottom: 1px solid $border;
    padding: 3px 6px; }
QPlainTextEdit { border: none; background: $base; padding: 2px 6px; }
QTabBar#views { font-weight: 600; }
QTabBar::tab { color: $muted; }
QTabBar#views::tab { padding: 7px 14px 5px; border: none; border-bottom: 2px solid transparent; }
QTabBar#panes::tab { padding: 2px 9px; margin: 4px 1px; border: 1px solid transparent; border-radius: 4px; }
QTabBar::tab:hover, QTabBar::tab:selected { color: $text; }
QTabBar#views::tab:selected { border-bottom-color: $accent; }
QTabBar#panes::tab:selected { background: $base; border-color: $border; }
QTabBar#views::tab:selected:focus { background: $selected; }
QTabBar#panes::tab:selected:focus { border-color: $accent; }
QFrame#focus { border: 2px solid $accent; background: transparent; }
QCheckBox::indicator { width: 11px; height: 11px; border: 1px solid $muted; border-radius: 3px; }
QCheckBox::indicator:checked { background: $accent; border-color: $accent; }
QComboBox:focus, QSpinBox:focus, QCheckBox:focus { color: $accent; }
QPushButton, QLineEdit { border: 1px solid $border; border-radius: 4px; padding: 3px 8px; }
QPushButton { background: $raised; }
QPushButton:hover, QPushButton:focus, QLineEdit:focus { border-color: $accent; }
QPushButton:checked { background: $selected; }
QPushButton:disabled { color: $muted; }
QPushButton#flat, QPushButton#link { background: transparent; border-color: transparent; color: $muted; }
QPushButton#link { color: $accent; }
QPushButton#flat:checked { background: $base; border-color: $border; color: $text; }
QPushButton#flat:hover, QPushButton#flat:focus, QPushButton#link:hover, QPushButton#link:focus {
    border-color: $accent; }
QPushButton#primary:focus { border-color: $text; }
QPushButton#primary { background: $accent; color: $base; border-color: $accent; padding: 7px 18px; }
QPushButton#large { padding: 7px 18px; }
QProgressBar { border: none; border-radius: 3px; background: $border; max-height: 6px; }
QProgressBar::chunk { border-radius: 3px; background: $accent; }
QScrollBar { background: transparent; }
QScrollBar:vertical { width: 10px; }
QScrollBar:horizontal { height: 10px; }
QScrollBar::handle { background: $cached; border-radius: 3px; margin: 2px;
    min-height: 24px; min-width: 24px; }
QScrollBar::add-line, QScrollBar::sub-line { width: 0; height: 0; }
QScrollBar::add-page, QScrollBar::sub-page { background: none; }
QLabel#muted { color: $muted; }
QLabel#empty { color: $muted; background: $base; padding: 12px 48px; }
QLabel#tag { color: $base; background: $note; border-radius: 4px; padding: 2px 6px; font-weight: 700; }
QLabel#tag[ink="leak"] { background: $leak; }
QLabel#tag[ink="warning"] { background: $warning; }
QLabel#tag[ink="good"] { background: $good; }
QLabel#tag[ink="accent"] { background: $accent; }
QLabel#strong { font-weight: 600; }
QLabel#notice { background: $text; color: $base; border-radius: 6px; padding: 8px 14px; }
QLabel#footnote { color: $muted; background: $base; padding: 6px 8px; }
QLabel#error { color: $leak; }
QLabel#banner { background: $marked; padding: 4px 10px; }
QWidget#bar, QWidget#verdict { border-bottom: 1px solid $border; }
QWidget#verdict { background: $base; }
QFrame#card { background: $base; border: 1px solid $border; border-radius: 8px; }
"""


def system_is_dark() -> bool:
    return QGuiApplication.styleHints().colorScheme() == Qt.ColorScheme.Dark


def apply(window: QWidget, dark: bool) -> None:
    palette = QPalette(QColor(colour("raised", dark)), QColor(colour("window", dark)))
    for role, name in _ROLES.items():
        palette.setColor(getattr(QPalette.ColorRole, role), QColor(colour(name, dark)))
    QApplication.setPalette(palette)
    window.setStyleSheet(re.sub(r"\$(\w+)", lambda match: colour(match[1], dark), _STYLE))


def paint(name: str, dark: bool, alpha: int = 255) -> QColor:
    result = QColor(colour(name, dark))
    result.setAlpha(alpha)
    return result


def font(scale: float = 1.0, *, bold: bool = False, fixed: bool = False) -> QFont:
    result = QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont) if fixed else QApplication.font()
    result.setPointSizeF(max(QApplication.font().pointSizeF(), 8) * scale)
    result.setBold(bold)
    return result
