"""The layout against a plain trie, and the attention over it against each row alone."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from raysplit.hf.fold import attention, layout
from raysplit.hf.fold.layout import NotFoldable

NONE = np.zeros(0, np.int64)
# Few values, so that rows are often equal or a prefix of one another. 1 and 256 differ in the order of their bytes.
ROWS = st.lists(st.lists(st.sampled_from([1, 2, 256]), max_size=6), min_size=1, max_size=8).filter(any)


def padded(rows, on_the_left):
    width = max(map(len, rows)) + 1
    tokens, mask = np.zeros((len(rows), width), np.int64), np.zeros((len(rows), width), bool)
    for line, row in enumerate(rows):
        start = width - len(row) if on_the_left else 0
        tokens[line, start : start + len(row)], mask[line, start : start + len(row)] = row, True
    return tokens, mask


def folded(rows, on_the_left=False, share=True):
    tokens, mask = padded(rows, on_the_left)
    found = layout.padded_rows(mask)
    return layout.lay_out(tokens.ravel(), layout.from_zero(found, mask.size), found, share, NONE), mask


def what_each_token_sees(fold):
    """For each token of the fold, the tokens up to it among its segment's keys."""
    seen = []
    for queries, start, stop in zip(np.diff(fold.query_bounds), fold.key_bounds, fold.key_bounds[1:], strict=False):
        keys = fold.keys[start:stop]
        assert keys[-queries:].tolist() == list(range(len(seen), len(seen) + queries))
        seen += [tuple(fold.tokens[keys[:count]]) for count in range(len(keys) - queries + 1, len(keys) + 1)]
    return seen


@given(ROWS, st.booleans(), st.booleans())
def test_the_fold_holds_the_nodes_of_a_trie_and_each_cell_finds_its_own(rows, on_the_left, share):
    fold, mask = folded(rows, on_the_left, share)
    prefixes = [tuple(row[:count]) for row in rows for count in range(1, len(row) + 1)]
    seen = what_each_token_sees(fold)
    assert sorted(seen) == sorted(set(prefixes)) if share else seen == prefixes
    assert fold.positions.tolist() == [len(each) - 1 for each in seen]
    by_cell = dict(zip(fold.cells.tolist(), fold.sources.tolist(), strict=True))
    assert len(by_cell) == mask.sum() and [seen[by_cell[cell]] for cell in np.flatnonzero(mask)] == prefixes
    assert fold.shares == (len(seen) < len(prefixes))


def test_equal_tokens_at_other_positions_are_not_shared():
    tokens, mask = padded([[1, 2, 2], [1, 2], [1, 1]], on_the_left=True)
    fold = layout.lay_out(tokens.ravel(), np.arange(12) % 4, layout.padded_rows(mask), True, NONE)
    assert sorted(zip(fold.positions, fold.tokens, strict=True)) == [(1, 1), (2, 1), (2, 2), (3, 1), (3, 2), (3, 2)]


def test_a_pack_is_cut_where_its_positions_start_again_and_at_each_line():
    assert layout.packed_rows(np.array([[0, 1, 0, 0], [1, 2, 0, 1]])).bounds.tolist() == [0, 2, 3, 4, 6, 8]


def test_what_kernels_would_read_in_different_ways_is_refused():
    with pytest.raises(NotFoldable, match="jump"):
        layout.packed_rows(np.array([[0, 1, 5, 6]]))
    with pytest.raises(NotFoldable, match="gaps"):
        layout.padded_rows(np.array([[True, False, True]]))


@given(ROWS, st.sampled_from([None, 1, 2, 4]), st.sampled_from([1, 2, 4]))
def test_attention_and_its_gradients_are_those_of_each_row_alone(rows, window, key_heads):
    found, mask = folded(rows)
    fold = attention.Fold(found, torch.Size(mask.shape), torch.device("cpu"), "sdpa")
    torch.manual_seed(0)
    tables = [torch.randn(257, heads, 4, dtype=torch.float64, requires_grad=True) for heads in (4, *[key_heads] * 2)]
    inputs = [table[fold.tokens].transpose(0, 1)[None] for table in tables]
    got = fold.unfolded(attention.attend(fold, None, *inputs, scaling=0.3, sliding_window=window))[mask]

    def alone(row):
        behind = torch.arange(len(row))[:, None] - torch.arange(len(row))
        query, key, value = (each[row].transpose(0, 1).repeat_interleave(4 // each.shape[1], 0) for each in tables)
        scores = (0.3 * query @ key.mT).masked_fill((behind < 0) | (behind >= (window or 99)), -torch.inf)
        return (F.softmax(scores, -1) @ value).transpose(0, 1)

    wanted = torch.cat([alone(row) for row in rows if row])
    weights = torch.randn_like(wanted)
    results = [(each, *torch.autograd.grad((each * weights).sum(), tables)) for each in (got, wanted)]
    torch.testing.assert_close(*results)
