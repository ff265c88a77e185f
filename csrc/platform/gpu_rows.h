// Row movers for GPUs. A row is cut into PIECES; a wave holds one piece in its registers, so
// loading early and storing later overlaps the load with whatever comes between.
#pragma once

namespace ll_ep {

// The widest access that stays aligned in every row of this many bytes.
constexpr int access_width(int row_bytes) { return lesser(16, row_bytes & -row_bytes); }

template <int BYTES>
struct Packet {
  u32 word[ceil_div(BYTES, 4)];

  DEVICE void load(const u8* from) {
    if constexpr (BYTES == 16) load_16_bytes(word, from);
    if constexpr (BYTES == 8) word[1] = ((const u32*)from)[1];
    if constexpr (BYTES == 8 || BYTES == 4) word[0] = *(const u32*)from;
    if constexpr (BYTES == 2) word[0] = *(const u16*)from;
    if constexpr (BYTES == 1) word[0] = *from;
  }

  DEVICE void store(u8* to) const {
    if constexpr (BYTES == 16) store_16_bytes(to, word);
    if constexpr (BYTES == 8) ((u32*)to)[1] = word[1];
    if constexpr (BYTES == 8 || BYTES == 4) *(u32*)to = word[0];
    if constexpr (BYTES == 2) *(u16*)to = word[0];
    if constexpr (BYTES == 1) *to = word[0];
  }

  DEVICE float element(int i) const {
    if constexpr (DTYPE == FP32) return float_of(word[i]);
    if constexpr (DTYPE == FP16) return from_fp16(word[i / 2] >> i % 2 * 16);
    return float_of(i % 2 ? word[i / 2] & 0xffff0000 : word[i / 2] << 16);
  }

  // Reads an even number of values unless the elements are 32 bits wide.
  DEVICE void set_elements(const float* values) {
    UNROLLED
    for (int i = 0; i < ceil_div(BYTES, 4); ++i) {
      if constexpr (DTYPE == FP32) word[i] = bits_of(values[i]);
      if constexpr (DTYPE == FP16) word[i] = to_fp16x2(values[2 * i], values[2 * i + 1]);
      if constexpr (DTYPE == BF16) word[i] = to_bf16x2(values[2 * i], values[2 * i + 1]);
    }
  }
};

template <int BYTES>
struct RowCopy {
  static constexpr int WIDTH = access_width(BYTES);
  static constexpr int PIECES = ceil_div(BYTES, WIDTH * WAVE * LOADS_IN_FLIGHT);
  static constexpr int DEPTH = ceil_div(BYTES, WIDTH * WAVE * PIECES);
  static constexpr bool RAGGED = PIECES * DEPTH * WAVE * WIDTH != BYTES;
  Packet<WIDTH> packets[DEPTH];

  static DEVICE int offset(int piece, int i) {
    return ((piece * DEPTH + i) * WAVE + lane()) * WIDTH;
  }

  DEVICE void load(const u8* row, int piece) {
    UNROLLED
    for (int i = 0; i < DEPTH; ++i) {
      if (!RAGGED || offset(piece, i) < BYTES) packets[i].load(row + offset(piece, i));
    }
  }

  DEVICE void encode() {}

  DEVICE void store(u8* row, int piece) const {
    UNROLLED
    for (int i = 0; i < DEPTH; ++i) {
      if (!RAGGED || offset(piece, i) < BYTES) packets[i].store(row + offset(piece, i));
    }
  }
};

// Turns a row into its FP8 wire form. A lane takes the 16 channels that fill one store.
struct RowQuantizer {
  static constexpr int CHANNELS = 16;
  static constexpr int GROUP_LANES = FP8_GROUP / CHANNELS;
  static constexpr int PIECES = ceil_div(HIDDEN, CHANNELS* WAVE);
  static constexpr int WIDTH = access_width(ROW_BYTES);
  static constexpr int PER_PACKET = WIDTH / ELEMENT_BYTES;
  Packet<WIDTH> packets[CHANNELS / PER_PACKET];
  Packet<16> codes;
  float scale;

  static DEVICE int first_channel(int piece) { return (piece * WAVE + lane()) * CHANNELS; }

  DEVICE float value(int i) const { return packets[i / PER_PACKET].element(i % PER_PACKET); }

  DEVICE void load(const u8* row, int piece) {
    UNROLLED
    for (int i = 0; i < CHANNELS / PER_PACKET; ++i) {
      const int channel = first_channel(piece) + i * PER_PACKET;
      packets[i] = {};
      if (channel < HIDDEN) packets[i].load(row + channel * ELEMENT_BYTES);
    }
  }

  DEVICE void encode() {
    u32 amax = bits_of(FP8_MIN_AMAX);  // compared as integers, so that a NaN wins
    UNROLLED
    for (int i = 0; i < CHANNELS; ++i) amax = greater(amax, bits_of(value(i)) & MAGNITUDE);
    UNROLLED
    for (int step = 1; step < GROUP_LANES; step *= 2) {
      amax = greater(amax, from_lane(amax, lane() ^ step));
    }
    scale = multiply(float_of(amax), 1 / FP8_MAX);
    const float gain = divide(FP8_MAX, float_of(amax));
    const auto pair = [&](int i) {
      return to_e4m3x2(multiply(value(i), gain), multiply(value(i + 1), gain));
    };
    UNROLLED
    for (int i = 0; i < 4; ++i) codes.word[i] = pair(4 * i) | pair(4 * i + 2) << 16;
  }

  DEVICE void store(u8* wire, int piece) const {
    const int channel = first_channel(piece);
    if (channel >= HIDDEN) return;
    codes.store(wire + channel);
    if (channel % FP8_GROUP == 0) ((float*)(wire + FP8_SCALES_AT))[channel / FP8_GROUP] = scale;
  }
};

struct RowSum {
  static constexpr int WIDTH = access_width(ROW_BYTES);
  static constexpr int PIECES = ceil_div(ROW_BYTES, WIDTH* WAVE);
  static constexpr int CHANNELS = WIDTH / ELEMENT_BYTES;
  static constexpr int BATCH = ceil_div(TOP_K, ceil_div(TOP_K, LOADS_IN_FLIGHT));

  // Adds up weights[k] * table[rows[k]] in the order of k, leaving out negative rows.
  static DEVICE void run(u8* out, int piece, const u8* table, const WaveArray<int, TOP_K>& rows,
                         const WaveArray<float, TOP_K>& weights) {
    const int offset = (piece * WAVE + lane()) * WIDTH;
    const bool inside = offset < ROW_BYTES;
    float sums[greater(CHANNELS, 2)] = {};
    UNROLLED
    for (int first = 0; first < TOP_K; first += BATCH) {
      const int count = lesser(BATCH, TOP_K - first);
      Packet<WIDTH> packets[BATCH];
      bool present[BATCH];
      UNROLLED
      for (int i = 0; i < count; ++i) {
        const int row = rows[first + i];
        present[i] = inside && row >= 0;
        if (present[i]) packets[i].load(table + u64(row) * ROW_STRIDE + offset);
      }
      UNROLLED
      for (int i = 0; i < count; ++i) {
        const float weight = weights[first + i];
        UNROLLED
        for (int c = 0; c < CHANNELS; ++c) {
          if (present[i]) sums[c] = add(sums[c], multiply(weight, packets[i].element(c)));
        }
      }
    }
    Packet<WIDTH> result;
    result.set_elements(sums);
    if (inside) result.store(out + offset);
  }
};

}  // namespace ll_ep
