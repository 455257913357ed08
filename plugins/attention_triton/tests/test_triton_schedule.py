import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mortice.plugin import AttentionSpec
from mortice_attention_triton.schedule import Jobs, most_jobs, schedule
from mortice_attention_triton.tiles import Tile


def jobs_for(lengths, *, group=4, window=None, rows=4, slots=33):
    spec = AttentionSpec(
        num_heads=group,
        num_kv_heads=1,
        head_dim=64,
        dtype="float16",
        kv_dtype="float16",
        page_size=16,
        scale=1.0,
        window=window,
    )
    queries, keys = np.array(lengths, np.int32).T
    offsets = np.cumsum([0, *queries], dtype=np.int32)
    tile = Tile(rows=rows, keys=64, dims=64)
    return [Jobs(*job) for job in schedule(spec, tile, slots, np.arange(len(keys)), offsets, keys).tolist()]


@given(
    sequences=st.lists(st.tuples(st.integers(1, 40), st.integers(0, 2**20)), min_size=1, max_size=12),
    group=st.integers(1, 20),
    window=st.none() | st.integers(1, 5000),
    rows=st.sampled_from([2, 16, 128]),
    slots=st.integers(1, 600),
)
def test_jobs_cover_each_row_once_and_fit_the_buffers(sequences, group, window, rows, slots):
    lengths = [(queries, queries + cached) for queries, cached in sequences]
    jobs = jobs_for(lengths, group=group, window=window, rows=rows, slots=slots)
    tiles = sorted(set(jobs), key=lambda job: job.first_row)

    expected = [(i, at) for i, (n, keys) in enumerate(lengths) for at in range(keys - n, keys)]
    covered = [(t.sequence, row // group + t.shift) for t in tiles for row in range(t.first_row, t.end_row)]
    assert covered == [query for query in expected for _ in range(group)]
    assert len(jobs) <= most_jobs(len(tiles), slots)
    for tile in tiles:
        first, last = (row // group + tile.shift for row in (tile.first_row, tile.end_row - 1))
        assert (tile.first_key, tile.end_key) == (max(0, first + 1 - window) if window else 0, last + 1)
        assert jobs[tile.first_part : tile.first_part + tile.parts] == [tile] * tile.parts
        assert tile.parts == 1 or tile.first_part + tile.parts <= slots


def test_a_long_sequence_among_short_ones_takes_most_of_the_card():
    jobs = jobs_for([(1, 50)] * 40 + [(1, 30_000)])
    assert jobs[0].sequence == 40
    assert jobs[0].parts >= 30


def test_a_full_card_splits_nothing():
    assert {job.parts for job in jobs_for([(1, 2000)] * 64)} == {1}
