"""Each patch has a program in patches/ that fails without it and passes with it."""

import importlib
import importlib.util
import runpy

import pytest

import dynamo_subclass_fix
from dynamo_subclass_fix.fixes import PATCHES
from harness import ROOT


def reproducer_of(patch):
    return ROOT / "patches" / f"{patch.name.replace('-', '_')}.py"


def test_patches_and_reproducers_pair_up():
    assert set((ROOT / "patches").glob("[!_]*.py")) == {reproducer_of(patch) for patch in PATCHES}


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.name)
def test_reproducer_fails_stock_and_passes_patched(patch, monkeypatch):
    def current():
        return next(entry for entry in dynamo_subclass_fix.status() if entry.name == patch.name)

    for package in {*patch.supported, *(target.partition(".")[0] for target in patch.targets)}:
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"{package} is not installed")
    if current().state in ("not needed", "skipped"):
        pytest.skip(current().reason)
    monkeypatch.syspath_prepend(ROOT / "patches")
    main = runpy.run_path(str(reproducer_of(patch)))["main"]
    for target in patch.targets:
        importlib.import_module(target)
    assert current().state == "applied", current().reason

    for switched_off in ((), (patch.name,)):
        with dynamo_subclass_fix.disabled(*switched_off), pytest.raises(Exception):  # noqa: B017 - differs by release
            main()
    main()
