"""The rules about imports that import-linter cannot see."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_djl_python_defines_nothing():
    definitions = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda
    trees = {path.name: ast.parse(path.read_text()) for path in ROOT.glob("djl_python/**/*.py")}
    assert "inputs.py" in trees
    assert [name for name, tree in trees.items() if any(isinstance(n, definitions) for n in ast.walk(tree))] == []


def test_only_code_that_is_not_ours_is_imported_by_name():
    importers = {
        path.name
        for path in ROOT.glob("rollserve/**/*.py")
        if re.search(r"import_module\(|__import__", path.read_text())
    }
    assert importers == {"loader.py", "library.py"}  # the user's module, and a vendor's library
