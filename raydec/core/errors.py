"""Errors that a user can cause. The command line and the API report them without a traceback."""

GGUF_ADVICE = (
    "raydec doesn't read GGUF. Give the hub id or the folder of the model in safetensors, and --quantize int4 or int8 "
    "to make it as small"
)


class SetupError(ValueError):
    """Raised when a model, a setting or the machine cannot be used as asked."""


class StorageError(SetupError):
    """Raised when the hub or a disk fails in a way that may pass, so that a deployment tries again."""


class RequestError(ValueError):
    """Raised for an invalid request. `field` names the field at fault, and `problem` says what is wrong with it."""

    code = "invalid_value"  # as the HTTP API reports it

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"


class ContextLengthError(RequestError):
    """Raised for a prompt that doesn't fit the context. An agent then shortens its conversation, and goes on."""

    code = "context_length_exceeded"
