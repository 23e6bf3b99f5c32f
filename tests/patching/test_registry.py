import collections
import contextlib
import functools
import importlib
import sys
import threading
import warnings

import pytest
from expecttest import assert_expected_inline

import dynamo_subclass_fix
from dynamo_subclass_fix.patching import usage
from dynamo_subclass_fix.patching.registry import PatchWarning

pytestmark = pytest.mark.filterwarnings("error::dynamo_subclass_fix.patching.registry.PatchWarning")


def states(registry):
    return [entry.state for entry in registry.status()]


def exclaim(toy):
    return toy.patch("exclaim", "seams.wrap(toy, 'greet', lambda original, name: original(name) + '!', ('name',))")


def only_warning(record, toy):
    (warning,) = record
    return str(warning.message).replace(toy.name, "toy")


def test_patch_waits_for_its_module_without_importing_it(toy):
    registry = toy.registry()
    assert states(registry) == ["waiting"]
    assert toy.name not in sys.modules
    assert toy.load().greet("you") == "HELLO YOU"
    assert states(registry) == ["applied"]
    assert type(toy.load().__spec__.loader).__name__ == "SourceFileLoader"
    assert toy.switches == []  # Nothing can have been compiled with a module that is only now imported.


def test_patch_goes_on_at_once_and_comes_off_exactly(toy):
    original = toy.load().greet
    registry = toy.registry()
    assert toy.load().greet("you") == "HELLO YOU"
    registry.switch(registry.select(()))
    assert toy.switches == [1]
    registry.switch(frozenset())
    assert toy.load().greet is original
    assert toy.switches == [1, 1]
    assert registry._hook not in sys.meta_path


@pytest.mark.parametrize(
    "version",
    ["2.6.0+cu124", "2.5.1+rocm6.2", "2.6.0a0+ecf3bae40a.nv25.01", "2.8.0.dev20250401+cpu", "2.4.0a0+git1", "2.16.3"],
)
def test_builds_count_as_the_release_that_they_name(toy, version):
    toy.release(version)
    toy.load()
    assert states(toy.registry()) == ["applied"]


@pytest.mark.parametrize(
    ("version", "forced"), [("2.17.0.dev20270101", "applied"), ("unknown", "applied"), ("2.3.1", "skipped")]
)
def test_force_tries_newer_releases_only(toy, monkeypatch, version, forced):
    toy.release(version)
    toy.load()
    with pytest.warns(PatchWarning):
        registry = toy.registry()
    assert states(registry) == ["skipped"]
    monkeypatch.setenv("DYNAMO_SUBCLASS_FIX", "force")
    registry.switch(registry.switched_on)
    assert states(registry) == [forced]


def test_one_warning_names_all_that_a_release_lacks(toy):
    toy.release("2.17.0")
    with pytest.warns(PatchWarning) as record:
        registry = toy.registry(toy.patch("one"), toy.patch("two"))
        assert toy.load().greet("you") == "hello you"
        registry.switch(registry.switched_on)
    assert_expected_inline(
        only_warning(record, toy),
        """dynamo_subclass_fix: running without one, two (toy 2.17.0 is beyond the tested releases (>=2.4,<2.17); DYNAMO_SUBCLASS_FIX=force tries it anyway). `python -m dynamo_subclass_fix status` lists every patch.""",  # noqa: E501
    )


def test_patch_that_is_not_needed_is_quiet(toy):
    toy.load()
    assert states(toy.registry(toy.patch(needed={toy.name: "<2.5"}))) == ["not needed"]


@pytest.mark.parametrize(
    ("flaw", "reason"),
    [
        ("seams.wrap(toy, 'gone', print)", "toy.gone does not exist"),
        ("seams.wrap(toy, 'part', print, ('who',))", "toy.part takes (name), not (who)"),
        ("seams.change(lambda: 1 / 0, print)", "ZeroDivisionError: division by zero"),
        ("import no_such_module", "ModuleNotFoundError"),
    ],
)
def test_failure_halfway_leaves_nothing_patched(toy, flaw, reason):
    original = toy.load().greet
    flawed = toy.patch("flawed", f"seams.wrap(toy, 'greet', print)\n{flaw}")
    with pytest.warns(PatchWarning) as record:
        registry = toy.registry(flawed, toy.patch("dependent", requires=("flawed",)))
    assert toy.load().greet is original
    assert states(registry) == ["failed", "skipped"]
    assert reason in only_warning(record, toy)


def test_warning_does_not_abort_an_import_when_warnings_are_errors(toy):
    toy.release("3.0")
    toy.registry()
    with warnings.catch_warnings(record=True) as record:
        warnings.simplefilter("error")
        assert toy.load().greet("you") == "hello you"
    assert "running without shout" in only_warning(record, toy)


@pytest.mark.parametrize(
    ("variable", "value", "expected"),
    [
        ("DYNAMO_SUBCLASS_FIX", " OFF", ["skipped", "skipped"]),
        ("DYNAMO_SUBCLASS_FIX_SKIP", " two, ", ["applied", "skipped"]),
    ],
)
def test_environment_switches_patches_off(toy, monkeypatch, variable, value, expected):
    monkeypatch.setenv(variable, value)
    toy.load()
    assert states(toy.registry(toy.patch("one"), toy.patch("two"))) == expected


@pytest.mark.parametrize(
    ("variable", "message"),
    [
        ("DYNAMO_SUBCLASS_FIX", "DYNAMO_SUBCLASS_FIX='shuot' is ignored: the valid values are on, off, force"),
        ("DYNAMO_SUBCLASS_FIX_SKIP", "no patch is named 'shuot'; the valid names are shout"),
    ],
)
def test_misspelt_setting_lists_the_valid_ones(toy, monkeypatch, variable, message):
    monkeypatch.setenv(variable, "shuot")
    with pytest.warns(PatchWarning, match=message):
        toy.registry()


def test_one_patch_comes_off_from_under_another(toy):
    registry = toy.registry(toy.patch(), exclaim(toy))
    assert toy.load().greet("you") == "HELLO YOU!"
    registry.switch(frozenset({"exclaim"}))
    assert toy.load().greet("you") == "hello you!"


@pytest.mark.parametrize("they_come_first", [True, False])
def test_another_librarys_wrapper_survives_us(toy, they_come_first):
    def wrap_like_another_library():
        inner = toy.load().greet
        toy.load().greet = lambda *args, **kwargs: f"[{inner(*args, **kwargs)}]"

    if they_come_first:
        wrap_like_another_library()
    registry = toy.registry()
    if not they_come_first:
        wrap_like_another_library()
    assert toy.load().greet("you") == "[HELLO YOU]"
    registry.switch(frozenset())
    assert toy.load().greet("you") == "[hello you]"
    registry.switch(registry.select(()))
    assert toy.load().greet("you") == "[HELLO YOU]"


def test_function_imported_by_name_is_patched_again_after_a_pause(toy):
    registry = toy.registry(toy.patch(), exclaim(toy))
    greet = toy.load().greet
    registry.switch(frozenset())
    assert greet("you") == "hello you"
    registry.switch(registry.select(()))
    assert greet("you") == "HELLO YOU!"


@pytest.mark.parametrize("they_leave_during_the_pause", [True, False])
def test_patches_outlive_a_library_that_wrapped_them_across_a_pause(toy, they_leave_during_the_pause):
    original = toy.load().greet
    registry = toy.registry(toy.patch(), exclaim(toy))
    ours = toy.load().greet
    toy.load().greet = functools.wraps(ours)(lambda name: f"[{ours(name)}]")
    registry.switch(frozenset())
    if they_leave_during_the_pause:
        toy.load().greet = ours
    registry.switch(registry.select(()))
    if not they_leave_during_the_pause:
        assert toy.load().greet("you") == "[HELLO YOU!]"
        toy.load().greet = ours
    assert toy.load().greet("you") == "HELLO YOU!"
    registry.switch(frozenset())
    assert toy.load().greet is original


def test_patch_that_a_library_removed_with_its_own_wrapper_can_be_put_back(toy):
    original = toy.load().greet
    toy.load().greet = functools.wraps(original)(lambda name: f"[{original(name)}]")
    registry = toy.registry()
    toy.load().greet = original
    registry.switch(frozenset())
    registry.switch(registry.select(()))
    assert toy.load().greet("you") == "HELLO YOU"


def test_interrupt_halfway_leaves_nothing_patched_and_can_be_retried(toy):
    original = toy.load().greet
    toy.load().interrupts = [KeyboardInterrupt]
    install = "def do():\n    if toy.interrupts: raise toy.interrupts.pop()\n"
    install += "seams.wrap(toy, 'greet', lambda original, name: name)\nseams.change(do, do)"
    with pytest.raises(KeyboardInterrupt):
        toy.registry(toy.patch(install=install))
    assert toy.load().greet is original
    (registry,) = toy.registries
    registry.switch(registry.select(()))
    assert toy.load().greet("you") == "you"


def test_threads_that_import_and_apply_at_once_patch_once(toy):
    registry = toy.registry(toy.patch(install="seams.wrap(toy, 'greet', lambda original, name: original(name) + '!')"))
    start = threading.Barrier(8)

    def work():
        start.wait()
        toy.load()
        registry.switch(registry.select(()))

    threads = [threading.Thread(target=work) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert toy.load().greet("you") == "hello you!"


def test_two_threads_that_finish_two_targets_at_once_lose_no_patch(toy, monkeypatch):
    other = f"{toy.name}_other"
    (toy.folder / f"{other}.py").write_text("")
    registry = toy.registry(toy.patch()._replace(targets=(toy.name, other)))
    both_loaded, apply_ready = threading.Barrier(2), registry._hook._on_import
    monkeypatch.setattr(registry._hook, "_on_import", lambda: (both_loaded.wait(60), apply_ready()))
    threads = [threading.Thread(target=__import__, args=(name,)) for name in (toy.name, other)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert (states(registry), registry._obstacles) == (["applied"], {})


@pytest.fixture
def own_module(toy, monkeypatch):
    """Writes a module of our own package, and returns its name."""
    name = f"dynamo_subclass_fix.{toy.name}_own"
    monkeypatch.setattr(dynamo_subclass_fix, "__path__", [*dynamo_subclass_fix.__path__, str(toy.folder)])

    def write(source):
        (toy.folder / f"{toy.name}_own.py").write_text(source)
        return name

    yield write
    sys.modules.pop(name, None)
    vars(dynamo_subclass_fix).pop(f"{toy.name}_own", None)


def test_patch_waits_for_the_module_of_ours_that_imports_its_target(toy, own_module):
    name = own_module(f"import {toy.name}\ndef shout(original, name): return original(name).upper()")
    registry = toy.registry(toy.patch(install=f"from {name} import shout\nseams.wrap(toy, 'greet', shout)"))
    importlib.import_module(name)
    assert states(registry) == ["applied"]
    assert toy.load().greet("you") == "HELLO YOU"


def test_patch_goes_on_though_the_module_of_ours_that_imports_its_target_raises(toy, own_module):
    name = own_module(f"import {toy.name}\nraise KeyError")
    registry = toy.registry()
    with pytest.raises(KeyError):
        importlib.import_module(name)
    assert states(registry) == ["applied"]


@pytest.mark.parametrize("first", [0, 1])
def test_wrappers_stack_in_the_lists_order_whichever_goes_on_first(toy, first):
    triggers = [f"{toy.name}_trigger_{number}" for number in range(2)]
    for trigger in triggers:
        (toy.folder / f"{trigger}.py").write_text("")
    question = toy.patch("ask", "seams.wrap(toy, 'greet', lambda original, name: original(name) + '?')")
    patches = [patch._replace(targets=(trigger,)) for patch, trigger in zip((exclaim(toy), question), triggers)]
    registry = toy.registry(*patches)
    for trigger in (triggers[first], triggers[1 - first]):
        importlib.import_module(trigger)
    assert toy.load().greet("you") == "hello you!?"
    for switched_on in (["ask"], ["exclaim", "ask"], [], ["exclaim", "ask"]):
        registry.switch(frozenset(switched_on))
    assert toy.load().greet("you") == "hello you!?"


def test_patch_comes_off_when_one_that_it_requires_fails_later(toy):
    late = f"{toy.name}_late"
    (toy.folder / f"{late}.py").write_text("")
    flawed = toy.patch("flawed", "seams.require(toy, 'gone')")._replace(targets=(late,))
    registry = toy.registry(flawed, toy.patch(requires=("flawed",)))
    assert toy.load().greet("you") == "HELLO YOU"
    assert str(registry.status()[1]) == f"shout: applied (to {toy.name}; requires flawed)"
    with pytest.warns(PatchWarning):
        importlib.import_module(late)
    assert (states(registry), toy.load().greet("you")) == (["failed", "skipped"], "hello you")


@pytest.mark.parametrize(
    ("wrapper", "uses"),
    [
        ("lambda original, name: original(name)", 0),
        ("lambda original, name: original(name=name)", 0),
        ("lambda original, name: original(name) + '!'", 1),
        ("lambda original, name: original('me')", 2),
        ("lambda original, name: 'hello'", 2),
        ("lambda original, name: {}[name]", 2),
    ],
)
def test_use_is_counted_unless_the_wrapper_only_passes_the_call_on(toy, monkeypatch, wrapper, uses):
    monkeypatch.setattr(usage, "uses", collections.Counter())
    toy.registry(toy.patch(install=f"seams.wrap(toy, 'greet', {wrapper})"))
    for is_observing in (False, True):
        monkeypatch.setattr(usage, "is_observing", is_observing)
        for name in ("you", None):  # The original raises for the second.
            with contextlib.suppress(TypeError, KeyError):
                toy.load().greet(name)
    assert usage.uses["shout"] == uses
