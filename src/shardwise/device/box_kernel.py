"""The Triton kernel behind `boxes`. Triton comes with torch's CUDA builds, and is imported only for them."""

# mypy: ignore-errors
import triton
import triton.language as tl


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
