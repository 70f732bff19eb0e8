// The small ops. Dimension 0 counts rows, and where there is a second it counts runs of GROUP columns.

INLINE int own_column(void) { return get_group_id(1) * GROUP + get_local_id(0); }

#if defined(ENTRY_copy_rows)
// `weights` is read only if `normalizes`.
KERNEL copy_rows(MATRIX(from), MATRIX(to), int columns, MATRIX(weights), int normalizes, float epsilon) {
  REDUCTION_SCRATCH(scratch);
  global const float* values = ROW(from, get_group_id(0));
  const float factor = norm_factor(values, normalizes ? columns : 0, epsilon, scratch);
  SHARED_LOOP (i, columns)
    ROW(to, get_group_id(0))[i] = normalizes ? values[i] * factor * ROW(weights, 0)[i] : values[i];
}
#endif

#if defined(ENTRY_clear_rows)
KERNEL clear_rows(MATRIX(matrix), int columns) {
  if (own_column() < columns) ROW(matrix, get_group_id(0))[own_column()] = 0;
}
#endif

#if defined(ENTRY_gather_rows)
KERNEL gather_rows(MATRIX(from), MATRIX(to), int columns, global const int* step, struct StepPlaces places) {
  const int row = get_group_id(0);
  if (own_column() < columns) ROW(to, row)[own_column()] = ROW(from, step[places.output_rows + row])[own_column()];
}
#endif

#if defined(ENTRY_gate_rows)
KERNEL gate_rows(MATRIX(gate_up), MATRIX(output), int columns, struct GatingArgs gating) {
  global const float* from = ROW(gate_up, get_group_id(0)) + own_column();
  if (own_column() < columns) ROW(output, get_group_id(0))[own_column()] = gated(gating, from[0], from[columns]);
}
#endif

#if defined(ENTRY_look_up)
// A row of floats is in pieces of 16 bytes, `piece_step` apart, and rows are `row_step` apart. Tokens that have no row
// in this buffer are left alone, but the first buffer gives them zeros.
KERNEL look_up(struct Strips strips, struct Piece piece, global const uchar* weights, int row_step, int piece_step,
               int first_token, MATRIX(output), global const int* step, struct StepPlaces places,
               global const int* sampled) {
  const int column = own_column();
  if (column >= strips.inputs) return;
  const int entry = place_of(step, places, get_group_id(0)).token;
  const int row = max(0, entry >= 0 ? entry : sampled[-1 - entry]) - first_token;
  const int strip = row / kStripRows - piece.first_strip;
  global float* to = ROW(output, get_group_id(0)) + column;
  if (row < 0 || row >= strips.outputs || strip < 0 || strip >= piece.strips) {
    if (piece.first_strip == 0) *to = 0;
    return;
  }
  const int bits = bit_width(strips.element);
  const int in_piece = 128 / bits;
  global const uchar* at =
      weights + (size_t)strip * strips.bytes + row % kStripRows * row_step + column / in_piece * piece_step;
  *to = decode(strips.element, get_field(at, bits, column % in_piece));
}
#endif
