"""The exceptions that scripts raise and catch."""


class UnsupportedFormatError(Exception):
    def __init__(self, content_type: str | None) -> None:
        super().__init__(
            f"Content type {content_type!s:.100} is not supported by this framework. "
            "Write an input_fn that reads it, or an output_fn that writes it."
        )


class BaseInferenceToolkitError(Exception):
    """`status_code` becomes the reply's status."""

    def __init__(self, status_code: int, message: str, phrase: str) -> None:
        super().__init__(status_code, message, phrase)
        self.status_code, self.message, self.phrase = status_code, message, phrase


class GenericInferenceToolkitError(BaseInferenceToolkitError):
    def __init__(self, status_code: int, message: str | None = None, phrase: str | None = None) -> None:
        message = message or "Invalid Request"
        super().__init__(status_code, message, phrase or message)
