"""The reward: a function of a reply and its row. Named parts add up, and each gets a curve of its own."""


def score(completion: str, row: dict[str, str]) -> dict[str, float]:
    is_right = row["answer"].lower() in completion.lower()
    is_brief = len(completion.split()) <= 8
    return {"right": 0.5 * is_right, "right and brief": 0.5 * (is_right and is_brief)}
