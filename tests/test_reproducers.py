"""Each patch has a program in patches/ that fails without it, in the way that it declares, and passes with it."""

import importlib
import importlib.util
import runpy

import pytest

import dynamo_subclass_fix
from dynamo_subclass_fix.fixes import PATCHES
from dynamo_subclass_fix.patching.patch import Patch
from dynamo_subclass_fix.torch_api.release import RELEASE
from harness import ROOT, packages_of

SYMPTOMS = {patch.name: patch.symptom for patch in PATCHES}
#: On stock torch, these reproducers may meet the fault of another patch before they reach their own.
MET_FIRST = {
    "bitsandbytes-backward-memory": "subclass-tracing",
    "bitsandbytes-compute-dtype": "subclass-tracing",
    "inductor-removed-operations": "qat",
    "model-output-from-dict": "transformers-idioms",
    "peft-dora": "bitsandbytes-compute-dtype",
    "transformers-block-caches": "subclass-tracing",
}


def reproducer_of(patch):
    return ROOT / "patches" / f"{patch.stem}.py"


def messages_of(error):
    """The error and those that led to it. Their tracebacks are left out, as they quote the reproducer's assertions."""
    while error is not None:
        yield f"{type(error).__name__}: {error}"
        error = error.__cause__ or error.__context__


def shows(error, symptom):
    return any(map(Patch("", "", symptom).is_symptom, messages_of(error)))


def assert_fails_with(main, *symptoms):
    with pytest.raises(Exception) as raised:
        main()
    if not any(shows(raised.value, symptom) for symptom in symptoms):
        raise AssertionError(f"the reproducer failed, but not with {symptoms}") from raised.value


@pytest.fixture
def without_graph_cache():
    """A graph from Inductor's disk cache would meet neither the fault nor the patch. Before 2.4 that cache is off."""
    if RELEASE < (2, 4):
        yield
    else:
        with importlib.import_module("torch._inductor.config").patch(fx_graph_cache=False):
            yield


def test_patches_and_reproducers_pair_up():
    assert set((ROOT / "patches").glob("[!_]*.py")) == {reproducer_of(patch) for patch in PATCHES}


def test_symptom_is_matched_literally_but_for_its_gaps():
    error = RuntimeError("while compiling")
    error.__cause__ = KeyError("op19")
    assert shows(error, "another message\nKeyError: 'op...'")
    assert not shows(error, "KeyError: 'op.9'\nwhile compiling ... op19")


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.name)
def test_no_symptom_fits_an_unrelated_error(patch):
    unrelated = [AssertionError(), ImportError("no module named 'x'"), TypeError("main() takes no arguments")]
    assert not any(shows(error, patch.symptom) for error in unrelated)


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.name)
def test_reproducer_fails_stock_and_passes_patched(patch, monkeypatch, without_graph_cache):
    def current():
        return next(entry for entry in dynamo_subclass_fix.status() if entry.name == patch.name)

    for package in packages_of(patch):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"{package} is not installed")
    if current().state in ("not needed", "skipped"):
        pytest.skip(current().reason)
    monkeypatch.syspath_prepend(ROOT / "patches")
    main = runpy.run_path(str(reproducer_of(patch)))["main"]
    for target in patch.targets:
        importlib.import_module(target)
    assert current().state == "applied", current().reason

    with dynamo_subclass_fix.disabled():
        assert_fails_with(main, patch.symptom, SYMPTOMS[MET_FIRST.get(patch.name, patch.name)])
    with dynamo_subclass_fix.disabled(patch.name):
        assert_fails_with(main, patch.symptom)
    main()
    if RELEASE >= (2, 4):  # Earlier releases cannot be watched.
        with dynamo_subclass_fix.watch() as report:
            main()
        assert patch.name in [entry.name for entry in report.patches if entry.used]
