// The embedding. Dimension 0 counts rows, and dimension 1 runs of GROUP columns. An item decodes one value of the
// table, so memory bounds it.

INLINE int own_column(void) { return get_group_id(1) * GROUP + get_local_id(0); }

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
  global const uchar* start = weights + (size_t)strip * strips.bytes + row % kStripRows * row_step;
  // A quantized table is always in the emulation's layout.
  *to = bits <= 8 ? plain_weight(strips, start, column)
                  : decode(strips.element, get_field(start + column / in_piece * piece_step, bits, column % in_piece));
}
