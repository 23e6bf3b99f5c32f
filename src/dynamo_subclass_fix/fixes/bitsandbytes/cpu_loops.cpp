// 4-bit weights on x86. Whoever compiles this defines LANES: 16 for AVX-512, or 8 for AVX2.
//
// A block's sixteen possible values are scaled and rounded once, and held in registers. One permutation then looks up a
// whole vector of weights. Each byte holds two weights, the first in its high half.

#include <immintrin.h>

#include <cstdint>
#include <cstring>
#include <vector>

namespace {

enum Precision { FLOAT32, BFLOAT16, FLOAT16 };
constexpr int64_t CHUNK = 2 * LANES;  // the weights in one vector of bytes
constexpr int64_t MOST_ROWS = 8, NESTED_BLOCK = 256, LEAST_WORK_FOR_THREADS = 1 << 17;

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));

#if LANES == 16
inline Words widen(__m128i bytes) { return (Words)_mm512_cvtepu8_epi32(bytes); }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline __m256i as_float16(Floats values) { return _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }
inline Floats through_float16(Floats values) { return _mm512_cvtph_ps(as_float16(values)); }
inline __m256i as_bfloat16(Floats rounded) { return _mm512_cvtepi32_epi16((__m512i)((Words)rounded >> 16)); }
inline Floats look_up(const Floats* table, Words codes) { return _mm512_permutexvar_ps((__m512i)codes, table[0]); }
inline float total(Floats values) { return _mm512_reduce_add_ps(values); }
#else
inline Words widen(__m128i bytes) { return (Words)_mm256_cvtepu8_epi32(bytes); }
inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline __m128i as_float16(Floats values) { return _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }
inline Floats through_float16(Floats values) { return _mm256_cvtph_ps(as_float16(values)); }
inline __m128i as_bfloat16(Floats rounded) {
  __m256i high = (__m256i)((Words)rounded >> 16);
  return _mm_packus_epi32(_mm256_castsi256_si128(high), _mm256_extracti128_si256(high, 1));
}
inline Floats look_up(const Floats* table, Words codes) {
  Floats low = _mm256_permutevar8x32_ps(table[0], (__m256i)codes);
  return _mm256_blendv_ps(low, _mm256_permutevar8x32_ps(table[1], (__m256i)codes), (Floats)(codes << 28));
}
inline float total(Floats values) {
  __m128 four = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
  return (four[0] + four[1]) + (four[2] + four[3]);
}
#endif

template <typename Vector, int BYTES = sizeof(Vector)>
inline Vector load(const void* address) {
  Vector loaded = {};
  std::memcpy(&loaded, address, BYTES);
  return loaded;
}

template <typename Vector>
inline void store(void* address, Vector values) {
  std::memcpy(address, &values, sizeof values);
}

inline __m128i load_bytes(const uint8_t* address) {
  return LANES == 16 ? _mm_loadu_si128((const __m128i*)address) : _mm_loadl_epi64((const __m128i*)address);
}

template <int PRECISION>
inline Floats rounded(Floats values) {
  Words bits = (Words)values;
  if (PRECISION == BFLOAT16) return (Floats)((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
  return PRECISION == FLOAT16 ? through_float16(values) : values;
}

struct Weight {
  const uint8_t* packed;
  const float* code;
  // With double quantisation, `scales` are those of the blocks' own 8-bit scales.
  const float* scales;
  const uint8_t* nested_codes;
  const float* nested_code;
  const float* nested_offset;
  int64_t blocksize;

  template <int PRECISION>
  inline void fill(Floats* table, int64_t block) const {
    float scale = nested_codes ? nested_code[nested_codes[block]] * scales[block / NESTED_BLOCK] + *nested_offset
                               : scales[block];
    for (int part = 0; part < 16 / LANES; ++part)
      table[part] = rounded<PRECISION>(load<Floats>(code + part * LANES) * scale);
  }
};

template <int PRECISION>
void dequantise_as(const Weight weight, int64_t count, void* result, int threads) {
  Words shifts;
  for (int lane = 0; lane < LANES; ++lane) shifts[lane] = lane % 2 ? 0 : 4;
#pragma omp parallel for num_threads(threads) if (threads > 1 && count >= LEAST_WORK_FOR_THREADS)
  for (int64_t block = 0; block < count / weight.blocksize; ++block) {
    Floats table[16 / LANES];
    weight.fill<PRECISION>(table, block);
    for (int64_t at = block * weight.blocksize, end = at + weight.blocksize; at < end; at += LANES) {
      __m128i bytes = _mm_cvtsi64_si128(load<int64_t, LANES / 2>(weight.packed + at / 2));
      Floats values = look_up(table, widen(_mm_unpacklo_epi8(bytes, bytes)) >> shifts);
      if (PRECISION == FLOAT32) store((float*)result + at, values);
      if (PRECISION == BFLOAT16) store((uint16_t*)result + at, as_bfloat16(values));
      if (PRECISION == FLOAT16) store((uint16_t*)result + at, as_float16(values));
    }
  }
}

struct Product {
  const float* inputs;  // chunk by chunk: for each row, the even columns and then the odd ones
  const float* bias;
  float* result;
  int64_t outputs, columns;
  int threads;
};

template <int PRECISION, int ROWS>
void multiply_rows(const Weight weight, const Product product) {
  // Each sum waits for its last addition, so there are two for each row while the registers allow it.
  constexpr int SUMS = LANES == 16 || ROWS <= 4 ? 2 : 1;
  const int shift = __builtin_ctzll(weight.blocksize);
  const bool is_large = product.outputs * product.columns >= LEAST_WORK_FOR_THREADS;
#pragma omp parallel for num_threads(product.threads) if (product.threads > 1 && is_large)
  for (int64_t output = 0; output < product.outputs; ++output) {
    Floats sums[ROWS][SUMS] = {}, table[16 / LANES];
    const float* inputs = product.inputs;
    for (int64_t at = output * product.columns, end = at + product.columns; at < end;) {
      const int64_t block = at >> shift, next = (block + 1) << shift, stop = next < end ? next : end;
      weight.fill<PRECISION>(table, block);
      for (; at < stop; at += CHUNK, inputs += ROWS * CHUNK) {
        Words bytes = widen(load_bytes(weight.packed + (at >> 1)));
        Floats even = look_up(table, bytes >> 4), odd = look_up(table, bytes);
#pragma GCC unroll 8
        for (int row = 0; row < ROWS; ++row) {
          sums[row][0] = multiply_add(even, load<Floats>(inputs + row * CHUNK), sums[row][0]);
          sums[row][SUMS - 1] = multiply_add(odd, load<Floats>(inputs + row * CHUNK + LANES), sums[row][SUMS - 1]);
        }
      }
    }
#pragma GCC unroll 8
    for (int row = 0; row < ROWS; ++row) {
      float sum = total(SUMS == 2 ? sums[row][0] + sums[row][SUMS - 1] : sums[row][0]);
      product.result[row * product.outputs + output] = product.bias ? sum + product.bias[output] : sum;
    }
  }
}

template <int PRECISION, int ROWS = MOST_ROWS>
void multiply_as(const Weight& weight, const Product& product, int64_t rows) {
  if (rows == ROWS) return multiply_rows<PRECISION, ROWS>(weight, product);
  if constexpr (ROWS > 1) multiply_as<PRECISION, ROWS - 1>(weight, product, rows);
}

}  // namespace

#define WEIGHT_PARAMETERS                                                                                 \
  const uint8_t *packed, const float *code, const float *scales, const uint8_t *nested_codes,             \
      const float *nested_code, const float *nested_offset, int64_t blocksize, int64_t precision, int64_t threads
#define WEIGHT Weight{packed, code, scales, nested_codes, nested_code, nested_offset, blocksize}

// `count` is a multiple of the block size.
extern "C" void dequantise(WEIGHT_PARAMETERS, int64_t count, void* result) {
  auto run = precision == FLOAT32    ? dequantise_as<FLOAT32>
             : precision == BFLOAT16 ? dequantise_as<BFLOAT16>
                                     : dequantise_as<FLOAT16>;
  run(WEIGHT, count, result, threads);
}

// `x @ weight.T + bias`, for 1 to 8 rows whose length is a multiple of 32.
extern "C" void multiply(WEIGHT_PARAMETERS, const float* x, const float* bias, float* result, int64_t rows,
                         int64_t outputs, int64_t columns) {
  std::vector<Floats> arranged(rows * columns / LANES);
  for (int64_t chunk = 0, at = 0; chunk < columns; chunk += CHUNK)
    for (int64_t row = 0; row < rows; ++row, at += 2)
      for (int lane = 0; lane < LANES; ++lane) {
        arranged[at][lane] = x[row * columns + chunk + 2 * lane];
        arranged[at + 1][lane] = x[row * columns + chunk + 2 * lane + 1];
      }
  auto run = precision == FLOAT32    ? multiply_as<FLOAT32>
             : precision == BFLOAT16 ? multiply_as<BFLOAT16>
                                     : multiply_as<FLOAT16>;
  run(WEIGHT, Product{(const float*)arranged.data(), bias, result, outputs, columns, (int)threads}, rows);
}
