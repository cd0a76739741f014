"""What is left of source and of an exception's text."""

import ast
import inspect
import json
import sys
import warnings

import numpy as np
import pytest

from memviewer.analysis.allocator.messages import parse
from recorder.format.error_text import without_values
from recorder.format.source_text import code_of, command_without_literals, without_literals


class WithoutStrings(ast.NodeTransformer):
    def visit_Constant(self, node):
        return ast.Constant("") if isinstance(node.value, str | bytes) else node

    def visit_JoinedStr(self, node):
        return ast.Constant("")


@pytest.mark.parametrize("module", [ast, inspect, json.decoder, warnings])
def test_real_modules_keep_their_names_on_their_lines_and_lose_their_strings(module):
    source = inspect.getsource(module)
    lines, tree = without_literals(source), WithoutStrings().visit(ast.parse(source))
    assert len(lines) == source.count("\n")
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    assert all(node.id in lines[node.lineno - 1] for node in names)
    rest = "\n".join(lines)
    for harmless in ('"***"', '"__main__"', "'__main__'", '""', "''"):
        rest = rest.replace(harmless, "")
    assert not set(rest) & set("'\"#")


@pytest.mark.parametrize(
    ("source", "stored"),
    [
        ("x = 'a#b' + y  # 'c'", ['x = "***" + y']),
        ("f('''one\n  two''', é, 'três')", ['f("***"', ', é, "***")']),
        (r"p = r'\d\'' + '\\' + q", ['p = "***" + "***" + q']),
        ("x = 1\ny = 'never closed secret\nz = secret", ["x = 1", "y =", ""]),
        ("m.to('cuda:1')['key'].get('key')", ["m.to('cuda:1')['key'].get(\"***\")"]),
    ],
)
def test_source(source, stored):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert without_literals(source, {"key"}) == stored


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the syntax is newer")
def test_a_string_inside_an_f_string_with_the_same_quotes():
    assert without_literals('u = f"{cfg.get("password", "secret")}" + v') == ['u = "***" + v']


def test_a_line_is_the_same_whichever_strings_a_recording_kept():
    assert code_of("  log['a'].append(f(x,  # why") == code_of('log["***"].append(f(x,')


def test_only_the_c_of_python_takes_source():
    assert command_without_literals(["python3", "-Bc", "f('a')", "'b'"]) == [
        "python3",
        "-Bc",
        'f("***")',
        "'b'",
    ]
    for command in (["python", "a.py", "-c", "'a'"], ["python", "-m", "a", "-c", "'a'"], ["wc", "-c", "'a'"]):
        assert command_without_literals(command) == command


@pytest.mark.parametrize("is_about_memory", [False, True])
def test_no_printed_form_of_an_array_is_left(is_about_memory):
    chance = np.random.default_rng(0)
    for _ in range(200):
        shape = chance.integers(1, 12, chance.integers(0, 4))
        array = np.asarray(chance.normal(size=shape) * 10.0 ** chance.integers(-9, 9))
        for kind in (array, array.astype(int), array > 0, array * 1j, array.astype(str)):
            kind = np.asarray(kind)
            for printed in (str(kind), repr(kind), kind.tolist(), *kind.ravel()[:1].tolist()):
                text = without_values(f"ValueError: got_{printed} here", is_about_memory)
                assert text.startswith("ValueError: got_")
                words = text.replace("complex128", "").replace("float64", "").replace("int64", "")
                assert not any(map(str.isdigit, words)) and "True" not in words and "False" not in words


def test_what_is_no_value_stays():
    for text in (
        "RuntimeError: mat1 and mat2 shapes cannot be multiplied (4x8 and 16x2)",
        "RuntimeError: Expected all tensors on cuda:0, but fc1 can't take float32",
        "OSError: [Errno 28] No space left on device",
    ):
        assert without_values(text, False) == text


def test_real_memory_errors_are_read_as_before(shared):
    for entry in json.loads((shared / "messages" / "messages.json").read_text()):
        assert parse(without_values(entry["message"], True)) == parse(entry["message"]) is not None
