"""How often each patch made a difference, for reports."""

from collections import Counter

uses: Counter[str] = Counter()


def record_use(patch_name: str) -> None:
    """Call this where a patch acts, from code that Dynamo does not trace."""
    uses[patch_name] += 1
