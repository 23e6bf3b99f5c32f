"""Trace past print, warnings, logging and tqdm, and make the real calls when the graph has run.

`capture` freezes a call's arguments, `script` files the call and has Dynamo's bytecode replay it, and `replay` is what
runs then. `routing` picks the calls; `messages`, `bars` and `text` know each kind. If the graph raises, `recovery`
makes the calls that eager would have reached, which `rerun` finds.
"""
