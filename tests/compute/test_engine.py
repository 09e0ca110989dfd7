import dask
from helpers import assert_same, table

import lrpipe


def test_threads_serve_when_dask_names_a_client_that_is_gone():
    expected = lrpipe.fit(table(), target="y")
    with dask.config.set(scheduler="distributed"):
        assert_same(lrpipe.fit(table(), target="y"), expected)
