"""The one exception that users see."""


class Int8CudaError(Exception):
    """Something that the user can put right. The message names the cause and the cure."""
