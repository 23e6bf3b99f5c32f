"""A program in pieces, and its source text."""

import dataclasses
import re
import textwrap

from random_programs.definitions import HEADER, definitions_for

_METHODS = {
    "scaled": "def scaled(self, other):\n    return other * self.k",
    "combine": "@classmethod\ndef combine(cls, left, right):\n    return (left + right * cls.k).as_subclass(cls)",
    "offset": "@staticmethod\ndef offset():\n    return 3",
}
_CLASS = r"(?:Sub|Child|cls|torch\.Tensor|type\(\w+\))"
#: How to say each thing without an instance. The classes remain, as holders of constants and functions.
_WITHOUT_INSTANCES = {
    rf"\.as_subclass\({_CLASS}\)": "[...]",
    rf"torch\.Tensor\._make_subclass\({_CLASS}, (\w+)\)": r"\1.detach()",
    rf"(?<!def )\bmake\({_CLASS}, (\w+)\)": r"\1[...]",
    r"\bnew\((Sub|Child),": "new(Sub.__base__,",
    r"\b([ab])\.scaled\(": r"Sub.scaled(\1, ",
    r"\b[ab]\.(combine|offset)\(": r"Sub.\1(",
    r"\b([ab])\((\w+)\)": r"\1 * \2",
}
#: Attributes that an instance gets from its class if it has such a member, and a plain tensor must hold itself.
_FROM_MEMBERS = {"count=0": "", "extra=4": "def __getattr", "level=2": "def level|level = "}


def block(heading, pieces):
    return heading + "\n" + textwrap.indent("\n".join(filter(None, pieces)), "    ")


@dataclasses.dataclass(frozen=True)
class Program:
    """Two classes, a function `program` to compile, and the eager steps that make its inputs and call it."""

    seed: int
    base: str
    members: tuple
    child_members: tuple
    body: tuple
    results: tuple
    steps: tuple
    in_module: bool  # The first input is a module's weight.
    dynamic: bool
    plain: bool = False  # Plain tensors take the place of instances.

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def _spelled(self, text):
        if self.plain:
            for pattern, replacement in _WITHOUT_INSTANCES.items():
                text = re.sub(pattern, replacement, text)
            held = [name for name, member in _FROM_MEMBERS.items() if re.search(member, "".join(self.members))]
            text = text.replace("notes=[]", ", ".join(["notes=[]", *held]))
        return text

    def spelled_steps(self):
        first = "holding(a)" if self.in_module else "a"
        return [self._spelled(step.replace("program(a", f"program({first}")) for step in self.steps]

    def source(self):
        body = [*self.body, f"return [{', '.join(self.results)}]"]
        if self.in_module:
            function = block("def program(layer, b, p):", ["a = layer.weight", *body])
        else:
            function = block("def program(a, b, p):", body)
        methods = [text for name, text in _METHODS.items() if f".{name}(" in function]
        own = [
            block(f"class Sub({self.base}):", ["k, count = 1, 0", *self.members, *methods]),
            block("class Child(Sub):", ["k = 2", *self.child_members]),
            function,
        ]
        definitions = definitions_for("\n".join([*own, *self.spelled_steps()]))
        return self._spelled("\n\n".join([HEADER, *definitions, *own])) + "\n"
