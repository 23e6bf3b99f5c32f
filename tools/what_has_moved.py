"""Say which libraries are newer than the given pins, and which of the code that the patches rely on has changed."""

import sys

from dynamo_subclass_fix.fixes import PATCHES
from dynamo_subclass_fix.patching.fingerprints import fingerprint_of, has_changed
from dynamo_subclass_fix.patching.versions import installed_version


def main():
    for package, _, tested in (pin.partition("==") for pin in sys.argv[1:]):
        installed = installed_version(package)
        print(f"{package} {installed}" + ("" if installed == tested else f" (tested: {tested})"))
    relied_on = dict.fromkeys(code for patch in PATCHES for code in patch.relies_on)
    changed = [code for code in relied_on if has_changed(code)]
    for code in changed:
        names = ", ".join(patch.name for patch in PATCHES if code in patch.relies_on)
        print(f"changed: {code.module}.{code.name}, now {fingerprint_of(code.module, code.name)}; off: {names}")
    print(f"{len(changed)} of the {len(relied_on)} definitions that the patches rely on have changed.")


if __name__ == "__main__":
    main()
