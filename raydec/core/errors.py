"""The errors that a user can cause, and so is shown without a traceback."""


class SetupError(ValueError):
    """A model, a setting or the machine can't be used as asked."""


class RequestError(ValueError):
    """One request is wrong. `field` names the part."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field, self.problem = field, problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"
