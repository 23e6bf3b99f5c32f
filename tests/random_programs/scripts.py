"""Write a program out as a script that needs only torch and this library."""

from pathlib import Path

from random_programs import observing

_MAIN = """

if __name__ == "__main__":
    if "--stock" not in sys.argv:
        import dynamo_subclass_fix

    eager = observe(SOURCE, STEPS)
    found = differences(observe(SOURCE, STEPS, lambda function: torch.compile(function, **SETTINGS)), eager)
    for step, place, got, want in found:
        print(f"after `{STEPS[step]}`: {place} is {got!r}, in eager {want!r}")
    sys.exit(1 if found else 0)
"""


def report(program, verdict):
    lines = [f"seed {program.seed}: {verdict.outcome.value}"]
    for step, place, got, want in verdict.differences[:4]:
        lines.append(f"  after step {step}, {place} is {got!r:.330}, in eager {want!r:.200}")
    return "\n".join(lines)


def script(program, verdict, backend="aot_eager", fullgraph=False):
    """It prints every difference from eager, excused or not. With `--stock` it runs without the patches."""
    comments = "".join(f"# {line}\n" for line in report(program, verdict).splitlines())
    steps = "".join(f"    {step!r},\n" for step in program.spelled_steps())
    settings = {"backend": backend, "fullgraph": fullgraph, "dynamic": program.dynamic or None}
    machinery = Path(observing.__file__).read_text(encoding="utf-8").split('"""\n', 1)[1]
    case = f'SOURCE = """\\\n{program.source()}"""\nSTEPS = [\n{steps}]\nSETTINGS = {settings}\n'
    return f"{comments}\n{case}\n# The rest is the same in every script.\n{machinery}{_MAIN}"
