import ast
import collections
import graphlib
import importlib
import importlib.util
import re

import pytest

from ..programs import ROOT, python
from .projects import NAMES, folder, metadata, source

# For each folder, the others that it may import as it is loaded, beside the core's own files.
MAY_IMPORT = {
    "dt_ckpt": {
        "_checkpointer": {"_torch_files"},
        "_history": {"_checkpointer", "_torch_files"},
        "_commands": {"_torch_files"},
        "_mirror": {"_checkpointer", "_torch_files"},
        "_sharded": {"_checkpointer", "_torch_files"},
        "_upgrade": {"_checkpointer", "_torch_files"},
    },
    "dt_dist": {"_commands": {"__init__"}},
    "dt_log": {},
    "dt_rand": {
        "_streaming": {"_loaders"},
    },
}


def modules(name):
    """The package's files by dotted name, in all sub-folders."""
    paths = source(name).rglob("*.py")
    return {".".join(path.relative_to(source(name).parent).with_suffix("").parts): path for path in paths}


def internal_imports(name, nodes_of=ast.walk):
    """For each module, the package's modules that it imports: by default also within functions and for types."""
    known = modules(name)
    graph = {}
    for module, path in known.items():
        graph[module] = set()
        for node in nodes_of(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                for alias in node.names:
                    candidates = [f"{base}.{alias.name}", f"{base}.{alias.name}.__init__", base, f"{base}.__init__"]
                    graph[module].add(next(candidate for candidate in candidates if candidate in known))
    return graph


def top_level(module):
    return module.split(".")[1]


@pytest.mark.parametrize("name", MAY_IMPORT)
def test_imports_run_one_way(name):
    for module, imported in internal_imports(name, nodes_of=lambda tree: tree.body).items():
        part = top_level(module)
        if part != "compat":
            assert {top_level(other) for other in imported} <= {part, "_core", *MAY_IMPORT[name].get(part, ())}, module


@pytest.mark.parametrize("name", NAMES)
def test_there_is_no_import_cycle(name):
    graph = internal_imports(name)
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)  # it raises on a cycle, and names it


@pytest.mark.parametrize("name", NAMES)
def test_the_core_does_not_import_compat(name):
    for module, imported in internal_imports(name).items():
        if top_level(module) != "compat":
            assert "compat" not in map(top_level, imported), module


COMMON = sorted(ROOT.glob("packages/common/*.py"))


@pytest.mark.parametrize("original", COMMON, ids=lambda path: path.name)
def test_shared_files_equal_their_source(original):
    copies = list(ROOT.glob(f"packages/dt-*/src/**/{original.name}"))
    assert len(copies) >= 2
    for copy in copies:
        assert copy.read_bytes() == original.read_bytes(), "run nox -s common"


@pytest.mark.parametrize("name", ["dt_ckpt", "dt_dist"])
def test_the_sync_folder_equals_its_source(name):
    ours, theirs = (
        {path.name: path.read_bytes() for path in at.glob("*.py")}
        for at in (next(source(name).glob("*/sync")), ROOT / "packages/sync")
    )
    assert ours == theirs, "run nox -s common"


@pytest.mark.parametrize("name", MAY_IMPORT)
def test_a_package_uses_all_that_its_generated_copies_define(name):
    trees = {path: ast.parse(path.read_text()) for path in modules(name).values()}
    nodes = [node for tree in trees.values() for node in ast.walk(tree)]
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    used |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    for path, tree in trees.items():
        if path.name in [original.name for original in COMMON] or path.parent.name == "sync":
            defined = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.ClassDef)}
            defined |= {ast.unparse(node.targets[0]) for node in tree.body if isinstance(node, ast.Assign)}
            assert {each for each in defined - used if each.isidentifier() and not each.endswith("__")} == set(), path


def test_shared_files_use_torchs_internals_alike_in_all_packages():
    """So one package's test of such a function holds for all."""
    found = collections.defaultdict(list)
    for path in ROOT.glob("packages/dt-*/src/**/torch_internals.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.FunctionDef):
                found[node.name].append(ast.dump(node))
    assert len(found["group_store"]) > 1
    assert [name for name, versions in found.items() if len(set(versions)) > 1] == []


def packages_imported(path):
    """Also by the programs that a file holds as text."""
    statements = re.findall(r"(?:from|import) (dt_\w+)|import [\w., ]*, (dt_\w+)", path.read_text())
    return {name for names in statements for name in names if name}


@pytest.mark.parametrize("name", NAMES)
def test_each_package_is_an_island(name):
    for path in modules(name).values():
        assert not re.search(r"(?m)^\s*(from|import) dt_", path.read_text()), path
    assert importlib.import_module(name).__version__ == metadata(".")["version"]


@pytest.mark.parametrize("name", NAMES)
def test_a_packages_tests_need_no_sibling(name):
    helpers = (ROOT / "tests").glob("*.py")
    for path in [*helpers, *(ROOT / "tests" / name).rglob("*.py")]:
        assert packages_imported(path) <= {name}, path


@pytest.mark.parametrize("name", NAMES)
def test_private_names_of_other_projects_are_in_modules_for_that(name):
    """A private name that the package does not define itself is someone else's."""
    trees = {module: ast.parse(path.read_text()) for module, path in modules(name).items()}
    trees = {module: tree for module, tree in trees.items() if not module.endswith(("_internals", ".buckets"))}
    own = {
        "_asdict",
        "_fields",
        "_replace",
        "_getframe",
        "_current_frames",
        "_exit",
    }  # the standard library's, and documented
    own |= {part for module in trees for part in module.split(".")}
    for node in (node for tree in trees.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef):
            own.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            own.add(node.id)
        elif isinstance(node, ast.keyword):
            own.add(node.arg)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            own.add(node.attr)
    for module, tree in trees.items():
        for node in ast.walk(tree):
            used = []
            if isinstance(node, ast.Attribute):
                used = [node.attr]
            elif isinstance(node, ast.Import):
                used = [part for alias in node.names for part in alias.name.split(".")]
            elif isinstance(node, ast.ImportFrom) and not node.level:
                used = [*node.module.split("."), *(alias.name for alias in node.names)]
            assert {word for word in used if re.match("_[a-z]", word)} <= own, module


def test_the_bundle_declares_what_the_packages_do():
    root, parts = metadata("."), [metadata(folder(name)) for name in NAMES]
    assert set(root["dependencies"]) == {requirement for part in parts for requirement in part["dependencies"]}
    for part in parts:
        for extra, requirements in part.get("optional-dependencies", {}).items():
            assert set(requirements) <= {*root["dependencies"], *root["optional-dependencies"][extra]}


def test_importing_does_nothing(tmp_path):
    check = """
        import builtins, logging, os, signal, sys, threading

        def state():
            handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)]
            return builtins.print, sys.stdout, handlers, threading.enumerate(), logging.root.handlers[:], os.listdir()

        before = state()
        import dt_cli_parse, dt_ckpt, dt_log
        assert not {"tqdm", "requests"} & set(sys.modules)
        dt_ckpt.download, dt_ckpt.latest("."), dt_ckpt.file_hash(sys.executable), dt_log.tqdm0
        assert not {"torch", "numpy"} & set(sys.modules)
        from dt_ckpt import *
        from dt_dist import *
        from dt_rand import *
        import dt_ckpt.compat, dt_dist.compat, dt_log.compat, dt_rand.compat, torch
        assert state() == before
        assert not torch.cuda.is_initialized()
        assert not torch.distributed.is_initialized()
    """
    assert python(check, cwd=tmp_path) == ""


def test_ci_runs_the_readmes_test_command():
    assert (ROOT / ".ci/run").read_text().splitlines()[-1] in (ROOT / "README.md").read_text().splitlines()
