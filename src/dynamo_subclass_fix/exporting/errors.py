"""The error for what cannot be exported."""


class ExportError(RuntimeError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"dynamo_subclass_fix: this model cannot be exported, as {reason}")
