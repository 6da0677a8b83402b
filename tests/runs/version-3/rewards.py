def reward_high(completion_ids, least):
    return [sum(one > bar for one in ids) for ids, bar in zip(completion_ids, least, strict=True)]


def reward_odd(completion_ids):
    return [None if ids[0] % 3 == 0 else ids[0] % 2 / 2 for ids in completion_ids]
