"""Draw a program from a seed. Nothing here avoids a known fault: what is excused is for the judge to say."""

import random
import re

from random_programs.program import Program
from random_programs.vocabulary import CHAINS, COMMON, CONDITIONS, LOSSES, NUMBERS, THEMES

#: What happens after the inputs are made. "keep" is a call whose results wait in `q` for a later backward pass.
_PLANS = ["call call", "call change call", "call change call", "change call call", "call renew call"]
_TRAINING_PLANS = [
    "call backward",
    "call change backward",
    "change call backward",
    "call backward change call backward",
    "call backward call change backward",
    "call backward renew call backward",
    "keep call backward",
    "keep change call backward",
]
COLLECT = "q = r = []; gc.collect(); LOG.append(('deleted', DELETED[0]))"


class _Draw:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.themes = self.random.sample(list(THEMES.values()), self.random.choice([1, 1, 2]))
        if self.chance(0.015):
            self.themes = [CHAINS]
        self.training = self.chance(max(theme.training for theme in self.themes))
        self.tensors, self.instances = ["p", "b", "a"], ["a"]

    def chance(self, share):
        return self.random.random() < share

    def themed(self, field):
        return [choice for theme in self.themes for choice in getattr(theme, field)]

    def pick(self, field, share=0.6):
        themed = self.themed(field)
        return self.random.choice(themed if themed and self.chance(share) else getattr(COMMON, field))

    def tensor(self):
        return self.tensors[-1] if self.chance(0.35) else self.random.choice(self.tensors)

    def fill(self, template):
        makers = {
            "x": self.tensor,
            "y": self.tensor,
            "s": lambda: self.random.choice(self.instances),
            "v": lambda: f"v{len(self.tensors) - 3}",
            "n": lambda: self.fill(self.random.choice(NUMBERS)),
            "c": lambda: self.fill(self.random.choice(CONDITIONS)),
            "e": lambda: self.fill(self.pick("expressions")),
            "f": lambda: self.fill(self.pick("expressions")),
            "t": lambda: self.fill(self.pick("effects")),
        }
        return template.format(**{hole: makers[hole]() for hole in sorted(set(re.findall(r"{(\w)}", template)))})

    def statement(self):
        blocks, effects = (4 if self.themed("blocks") else 2), (4 if self.themed("effects") else 2)
        template = self.random.choices(["{v} = {e}", "{t}", self.pick("blocks", 0.8)], [5, effects, blocks])[0]
        text = self.fill(template)
        if "{v}" in template:
            self.tensors.append(self.fill("{v}"))
        return text

    def members(self, most):
        chosen = self.random.sample(COMMON.members, self.random.randint(0, most))
        levels = [text for text in chosen if "level" in text]  # A slot cannot share its name with another member.
        return (self.pick("torch_functions", 0.4), *(text for text in chosen if text not in levels[1:]))

    def steps(self, second_input):
        flags = [self.training and self.chance(share) for share in (0.8, 0.6, 0.6)]

        def inputs(k):
            second = second_input.format(g=flags[1], k=k)
            return f"a = new(Sub, noise(), {flags[0]}, {k}); b = {second}; p = noise().requires_grad_({flags[2]})"

        def call(name):
            in_context = self.chance(0.5 if self.themed("calls") else 0.05)
            return (f"with {self.pick('calls', 0.9)}: " if in_context else "") + f"{name} = program(a, b, p)"

        def backward(results):
            loss = self.random.choice(LOSSES).format(r=results)
            return f"double_backward({loss}, [a, p])" if self.chance(0.02) else f"backward({loss})"

        plan = self.random.choice(_TRAINING_PLANS if self.training else _PLANS).split()
        makers = {
            "call": lambda: call("r"),
            "keep": lambda: call("q"),
            "change": lambda: self.pick("changes", 0.75),
            "renew": lambda: inputs(k=3),
            "backward": lambda: backward("(q + r)" if "keep" in plan else "r"),
        }
        return (inputs(k=2), *(makers[word]() for word in plan))


def generate(seed):
    draw = _Draw(seed)
    second_input = draw.pick("second_inputs", 0.5)
    if second_input.startswith("new("):
        draw.instances += ["a", "b"]
    members = (*draw.members(3), *draw.themed("members"))
    body = [draw.statement() for _ in range(draw.random.randint(1, 2 if CHAINS in draw.themes else 4))]
    if len(draw.tensors) == 3 or draw.chance(0.3):  # This one shows what the effects above it did.
        body.append(draw.fill("{v} = {e}"))
        draw.tensors.append(draw.fill("{v}"))
    *earlier, last = draw.tensors[3:]
    return Program(
        seed=seed,
        base=draw.random.choice(["torch.Tensor", "torch.nn.Parameter"]),
        members=members,
        child_members=draw.members(1) if draw.chance(0.3) else (),
        body=tuple(body),
        results=(*(name for name in earlier if draw.chance(0.7)), last),
        steps=draw.steps(second_input) + ((COLLECT,) if "__del__" in "".join(members) else ()),
        in_module=draw.chance(0.15),
        dynamic=draw.chance(0.05),
    )
