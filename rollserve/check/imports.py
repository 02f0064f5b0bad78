"""Reads the user's source for what importing it does not reveal: imports in functions, and uses of transformers 4."""

import ast
import importlib.util
import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from rollserve.charsets import to_text
from rollserve.check.findings import Recorder
from rollserve.handlers.choice import entrypoint_name
from rollserve.handlers.user_code import remedies
from rollserve.handlers.user_code.importing import is_own_file
from rollserve.worker.plan import Plan

_Import = ast.Import | ast.ImportFrom
_GUARDS = {"ImportError", "ModuleNotFoundError"}
# These are imported, to see which names they have. Any other package is only looked for, since importing runs its code.
_INSPECTED = ("transformers", *remedies.IMITATED)


def check_imports(plan: Plan, pending: list[Path], notes: Recorder) -> None:
    """`pending` are the requirements files that have not been installed. What they name counts as present."""
    promised = {_folded(name) for file in pending for name in re.findall(r"[\w.-]+", to_text(file.read_bytes()))}
    scripts, reported = _scripts(plan), set[str]()
    for file, tree in _sources(list(scripts), Path(plan.context.model.folder or ".")):
        certain = set() if pending else set(_opening_imports(tree, scripts.get(file)))
        for node in _reachable(tree):
            for package, problem in _problems(node):
                if problem not in reported and _folded(remedies.distribution_of(package)) not in promised:
                    reported.add(problem)
                    where = f"{file.name}:{getattr(node, 'lineno', 0)}"
                    notes.add("blocker" if node in certain else "warning", "packages", f"{where}: {problem}")


def _scripts(plan: Plan) -> dict[Path, str | None]:
    """The files that the worker imports, each with the function of it that is sure to be called first."""
    model, code = plan.context.model, plan.code
    scripts: dict[Path, str | None] = {}
    if code and code.module and (file := Path(code.module.__file__ or "")).suffix == ".py":
        scripts[file] = {"handler": model.settings.handler, "hooks": "model_fn"}.get(code.role)
    if (not code or code.role == "formatters") and model.sagemaker_script and entrypoint_name(model) == "sagemaker":
        scripts[model.sagemaker_script] = "model_fn"
    return scripts


def _sources(files: list[Path], folder: Path) -> Iterator[tuple[Path, ast.Module]]:
    """These files, and the user's files that they import, however indirectly."""
    for file in files:
        try:
            tree = ast.parse(file.read_bytes(), file)
        except (SyntaxError, ValueError):  # Nothing has imported this file, and perhaps nothing will.
            continue
        yield file, tree
        imported = (path for node in _reachable(tree) if isinstance(node, _Import) for path in _files_of(node, file))
        files += dict.fromkeys(path for path in imported if path not in files and is_own_file(path, folder))


def _files_of(node: _Import, importer: Path) -> Iterator[Path]:
    """Every file that this statement could load."""
    module, level = (node.module or "", node.level) if isinstance(node, ast.ImportFrom) else ("", 0)
    roots = [importer.parents[level - 1]] if 0 < level <= len(importer.parents) else map(Path, sys.path)
    for root, alias in itertools.product(roots, node.names):
        for path in itertools.accumulate(f"{module}.{alias.name}".strip(".").split("."), Path.joinpath, initial=root):
            yield from (path.with_name(f"{path.name}.py"), path / "__init__.py") if path != root else ()


def _reachable(node: ast.AST) -> Iterator[ast.AST]:
    """Leaves out imports that the code can do without, and the blocks that do not run in a server."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If) and re.search(r"TYPE_CHECKING|__name__ == '__main__'", ast.unparse(node.test)):
        children = list(node.orelse)
    elif isinstance(node, ast.Try) and any(map(_handles_missing_import, node.handlers)):
        children = [*node.orelse, *node.finalbody]
    yield node
    for child in children:
        yield from _reachable(child)


def _handles_missing_import(handler: ast.ExceptHandler) -> bool:
    return handler.type is None or bool(_GUARDS & set(re.findall(r"\w+", ast.unparse(handler.type))))


def _opening_imports(tree: ast.Module, name: str | None) -> Iterator[ast.stmt]:
    """The imports at the start of this function. Nothing runs before them that could supply a package."""
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    if (function := functions.get(name or "")) and not function.decorator_list:
        body = function.body[1:] if ast.get_docstring(function) else function.body
        yield from itertools.takewhile(lambda statement: isinstance(statement, _Import | ast.Global), body)


def _problems(node: ast.AST) -> Iterator[tuple[str, str]]:
    """Yields each package that is at fault, with the cause and the remedy."""
    match node:
        case ast.Import(names=aliases):
            yield from (problem for alias in aliases for problem in _import_problems(alias.name))
        case ast.ImportFrom(module=str(module), names=aliases, level=0):
            yield from (problem for alias in aliases for problem in _import_problems(module, alias.name))
    if (use := _use_of_transformers_4(node)) and (remedy := remedies.pin_remedy(use[0])):
        yield "transformers", f"{use[1]} {remedy}"


def _import_problems(module: str, name: str = "*") -> Iterator[tuple[str, str]]:
    package = module.partition(".")[0]
    try:
        if package in _INSPECTED:
            exec(f"import {module}" if name == "*" else f"from {module} import {name}", {})
        elif package not in sys.modules and not importlib.util.find_spec(package):
            raise ModuleNotFoundError(f"No module named {package!r}", name=package)
    except ImportError as error:
        yield package, f"{str(error).partition(' (')[0].rstrip('.')}. {remedies.remedy_for(error) or ''}"


def _use_of_transformers_4(node: ast.AST) -> tuple[str, str] | None:
    """Returns the name that the code relies on, and what transformers 5 does with it."""
    match node:
        case ast.Attribute(value=ast.Name(id="transformers"), attr=name) if next(
            _import_problems("transformers", name), None
        ):
            return name, f"transformers has no {name}."
        case ast.Attribute(attr=name) if name in remedies.REMOVED_METHODS:
            return name, f"The tokenizers and models of transformers 5 have no {name}."
        case ast.Call(func=ast.Name(id=function) | ast.Attribute(attr=function)):
            return _call_of_transformers_4(function, node)
    return None


def _call_of_transformers_4(function: str, call: ast.Call) -> tuple[str, str] | None:
    keywords = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}
    if (
        function == "apply_chat_template"
        and keywords.get("tokenize") != "False"
        and not keywords.keys() & {"return_dict", None}
    ):
        return function, "In transformers 5, a tokenizer's apply_chat_template returns a dict, and not the ids."
    if function not in ("pipeline", "get_pipeline", "from_pretrained"):
        return None
    task = (ast.unparse(call.args[0]) if call.args else keywords.get("task", "")).strip("'")
    if task in remedies.REMOVED_TASKS:
        return task, f"transformers 5 has no {task} pipeline."
    removed = next(
        (name for name in remedies.REMOVED_KEYWORDS if keywords.get(name, "None") not in ("None", "False")), None
    )
    return (removed, f"transformers 5 refuses or ignores the argument {removed}.") if removed else None


def _folded(distribution: str) -> str:
    return re.sub(r"[_.]", "-", distribution).lower()
