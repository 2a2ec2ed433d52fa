import numpy as np
import pytest

from decentsgd.graph_manager.graphs.files.mixing import read_matrices


@pytest.mark.parametrize("half, zero", [("1/2", "0"), ("0.5", "0"), ("0.5", "0.0")])
def test_entries_that_recur_in_the_first_row_and_column_are_no_labels(tmp_path, half, zero):
    (path := tmp_path / "W.txt").write_text("h h z\nz h h\nh z h\n".replace("h", half).replace("z", zero))
    np.testing.assert_array_equal(read_matrices(path), [[0.5, 0.5, 0], [0, 0.5, 0.5], [0.5, 0, 0.5]])
