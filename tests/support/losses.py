"""Losses of a user's own."""


def own(tokens, settings):
    return tokens.bonus * tokens.logprobs * (tokens.ids % 3) - settings.clip_low * tokens.entropy


def fussy(tokens, settings):
    assert 45 not in tokens.ids, "an id that it does not like"
    return tokens.logprobs / tokens.bonus
