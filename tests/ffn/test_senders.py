"""The figure that the benchmark's senders work out."""

from afdserve.bench.senders import served_times


def test_two_batches_that_are_seen_in_one_pass_do_not_count_as_many_quick_ones():
    # (lane, layer, dispatched, answered). The last request is of the next step.
    answers = [(0, 0, 1, 10), (1, 0, 2, 11), (0, 0, 3, 12), (1, 0, 4, 13), (0, 0, 20, 27)]
    assert served_times(answers) == [5, 5, 5, 5, 7]
