import gc

from recorder.runtime.collection import THRESHOLD, _find_young


def test_the_collectors_threshold_is_found_however_near_its_next_run_is():
    threshold = gc.get_threshold()[0]
    for count in range(threshold - 40, threshold):
        gc.collect(0)
        kept = [set() for _ in range(count)]
        assert _find_young()[THRESHOLD] == threshold
        del kept
