# mypy: ignore-errors
"""The Triton source of `kernels.py` and `boxes.py`, which say what each takes.

It has no annotations, as Triton reads them as its own types.
"""

import triton
import triton.language as tl


@triton.jit
def _capped(scores, CAP: tl.constexpr):
    """CAP * tanh(scores / CAP), unless CAP is 0."""
    if CAP > 0:
        scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
    return scores


@triton.jit
def _place(position, slot_tokens, WINDOW: tl.constexpr):
    """Where a token lies in its slot."""
    if WINDOW > 0:
        position = position % slot_tokens
    return position


@triton.jit(do_not_specialize=["slot_tokens", "parts"])
def attend_to_part(
    query,
    key,
    value,
    keys,
    values,
    lengths,
    sums,
    peaks,
    totals,
    scale,
    slot_tokens,
    parts,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
):
    """The queries that share one head of keys in one row, over one part of its tokens, with a running softmax."""
    head = tl.program_id(0).to(tl.int64)  # counted through all rows
    part = tl.program_id(1)
    length = tl.load(lengths + head // KEY_HEADS).to(tl.int32)
    members = tl.arange(0, GROUP_BLOCK)
    key_at = tl.arange(0, KEY_BLOCK)
    value_at = tl.arange(0, VALUE_BLOCK)
    in_group = members < GROUP
    in_key = key_at < KEY_WIDTH
    in_value = value_at < VALUE_WIDTH
    query_heads = head * GROUP + members
    own_keys = keys + head * slot_tokens * KEY_WIDTH
    own_values = values + head * slot_tokens * VALUE_WIDTH

    query_at = query_heads[:, None] * KEY_WIDTH + key_at[None, :]
    queries = tl.load(query + query_at, mask=in_group[:, None] & in_key[None, :], other=0.0)
    new_key = tl.load(key + head * KEY_WIDTH + key_at, mask=in_key, other=0.0)
    new_value = tl.load(value + head * VALUE_WIDTH + value_at, mask=in_value, other=0.0)
    if part == 0:  # no program reads this place
        new_place = _place(length, slot_tokens, WINDOW)
        tl.store(own_keys + new_place * KEY_WIDTH + key_at, new_key, mask=in_key)
        tl.store(own_values + new_place * VALUE_WIDTH + value_at, new_value, mask=in_value)

    # Every part starts from the new token's score, which keeps the peak finite. Only the first counts that token.
    peak = _capped(tl.sum(queries.to(tl.float32) * new_key.to(tl.float32)[None, :], 1) * scale, CAP)
    total = tl.zeros([GROUP_BLOCK], tl.float32) + (part == 0).to(tl.float32)
    weighted = total[:, None] * new_value.to(tl.float32)[None, :]
    first = part * TOKEN_BLOCK
    if WINDOW > 0:
        first += tl.maximum(length - WINDOW + 1, 0)
    for start in range(first, length, parts * TOKEN_BLOCK):
        positions = start + tl.arange(0, TOKEN_BLOCK)
        held = positions < length
        tokens = _place(positions, slot_tokens, WINDOW)
        some_keys = tl.load(
            own_keys + tokens[:, None] * KEY_WIDTH + key_at[None, :], mask=held[:, None] & in_key[None, :], other=0.0
        )
        some_values = tl.load(
            own_values + tokens[:, None] * VALUE_WIDTH + value_at[None, :],
            mask=held[:, None] & in_value[None, :],
            other=0.0,
        )
        scores = _capped(tl.dot(queries, tl.trans(some_keys), input_precision="ieee") * scale, CAP)
        scores = tl.where(held[None, :], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        decay = tl.exp(peak - higher)
        weights = tl.exp(scores - higher[:, None])
        total = total * decay + tl.sum(weights, 1)
        added = tl.dot(weights.to(some_values.dtype), some_values, input_precision="ieee")
        weighted = weighted * decay[:, None] + added
        peak = higher

    places = query_heads * parts + part
    tl.store(peaks + places, peak, mask=in_group)
    tl.store(totals + places, total, mask=in_group)
    sum_at = places[:, None] * VALUE_WIDTH + value_at[None, :]
    tl.store(sums + sum_at, weighted, mask=in_group[:, None] & in_value[None, :])


@triton.jit(do_not_specialize=["parts"])
def join_parts(
    sums,
    peaks,
    totals,
    sinks,
    output,
    parts,
    SINKS: tl.constexpr,
    WIDTH: tl.constexpr,
    PART_BLOCK: tl.constexpr,
    WIDTH_BLOCK: tl.constexpr,
):
    """One head of queries in one row. There is a sink for each of a row's heads, or SINKS is 0."""
    head = tl.program_id(0).to(tl.int64)
    part_at = tl.arange(0, PART_BLOCK)
    value_at = tl.arange(0, WIDTH_BLOCK)
    is_part = part_at < parts
    in_value = value_at < WIDTH
    places = head * parts + part_at
    peak = tl.load(peaks + places, mask=is_part, other=float("-inf"))
    highest = tl.max(peak, 0)
    share = tl.exp(peak - highest)
    total = tl.sum(share * tl.load(totals + places, mask=is_part, other=0.0), 0)
    if SINKS > 0:  # if this overflows, the output is 0, as it should be
        total += tl.exp(tl.load(sinks + head % SINKS).to(tl.float32) - highest)
    sum_at = places[:, None] * WIDTH + value_at[None, :]
    weighted = tl.load(sums + sum_at, mask=is_part[:, None] & in_value[None, :], other=0.0)
    joined = tl.sum(weighted * share[:, None], 0) / total
    tl.store(output + head * WIDTH + value_at, joined.to(output.dtype.element_ty), mask=in_value)


@triton.jit
def _scaled_logits(row, allowed, ids, width, scale):
    """An id that cannot be drawn gets a logit with no probability, which is finite. A NaN stays one."""
    scaled = tl.load(row + ids, mask=ids < width, other=0.0).to(tl.float32) * scale
    is_allowed = tl.load(allowed + ids, mask=ids < width, other=0) != 0
    return tl.where(is_allowed, tl.where(scaled < -1e30, -1e30, scaled), -1e30)


@triton.jit
def summarise_logits(logits, allowed, normalisers, entropies, width, scale, BLOCK: tl.constexpr):
    """One row. `moment` sums each weight times its logarithm, where a weight is exp(logit - peak)."""
    token = tl.program_id(0).to(tl.int64)
    row = logits + token * width
    peak = tl.full([], -1e30, tl.float32)
    total = tl.full([], 0.0, tl.float32)
    moment = tl.full([], 0.0, tl.float32)
    for start in range(0, width, BLOCK):
        scaled = _scaled_logits(row, allowed, start + tl.arange(0, BLOCK), width, scale)
        higher = tl.maximum(peak, tl.max(scaled, 0))
        decay = tl.exp(peak - higher)
        weights = tl.exp(scaled - higher)
        moment = decay * (moment + (peak - higher) * total) + tl.sum(weights * (scaled - higher), 0)
        total = decay * total + tl.sum(weights, 0)
        peak = higher
    tl.store(normalisers + token, peak + tl.log(total))
    tl.store(entropies + token, tl.log(total) - moment / total)


@triton.jit
def gradient_of_logits(
    logits,
    allowed,
    targets,
    normalisers,
    entropies,
    of_logprobs,
    of_entropies,
    result,
    width,
    scale,
    BLOCK: tl.constexpr,
):
    """One block of one row."""
    token = tl.program_id(0).to(tl.int64)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logprobs = _scaled_logits(logits + token * width, allowed, ids, width, scale) - tl.load(normalisers + token)
    probabilities = tl.exp(logprobs)
    is_target = (ids == tl.load(targets + token)).to(tl.float32)
    gradient = tl.load(of_logprobs + token) * (is_target - probabilities)
    gradient -= tl.load(of_entropies + token) * (probabilities * (logprobs + tl.load(entropies + token)))
    tl.store(result + token * width + ids, (gradient * scale).to(result.dtype.element_ty), mask=ids < width)


@triton.jit
def copy_boxes(table, target_like, source_like, VECTOR: tl.constexpr, BLOCK: tl.constexpr):
    """Each program copies the box that one row of `table` describes, `VECTOR` neighbouring elements at a time.

    The two other tensors only give their dtypes. Counts and strides are in vectors.
    """
    entry = table + tl.program_id(0).to(tl.int64) * 9
    target = tl.multiple_of(tl.load(entry).to(target_like.dtype), 2 * VECTOR if VECTOR > 1 else 1)
    source = tl.multiple_of(tl.load(entry + 1).to(source_like.dtype), 2 * VECTOR if VECTOR > 1 else 1)
    count = tl.load(entry + 2).to(tl.int32)
    rows = tl.load(entry + 3).to(tl.int32)
    columns = tl.load(entry + 4).to(tl.int32)
    target_plane, target_row = tl.load(entry + 5), tl.load(entry + 6)
    source_plane, source_row = tl.load(entry + 7), tl.load(entry + 8)
    within = tl.arange(0, VECTOR)[None, :]
    start = 0
    while start < count:
        vector = start + tl.arange(0, BLOCK)
        wanted = (vector < count)[:, None]
        column, line = vector % columns, vector // columns
        row, plane = line % rows, line // rows
        origin = (plane * source_plane + row * source_row + column) * VECTOR
        place = (plane * target_plane + row * target_row + column) * VECTOR
        values = tl.load(source + origin[:, None] + within, mask=wanted)
        if source_like.dtype != target_like.dtype:
            values = values.to(tl.float32).to(target_like.dtype.element_ty)
        tl.store(target + place[:, None] + within, values, mask=wanted)
        start += BLOCK
