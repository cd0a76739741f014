import pickle

from memviewer.gui.model.picks import BlockPick
from tests.store.snapshots.test_import import labelled


def test_the_details_of_a_block_show_its_labels_as_plain_text(start, tmp_path):
    snapshot = labelled()
    snapshot["device_traces"][0][1]["user_metadata"] = "<b>encoder</b>"
    (path := tmp_path / "snapshot.pickle").write_bytes(pickle.dumps(snapshot))
    user = start(path)
    user.space.session.state.go(pick=BlockPick(1 << 30, None, 1))
    user.rest()
    assert all(text in user.details for text in ("<b>encoder</b>", "epoch > load", "saved"))
