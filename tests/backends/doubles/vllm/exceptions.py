class VLLMValidationError(Exception):
    pass


class EngineDeadError(Exception):
    pass
