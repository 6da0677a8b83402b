from profiling import chats


def test_it_measures_chats_and_their_padding_at_a_toy_size(tmp_path):
    _, (megabytes, seconds, _, peak) = chats.costs(tmp_path, "bytes", [0.02])
    assert (megabytes, float(seconds) > 0, int(peak) > 20) == ("0.02", True, True)
    _, (_, padding) = list(chats.paddings())[:2]
    assert 0 < float(padding.rstrip("%")) < 2
