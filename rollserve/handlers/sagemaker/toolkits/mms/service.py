"""The exception with which a script refuses a request."""


class PredictionException(Exception):  # noqa: N818
    """The toolkit answers it with 400, like any other exception, whatever `error_code` says."""

    def __init__(self, message: str, error_code: int = 500) -> None:
        super().__init__(f"{message} : {error_code}")
        self.message, self.error_code = message, error_code
