import itertools
import sys
import textwrap

import pytest

from dynamo_subclass_fix.patching.patch import Patch
from dynamo_subclass_fix.patching.registry import Registry

_numbers = itertools.count()


class Toy:
    """A library to patch and patches for it, in files of their own."""

    def __init__(self, folder):
        self.folder, self.name, self.switches, self.registries = folder, f"toy_{next(_numbers)}", [], []
        self.release("2.6.0")

    def release(self, version):
        source = f"__version__ = {version!r}\ndef greet(name): return 'hello ' + name\ndef part(name): return 'bye'\n"
        (self.folder / f"{self.name}.py").write_text(source)

    def patch(self, name="shout", install=None, **fields):
        module = f"{self.name}_{name}"
        install = install or "seams.wrap(toy, 'greet', lambda original, name: original(name).upper(), ('name',))"
        source = f"import {self.name} as toy\ndef install(seams):\n{textwrap.indent(install, '    ')}\n"
        (self.folder / f"{module}.py").write_text(source)
        fields.setdefault("supported", {self.name: ">=2.4,<2.17"})
        return Patch(name, "cures", "symptom", (self.name,), module=module, **fields)

    def registry(self, *patches):
        registry = Registry(patches or [self.patch()], on_switch=lambda: self.switches.append(1))
        self.registries.append(registry)
        registry.switch(registry.select(()))
        return registry

    def load(self):
        return __import__(self.name)


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("DYNAMO_SUBCLASS_FIX", raising=False)
    monkeypatch.delenv("DYNAMO_SUBCLASS_FIX_SKIP", raising=False)
    toy = Toy(tmp_path)
    yield toy
    for registry in toy.registries:
        registry.switch(frozenset())
    sys.modules.pop(toy.name, None)
