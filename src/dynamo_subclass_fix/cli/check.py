"""`check FILE_OR_MODULE:FACTORY`: test a tensor subclass against the laws."""

from __future__ import annotations

import argparse
import collections
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import tempfile
import unittest
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from dynamo_subclass_fix import testing
from dynamo_subclass_fix.cli.errors import UsageError

if TYPE_CHECKING:
    from dynamo_subclass_fix.testing.law import Law
    from dynamo_subclass_fix.testing.subject import Factory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "factory",
        metavar="FILE_OR_MODULE:FACTORY",
        help="a function from a plain tensor to an instance, such as weights.py:quantize or pkg.mod:Int8.from_dense",
    )
    parser.add_argument("--law", action="append", metavar="NAME", help="check only this law; may be repeated")
    parser.add_argument("--backend", default="aot_eager", help="the torch.compile backend (default: %(default)s)")
    parser.add_argument("--examples", type=int, metavar="N", help="random examples for each law (default: 2 to 30)")
    parser.add_argument("--seed", type=int, default=0, help="chooses the examples (default: %(default)s)")
    parser.epilog = "Status 0: every law that applies holds. 1: a law fails. 2: the check could not run."


def run(args: argparse.Namespace) -> int:
    source, _, name = args.factory.rpartition(":")
    if not source or not name:
        raise UsageError(f"{args.factory!r} is not FILE_OR_MODULE:FACTORY, such as weights.py:quantize")
    if args.examples is not None and args.examples < 1:
        raise UsageError("--examples must be at least 1")
    is_file = source.endswith(".py") or os.sep in source
    if is_file and not Path(source).is_file():
        raise UsageError(f"no such file: {source}")
    laws = _chosen_laws(args.law)
    if args.backend not in importlib.import_module("torch._dynamo").list_backends(exclude_tags=()):
        raise UsageError(f"torch has no backend named {args.backend!r}; try aot_eager or inductor")
    factory = _factory_in(_load(source, is_file), source, name)
    # Hypothesis would leave a cache in the current directory.
    with tempfile.TemporaryDirectory() as scratch:
        configuration = importlib.import_module("hypothesis.configuration")
        configuration.set_hypothesis_home_dir(scratch)
        try:
            return _report(laws, factory, args)
        except testing.FactoryError as error:
            raise UsageError(str(error)) from error
        finally:
            configuration.set_hypothesis_home_dir(None)


def _report(laws: list[Law], factory: Factory, args: argparse.Namespace) -> int:
    width = max(len(law.name) for law in laws)
    counts: collections.Counter[str] = collections.Counter()
    violations = []
    for law in laws:
        try:
            held = law.check(factory, backend=args.backend, examples=args.examples, seed=args.seed)
            verdict, remark = "ok", f"{held} example{'s' * (held != 1)}"
        except unittest.SkipTest as reason:
            verdict, remark = "skipped", str(reason)
        except testing.LawViolation as violation:
            violations.append(violation)
            verdict, remark = "FAILED", violation.seen.splitlines()[0]
        counts[verdict] += 1
        print(f"{verdict:8} {law.name:{width}}  {remark}", flush=True)
    for failure in violations:
        print(f"\n{failure}")
    print(f"\n{counts['ok']} hold, {counts['FAILED']} fail, {counts['skipped']} do not apply")
    return 1 if violations else 0


def _chosen_laws(names: list[str] | None) -> list[Law]:
    try:
        laws = {law.name: law for law in testing.LAWS}
    except (ImportError, RuntimeError) as error:  # The extra or torch is missing, or torch is too old.
        raise UsageError(str(error)) from error
    for name in names or ():
        if name not in laws:
            raise UsageError(f"no law is named {name!r}; the laws are {', '.join(laws)}")
    return [law for name, law in laws.items() if not names or name in names]


def _load(source: str, is_file: bool) -> ModuleType:
    try:
        if is_file:
            return _load_file(Path(source).resolve())
        sys.path.insert(0, os.getcwd())
        return importlib.import_module(source)
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot import {source}: {type(error).__name__}: {error}") from error


def _load_file(path: Path) -> ModuleType:
    """Under an importable name, so that its classes can be pickled and its relative imports work."""
    root = path.parent
    while (root / "__init__.py").is_file():
        root = root.parent
    sys.path.insert(0, str(root))
    parts = path.relative_to(root).with_suffix("").parts
    if len(parts) > 1:
        return importlib.import_module(".".join(parts).removesuffix(".__init__"))
    name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else "_checked_module"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _factory_in(module: ModuleType, source: str, name: str) -> Factory:
    try:
        factory = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise UsageError(f"{source} has no {name!r}; it defines {', '.join(own) or 'nothing'}") from None
    if not callable(factory):
        raise UsageError(f"{name} is of type {type(factory).__name__}, not a function from a tensor to an instance")
    return factory
