"""Bounds and storing lines are read from the source."""

import ast
import textwrap

import pytest

from recorder.probes.objects.statements import read


def reading(tmp_path, text, **whose):
    path = tmp_path / "train.py"
    path.write_text(textwrap.dedent(text))
    return read(str(path), "items", **whose)


def limits(*args, **whose):
    return [ast.unparse(limit.most) for limit in reading(*args, **whose).limits]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("if len(items) > 100: items.pop(0)", ["100"]),
        ("while args.size <= len(items): del items[0]", ["args.size"]),
        ("if len(self.items) < self.capacity: self.items.append(x)", ["self.capacity"]),
        ("if len(items) >= 64:\n  train(items)\n  items = []", ["64"]),
        ("if len(items) < k: heappush(items, x)", ["k"]),
        ("def add(x):\n  if len(items) >= n: return\n  items.append(x)", ["n"]),
        ("if len(self) == n: self.items.popleft()", ["n"]),
        ("extra = len(items) - cap\ndel items[:extra]", ["cap"]),
        ("items = items[-KEEP:]", ["--KEEP"]),
        ("items = sorted(items)[:3]", ["3"]),
        ("del items[:-5]", ["--5"]),
        ("del items[5:]", ["5"]),
        ("items[step % 1000] = x", ["1000"]),
        ("items[at] = x\nat = (at + 1) % size", ["size"]),
        ("items[at] = x\nif at == size: at = 0", ["size"]),
        ("def trim(rows):\n  del rows[:-9]\ntrim(items)", ["--9"]),
        ("def trim():\n  global items\n  items = items[-9:]", ["--9"]),
        ("def mean(items):\n  items = items[-9:]\nmean(items)", []),
        ("if len(items) >= BATCH: learn(random.sample(items, BATCH))", []),
        ("if len(items) < BATCH: return", []),
        ("def add(x):\n  items.append(x)\n  if len(items) >= BATCH: return sample()", []),
        ("if len(items) > 9: y = items.get(key)", []),
        ("if len(other) > 100: other.pop(0)\nitems.append(x)", []),
        ("if step < LAST: items.append(x)", []),
        ("recent = items[-50:]", []),
        ("items = items[1:]", []),
        ("items = items[: len(items) // 2]", []),
    ],
)
def test_only_what_decides_on_adding_or_removing_is_a_bound(tmp_path, text, expected):
    assert limits(tmp_path, text) == expected


def test_the_bound_of_another_class_with_the_same_attribute_is_none(tmp_path):
    text = """
        class Replay:
            def add(self):
                del self.items[:-9]
        class Log:
            def add(self, x):
                self.items.append(x)
    """
    assert [limits(tmp_path, text, classes=[name]) for name in ("Replay", "Log")] == [["--9"], []]


@pytest.mark.parametrize(
    ("text", "effect", "joins"),
    [
        ("self.items[key].append(x)", 0, False),
        ("items += x", 0, True),
        ("items = torch.cat([items, x])", 0, True),
        ("out, items = model(x, items)", 0, False),
        ("items.mul_(0.9)", 0, False),
        ("items = model(x)", 1, False),
    ],
)
def test_a_statement_that_builds_on_a_name_comes_first(tmp_path, recwarn, text, effect, joins):
    (statement,) = reading(tmp_path, f'items = []\npattern = "\\d"\n{text}').statements
    assert (statement.frame.line, statement.effect, statement.joins) == (3, effect, joins)
    assert not recwarn.list


@pytest.mark.parametrize(
    ("text", "joins"),
    [
        ("items = batch()\nitems = items + noise", False),
        ("items = batch()\nitems += noise", False),
        ("items = start()\nwhile True:\n  items = items + noise", True),
        ("items = batch()\nself.items = torch.cat([self.items, items])", True),
    ],
)
def test_what_was_just_assigned_is_not_built_on_its_past(tmp_path, text, joins):
    assert reading(tmp_path, text).statements[-1].joins == joins
