"""Small models with state, and the loop that a session takes the place of."""

import numpy as np

from support import assert_same, floats, parse
from trtc.runtime.host import Reference

CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64[1] at0 = {0}, int64[1] at1 = {1}, int64[1] at2 = {2},
    int64[2] rows_columns = {0, 1}, int64[1] minus1 = {-1}, int64[1] minus2 = {-2}, int64[1] far = {9999},
    float none = {0}, float least = {-10000}>"""
# Each makes `allowed`, which broadcasts to the scores, as one family of exporters does.
MASKS = {
    "compared": """columns = Range(zero, total, one)  column = Unsqueeze(places, at1)  causal = LessOrEqual(columns, column)
        real = Cast<to=9>(mask)  real3 = Unsqueeze(real, at1)  allowed = And(causal, real3)""",
    "flattened": """columns = Range(zero, total, one)  column = Unsqueeze(places, at1)  causal = LessOrEqual(columns, column)
        real = Cast<to=9>(mask)  flat = Reshape(real, minus1)  sizes = Shape(mask)  batch = Gather(sizes, zero)
        width = Gather(sizes, one)  samples = Range(zero, batch, one)  starts = Mul(samples, width)
        starts2 = Unsqueeze(starts, at1)  index = Add(starts2, columns)  picked = Gather(flat, index)
        real3 = Unsqueeze(picked, at1)  allowed = And(causal, real3)""",
    "sliced": """starts = Concat<axis=0>(past1, at0)  ends = Concat<axis=0>(total1, total1)
        causal = Slice(triangle, starts, ends, rows_columns)  cut = Slice(mask, at0, total1, at1)
        real = Cast<to=9>(cut)  real3 = Unsqueeze(real, at1)  allowed = And(causal, real3)""",
    "trilu": """sizes = Concat<axis=0>(new1, total1)  ones = ConstantOfShape<value=float[1] {1}>(sizes)
        lower = Trilu<upper=0>(ones, past)  causal = Cast<to=9>(lower)
        real = Cast<to=9>(mask)  real3 = Unsqueeze(real, at1)  allowed = And(causal, real3)""",
    "counted": """counts = CumSum(mask, one)  own = Slice(counts, past1, far, at1)  own3 = Unsqueeze(own, at2)
        counts3 = Unsqueeze(counts, at1)  causal = LessOrEqual(counts3, own3)  most = ReduceMax<axes=[2]>(counts3)
        sum = ReduceSum(mask, at1)  sum3 = Unsqueeze(sum, at1)  same = Equal(most, sum3)  allowed = And(causal, same)""",
}
WEIGH = "weights = Softmax<axis=-1>(masked)"


def decoder(mask="compared", weigh=WEIGH, positions=24):
    """One head of attention, with a table of positions."""
    return parse(
        f"""g (int64[batch, tokens] ids, int64[batch, all] mask, float[batch, past, 8] k, float[batch, past, 8] v)
            => (float[batch, tokens, 8] y, float[batch, all, 8] keys, float[batch, all, 8] values) {CONSTANTS} {{
        past1 = Shape<start=1, end=2>(k)  new1 = Shape<start=1, end=2>(ids)  total1 = Add(past1, new1)
        past = Squeeze(past1)  total = Squeeze(total1)  places = Range(past, total, one)
        words = Gather(vocabulary, ids)  placed = Gather(table, places)  x = Add(words, placed)
        new_k = MatMul(x, wk)  new_v = MatMul(x, wv)  keys = Concat<axis=1>(k, new_k)  values = Concat<axis=1>(v, new_v)
        {MASKS[mask]}
        turned = Transpose<perm=[0, 2, 1]>(keys)  scores = MatMul(x, turned)  bias = Where(allowed, none, least)
        masked = Add(scores, bias)  {weigh}  y = MatMul(weights, values) }}""",
        17,
        vocabulary=floats(20, 8) / 2,
        table=floats(positions, 8, seed=1) / 2,
        wk=floats(8, 8, seed=2) / 3,
        wv=floats(8, 8, seed=3) / 3,
        triangle=np.tri(positions, dtype=bool),
    )


def lstm():
    return parse(
        """g (float[steps, batch, 3] x, float[1, batch, 4] h0, float[1, batch, 4] c0)
            => (float[steps, 1, batch, 4] y, float[1, batch, 4] c, float[1, batch, 4] h) {
        y, h, c = LSTM<hidden_size=4>(x, w, r, , , h0, c0) }""",
        17,
        w=floats(1, 16, 3),
        r=floats(1, 16, 4, seed=1),
    )


def tokens(*counts, batch=1, seed=0):
    """The feeds of a decoder's steps. The last sample leaves its second token out."""
    random, total = np.random.default_rng(seed), 0
    for count in counts:
        mask = np.ones((batch, total := total + count), np.int64)
        mask[-1, 1:2] = 0
        yield {"ids": random.integers(0, 20, (batch, count)), "mask": mask}


def empty_caches(batch=1):
    return dict.fromkeys("kv", np.zeros((batch, 0, 8), np.float32))


def assert_follows(session, model, feeds, state, tolerance=1e-5):
    """The session gives what the original does when its state is fed back by hand. Returns that state."""
    original, fed_by = Reference(model, threads=1), {"k": "keys", "v": "values", "h0": "h", "c0": "c", "old": "kept"}
    for feed in feeds:
        expected, found = original.run(feed | state), session.run(feed)
        state = {name: expected.pop(fed_by[name]) for name in state}
        assert list(found) == list(expected)
        assert_same([np.asarray(each) for each in found.values()], list(expected.values()), tolerance)
    assert_same([session.state[name] for name in state], list(state.values()), tolerance)
    return state
