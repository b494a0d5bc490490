"""Names the installation fault behind an error from TensorFlow."""


def diagnose(error: BaseException) -> str | None:
    """The cause and the fix, if a fault of the GPU installation explains `error`."""
    return None
