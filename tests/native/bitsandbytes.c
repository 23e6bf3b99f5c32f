/* The CUDA kernels of bitsandbytes 0.43 to 0.45 that inference and QLoRA call, on CPU memory.
   Later releases append a stream to the arguments, which C ignores. */
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef float fp32;
typedef _Float16 fp16;
typedef uint16_t bf16;

static float from_fp32(fp32 x) { return x; }
static float from_fp16(fp16 x) { return x; }
static float from_bf16(bf16 x) { uint32_t bits = (uint32_t)x << 16; float f; memcpy(&f, &bits, 4); return f; }
static fp32 to_fp32(float x) { return x; }
static fp16 to_fp16(float x) { return x; }
static bf16 to_bf16(float x) { uint32_t bits; memcpy(&bits, &x, 4); return (bits + 0x7fff + (bits >> 16 & 1)) >> 16; }

/* The caller fills these from the package's own `get_4bit_type`. */
float nf4[16], fp4[16];

static float weight_at(long i, const uint8_t *packed, const float *absmax, const float *code, int blocksize) {
    return code[i % 2 ? packed[i / 2] & 15 : packed[i / 2] >> 4] * absmax[i / blocksize];
}

#define DEQUANTIZE(T, CODE) \
    void cdequantize_blockwise_##T##_##CODE(void *unused, uint8_t *packed, float *absmax, T *out, int block, int n) { \
        for (int i = 0; i < n; i++) out[i] = to_##T(weight_at(i, packed, absmax, CODE, block)); \
    }

#define KERNELS(T) \
    DEQUANTIZE(T, nf4) \
    DEQUANTIZE(T, fp4) \
    void cgemm_4bit_inference_naive_##T(int m, int n, int k, T *x, uint8_t *packed, float *absmax, float *code, \
                                        T *out, int lda, int ldb, int ldc, int block) { \
        for (int row = 0; row < m; row++) { \
            float sum = 0; \
            for (int i = 0; i < k; i++) sum += from_##T(x[i]) * weight_at((long)row * k + i, packed, absmax, code, block); \
            out[row] = to_##T(sum); \
        } \
    }

KERNELS(fp32)
KERNELS(fp16)
KERNELS(bf16)

/* int8, as in 0.45. Outliers are left out of a row's scale and become zero. */
void cint8_vector_quant(fp16 *x, int8_t *out, float *scales, float threshold, int rows, int columns) {
    for (int row = 0; row < rows; row++, x += columns, out += columns) {
        float limit = threshold > 0 ? threshold : INFINITY, largest = 0;
        for (int i = 0; i < columns; i++)
            if (fabsf(x[i]) < limit) largest = fmaxf(largest, fabsf(x[i]));
        scales[row] = largest;
        for (int i = 0; i < columns; i++) out[i] = fabsf(x[i]) < limit && largest ? lrintf(x[i] * 127 / largest) : 0;
    }
}

int cigemmlt_32(void *context, int inner, int rows, int columns, int8_t *weight, int8_t *x, int32_t *out, void *unused,
                int lda, int ldb, int ldc) {
    for (int row = 0; row < rows; row++)
        for (int column = 0; column < columns; column++) {
            int32_t sum = 0;
            for (int i = 0; i < inner; i++) sum += x[row * ldb + i] * weight[column * lda + i];
            out[row * ldc + column] = sum;
        }
    return 0;
}

void cdequant_mm_int32_fp16(int32_t *sums, float *row_scales, float *column_scales, fp16 *out, fp16 *bias, int rows,
                            int columns) {
    for (int i = 0; i < rows * columns; i++)
        out[i] = sums[i] * row_scales[i / columns] * column_scales[i % columns] / (127 * 127) +
                 (bias ? (float)bias[i % columns] : 0);
}
