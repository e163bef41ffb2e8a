"""Rewards that a random model can earn."""


def evenness(completion_ids, **columns):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def constant(completions, **columns):
    return [0.1] * len(completions)
