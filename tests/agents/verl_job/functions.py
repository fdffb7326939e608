from verl.tools.function_tool import function_tool


@function_tool
def repeat(text: str) -> str:
    """Say it three times.

    Args:
        text: what to say.
    """
    return text * 3
