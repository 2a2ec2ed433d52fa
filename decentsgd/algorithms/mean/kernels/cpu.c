/* The mean's three passes over a float32 slice, each fused into one. ../formats.py says what they compute,
 * and codecs/hadamard.py describes the code. The loops are plain so that the compiler vectorises them. */

#define Py_LIMITED_API 0x030b0000
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__)
#define KERNEL __attribute__((flatten, target_clones("avx512f", "avx2", "default")))
#else
#define KERNEL
#endif

#define SIDE 16
#define BLOCK 256
#define COLUMNS 32 /* of eight codes each, which are packed into one little-endian number */
#define EACH(i, count) for (int64_t i = 0; i < (count); i++)

typedef uint16_t bfloat16;
/* A row of Layout.table. */
typedef struct {
    int64_t first_block, rows, columns, row_stride, column_stride, offset, evened;
} Tile;
/* The part of a block that lies in one row of a tile. */
typedef struct {
    int64_t start, count;
} Run;

static float widen(bfloat16 value) {
    union { uint32_t bits; float value; } both = {(uint32_t)value << 16};
    return both.value;
}

static bfloat16 narrow(float value) {
    union { float value; uint32_t bits; } both = {value};
    return (both.bits + 0x7fff + (both.bits >> 16 & 1)) >> 16;
}

static float clamp(float value, float least, float most) {
    value = value > least ? value : least;
    return value < most ? value : most;
}

static float dot(const float *a, const float *b) {
    float sums[BLOCK / 2];
    EACH(i, BLOCK / 2) sums[i] = a[i] * b[i] + a[i + BLOCK / 2] * b[i + BLOCK / 2];
#pragma GCC unroll 8
    for (int half = BLOCK / 4; half; half /= 2) EACH(i, half) sums[i] += sums[i + half];
    return sums[0];
}

/* Sums and differences of the two halves, interleaved. Four such rounds give (H X)^T. */
static void interleave(const float *restrict in, float *restrict out) {
    EACH(i, BLOCK / 2) {
        out[2 * i] = in[i] + in[i + BLOCK / 2];
        out[2 * i + 1] = in[i] - in[i + BLOCK / 2];
    }
}

/* H X^T H, in place. */
static void turn(float *restrict x) {
    float spare[BLOCK];
    EACH(twice, 2) {
        interleave(x, spare);
        interleave(spare, x);
    }
#pragma GCC unroll 4
    for (int half = SIDE; half < BLOCK; half *= 2)
#pragma GCC unroll 8
        for (int start = 0; start < BLOCK; start += 2 * half) EACH(i, half) {
            float a = x[start + i], b = x[start + i + half];
            x[start + i] = a + b;
            x[start + i + half] = a - b;
        }
}

static int64_t row_bytes(int bits) { return bits * COLUMNS + sizeof(bfloat16); }

static void pack(const int32_t *restrict codes, bfloat16 scale, int bits, uint8_t *restrict row) {
    uint64_t numbers[COLUMNS] = {0};
    EACH(k, 8) EACH(i, COLUMNS) numbers[i] |= (uint64_t)(uint32_t)codes[k * COLUMNS + i] << k * bits;
    EACH(k, bits) EACH(i, COLUMNS) row[k * COLUMNS + i] = numbers[i] >> 8 * k;
    memcpy(row + bits * COLUMNS, &scale, sizeof scale);
}

/* Writes the odd levels, and returns their scale. */
static float unpack(const uint8_t *restrict row, int bits, float *restrict levels) {
    uint64_t numbers[COLUMNS] = {0};
    int32_t top = (1 << bits) - 1;
    bfloat16 scale;
    EACH(k, bits) EACH(i, COLUMNS) numbers[i] |= (uint64_t)row[k * COLUMNS + i] << 8 * k;
    EACH(k, 8) EACH(i, COLUMNS) levels[k * COLUMNS + i] = 2 * ((int32_t)(numbers[i] >> k * bits) & top) - top;
    memcpy(&scale, row + bits * COLUMNS, sizeof scale);
    return widen(scale);
}

/* The run that begins at this value of the tile. It is empty past the end of the block or the tile. */
static Run run_at(const Tile *tile, int64_t block, int64_t done) {
    int64_t index = block * BLOCK + done, row = index / tile->columns, column = index % tile->columns;
    int64_t left = row < tile->rows ? tile->columns - column : 0;
    return (Run){tile->offset + row * tile->row_stride + column * tile->column_stride,
                 left < BLOCK - done ? left : BLOCK - done};
}

static int64_t blocks_in(const Tile *tile) { return (tile->rows * tile->columns + BLOCK - 1) / BLOCK; }

/* Without theta, x holds the values themselves. */
KERNEL void encode(const float *restrict x, const float *restrict theta, const Tile *tiles, int64_t count,
                   const bfloat16 *restrict error, const float *restrict signs, int64_t bits, double spacing,
                   bfloat16 *restrict left, uint8_t *restrict rows, float *restrict norms) {
    float top = (1 << bits) - 1, middle = 1 << (bits - 1);
    for (const Tile *tile = tiles; tile < tiles + count; tile++) EACH(block, blocks_in(tile)) {
        float d[BLOCK], e[BLOCK], turned[BLOCK], levels[BLOCK];
        int32_t codes[BLOCK];
        int64_t at = tile->first_block + block, stride = tile->column_stride, done = 0;
        for (Run run; (run = run_at(tile, block, done)).count; done += run.count) {
            if (theta) EACH(i, run.count) d[done + i] = x[run.start + i * stride] - theta[run.start + i * stride];
            else EACH(i, run.count) d[done + i] = x[run.start + i * stride];
        }
        EACH(i, BLOCK - done) d[done + i] = 0;
        EACH(i, BLOCK) e[i] = widen(error[at * BLOCK + i]);
        norms[at] = sqrtf(dot(d, d));
        float share = clamp(norms[at] / (sqrtf(dot(e, e)) + 1e-30f), 0, 1);
        EACH(i, BLOCK) turned[i] = (d[i] + share * e[i]) * signs[i];
        float per_level = 1 / clamp(sqrtf(dot(turned, turned)) * (float)spacing, 1e-30f, INFINITY);
        turn(turned);
        EACH(i, BLOCK) codes[i] = clamp(turned[i] * per_level + middle, 0, top);
        EACH(i, BLOCK) levels[i] = 2 * codes[i] - top;
        float best = dot(turned, levels) / (dot(levels, levels) * BLOCK);
        bfloat16 scale = narrow(best < 1e-30f ? 0 : best);
        pack(codes, scale, bits, rows + at * row_bytes(bits));
        turn(levels);
        EACH(i, BLOCK) left[at * BLOCK + i] = narrow(e[i] + (d[i] - levels[i] * signs[i] * widen(scale)));
    }
}

KERNEL void reduce(const uint8_t *restrict rows, int64_t senders, int64_t blocks, const float *restrict signs,
                   int64_t bits, float *restrict mean, float *restrict energies) {
    EACH(block, blocks) {
        float total[BLOCK] = {0}, levels[BLOCK], energy = 0;
        EACH(sender, senders) {
            float scale = unpack(rows + (sender * blocks + block) * row_bytes(bits), bits, levels);
            EACH(i, BLOCK) total[i] += levels[i] * scale;
            energy += dot(levels, levels) * scale * scale;
        }
        turn(total);
        EACH(i, BLOCK) mean[block * BLOCK + i] = total[i] * signs[i] / senders;
        energies[block] = energy / senders * BLOCK;
    }
}

KERNEL void land(float *restrict x, float *restrict theta, const Tile *tiles, int64_t count,
                 const uint8_t *restrict rows, const float *restrict signs, int64_t bits,
                 const uint8_t *restrict stays, bfloat16 *restrict error, int64_t as_change) {
    EACH(index, count) EACH(block, blocks_in(tiles + index)) {
        const Tile *tile = tiles + index;
        int64_t at = tile->first_block + block, stride = tile->column_stride, done = 0;
        float u[BLOCK], scale = unpack(rows + at * row_bytes(bits), bits, u);
        turn(u);
        EACH(i, BLOCK) u[i] *= signs[i] * scale;
        for (Run run; (run = run_at(tile, block, done)).count; done += run.count) {
            float *own = x + run.start, *common = theta + run.start;
            EACH(i, run.count) common[i * stride] += u[done + i];
            if (stays[index] && as_change) EACH(i, run.count) own[i * stride] = 0;
            else if (as_change) EACH(i, run.count) own[i * stride] = common[i * stride] - own[i * stride];
            else if (!stays[index]) EACH(i, run.count) own[i * stride] = common[i * stride];
        }
        if (stays[index]) memset(error + at * BLOCK, 0, BLOCK * sizeof *error);
    }
}

/* The module itself is empty, because cpu.py calls the kernels through ctypes. */
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_compiled"};

PyMODINIT_FUNC PyInit__compiled(void) { return PyModuleDef_Init(&module); }
