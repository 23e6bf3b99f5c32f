"""Cut a failing program down, one piece at a time, for as long as it fails in the same way."""

import re


def _without(pieces, index):
    return pieces[:index] + pieces[index + 1 :]


def _without_statement(program, index):
    """Later uses of the variable that the statement made get one of its operands instead."""
    statement, body = program.body[index], _without(program.body, index)
    before = set(re.findall(r"\bv\d\b", "\n".join(program.body[:index]))) | set("abp")
    names = re.findall(r"(?<![.\w])(?:v\d|[abp])\b", statement)
    made = next((name for name in names if name not in before), None)
    if made is None:
        return program.but(body=body)
    operand = next((name for name in names if name in before), "a")
    body, results = (tuple(re.sub(rf"\b{made}\b", operand, text) for text in part) for part in (body, program.results))
    return program.but(body=body, results=results)


def _smaller(program):
    """Programs that lack something, the largest cuts first."""
    yield program.but(members=program.members[:1], child_members=(), in_module=False, dynamic=False)
    for index in reversed(range(len(program.body))):
        yield _without_statement(program, index)
    for field in ("members", "child_members", "results"):
        pieces = getattr(program, field)
        yield from (program.but(**{field: _without(pieces, index)}) for index, piece in enumerate(pieces) if piece)
    for index in range(1, len(program.steps)):
        yield program.but(steps=_without(program.steps, index))
    yield program.but(in_module=False)
    yield program.but(dynamic=False)


def shrink(program, verdict, judge):
    """The smallest program found, and its verdict."""
    tried = {program}
    while True:
        program = program.but(steps=program.steps[: verdict.differences[0].step + 1])
        for candidate in _smaller(program):
            if candidate in tried or candidate == program:
                continue
            tried.add(candidate)
            if (result := judge(candidate)).outcome == verdict.outcome and result.kind == verdict.kind:
                program, verdict = candidate, result
                break
        else:
            return program, verdict
