// Stacks of float32 matrix products with any strides, blocked as Goto and van de Geijn (2008) describe.
//
// A block of the right operand is packed so that it streams from the second-level cache, a few rows of the left stay
// in the first, and a tile of the result stays in registers. Each element adds up its terms in order, 256 at a time,
// so neither the tiles nor the threads have any say in its rounding.

#if defined(__AVX512F__)
#define KERNEL_LANES 16
#elif defined(__AVX__)
#define KERNEL_LANES 8
#else
#define KERNEL_LANES 4
#endif

// Twelve vectors of sums, two of the right operand and one of the left fit in sixteen registers.
#define KERNEL_ROWS 6
#define KERNEL_COLUMNS (2 * KERNEL_LANES)
#define KERNEL_HEIGHT (16 * KERNEL_ROWS)
#define KERNEL_WIDTH 256
#define KERNEL_DEPTH 256

// Unlike other kernels, this one wants its multiplications and additions fused.
#ifdef __clang__
#define KERNEL_FUSED
#else
#define KERNEL_FUSED __attribute__((optimize("fp-contract=fast")))
#endif

typedef float KERNEL_vector __attribute__((vector_size(4 * KERNEL_LANES), aligned(4), may_alias));
typedef struct { float *data; int64_t down, across; } KERNEL_matrix;

SW_INLINE int64_t KERNEL_least(int64_t a, int64_t b) { return a < b ? a : b; }

SW_INLINE KERNEL_matrix KERNEL_from(KERNEL_matrix matrix, int64_t row, int64_t column) {
    matrix.data += row * matrix.down + column * matrix.across;
    return matrix;
}

typedef float KERNEL_four __attribute__((vector_size(16), aligned(4), may_alias));

// Four rows of four.
SW_INLINE void KERNEL_transpose(float *target, int64_t target_stride, const float *source, int64_t stride) {
    const KERNEL_four a = *(KERNEL_four *)source, b = *(KERNEL_four *)(source + stride);
    const KERNEL_four c = *(KERNEL_four *)(source + 2 * stride), d = *(KERNEL_four *)(source + 3 * stride);
    const KERNEL_four ab_low = {a[0], b[0], a[1], b[1]}, ab_high = {a[2], b[2], a[3], b[3]};
    const KERNEL_four cd_low = {c[0], d[0], c[1], d[1]}, cd_high = {c[2], d[2], c[3], d[3]};
    *(KERNEL_four *)target = (KERNEL_four){ab_low[0], ab_low[1], cd_low[0], cd_low[1]};
    *(KERNEL_four *)(target + target_stride) = (KERNEL_four){ab_low[2], ab_low[3], cd_low[2], cd_low[3]};
    *(KERNEL_four *)(target + 2 * target_stride) = (KERNEL_four){ab_high[0], ab_high[1], cd_high[0], cd_high[1]};
    *(KERNEL_four *)(target + 3 * target_stride) = (KERNEL_four){ab_high[2], ab_high[3], cd_high[2], cd_high[3]};
}

// Copies `source` into panels of `panel` columns, each of which is contiguous. The last is filled up with zeros.
SW_INLINE void KERNEL_pack(float *restrict panels, KERNEL_matrix source, int64_t depth, int64_t width, const int panel) {
    const int64_t whole = width - width % panel;
    if (source.across == 1) {
        for (int64_t k = 0; k < depth; k++) {
            const float *row = source.data + k * source.down;
            for (int64_t line = 0; line < width; line += 16) __builtin_prefetch(row + 12 * source.down + line);
            for (int64_t j = 0; j < whole; j += panel) __builtin_memcpy(panels + j * depth + k * panel, row + j, 4 * panel);
        }
    } else {
        for (int64_t j = 0; j < whole; j += panel)
            for (int64_t k = 0; k < depth; k++) {
                const float *row = KERNEL_from(source, k, j).data;
                if (panel % 4 == 0 && source.down == 1 && k + 4 <= depth) {
                    #pragma GCC unroll 8
                    for (int i = 0; i < panel; i += 4) {
                        __builtin_prefetch(row + (panel + i + k / 4 % 4) * source.across);
                        KERNEL_transpose(panels + j * depth + k * panel + i, panel, row + i * source.across, source.across);
                    }
                    k += 3;
                    continue;
                }
                #pragma GCC unroll 32
                for (int i = 0; i < panel; i++) panels[j * depth + k * panel + i] = row[i * source.across];
            }
    }
    for (int64_t k = 0; k < depth && whole < width; k++)
        for (int i = 0; i < panel; i++)
            panels[whole * depth + k * panel + i] = whole + i < width ? *KERNEL_from(source, k, whole + i).data : 0;
}

// One tile of the result, which is either set or added to.
KERNEL_FUSED __attribute__((noinline)) static void KERNEL_tile(
    const float *left, int64_t down, int64_t across, const float *right, int64_t depth, float *result, int64_t stride,
    int adds
) {
#ifdef __clang__
    #pragma clang fp contract(on)
#endif
    KERNEL_vector sums[KERNEL_ROWS][2] = {0};
    #pragma GCC unroll 8
    for (int i = 0; i < KERNEL_ROWS; i++) {
        __builtin_prefetch(result + i * stride, 1);
        __builtin_prefetch(result + i * stride + KERNEL_COLUMNS - 1, 1);
    }
    for (int64_t k = 0; k < depth; k++, left += across, right += KERNEL_COLUMNS) {
        const KERNEL_vector low = ((const KERNEL_vector *)right)[0], high = ((const KERNEL_vector *)right)[1];
        #pragma GCC unroll 8
        for (int i = 0; i < KERNEL_ROWS; i++) {
            sums[i][0] += left[i * down] * low;
            sums[i][1] += left[i * down] * high;
        }
    }
    #pragma GCC unroll 8
    for (int i = 0; i < KERNEL_ROWS; i++) {
        KERNEL_vector *row = (KERNEL_vector *)(result + i * stride);
        if (adds) sums[i][0] += row[0], sums[i][1] += row[1];
        row[0] = sums[i][0], row[1] = sums[i][1];
    }
}

// At most KERNEL_ROWS rows of the result. A tile that is ragged or strided goes by way of the stack.
static void KERNEL_strip(
    KERNEL_matrix left, const float *right, KERNEL_matrix result, int64_t height, int64_t width, int64_t depth, int adds
) {
    for (int64_t j = 0; j < width; j += KERNEL_COLUMNS, right += KERNEL_COLUMNS * depth) {
        if (left.across == 1 && j < KERNEL_ROWS * KERNEL_COLUMNS)  // With each tile, one row of the next strip.
            for (int64_t k = 0; k < depth; k += 16)
                __builtin_prefetch(KERNEL_from(left, KERNEL_ROWS + j / KERNEL_COLUMNS, k).data, 0, 2);
        if (height == KERNEL_ROWS && j + KERNEL_COLUMNS <= width && result.across == 1) {
            KERNEL_tile(left.data, left.down, left.across, right, depth, result.data + j, result.down, adds);
            continue;
        }
        _Alignas(64) float tile[KERNEL_ROWS][KERNEL_COLUMNS];
        KERNEL_tile(left.data, left.down, left.across, right, depth, tile[0], KERNEL_COLUMNS, 0);
        for (int64_t row = 0; row < height; row++) {
            float *target = KERNEL_from(result, row, j).data;
            if (result.across == 1 && j + KERNEL_COLUMNS <= width && !adds)
                __builtin_memcpy(target, tile[row], sizeof tile[row]);
            else
                for (int64_t i = 0; i < KERNEL_least(KERNEL_COLUMNS, width - j); i++, target += result.across)
                    *target = adds ? *target + tile[row][i] : tile[row][i];
        }
    }
}

static void KERNEL_multiply(
    KERNEL_matrix left, KERNEL_matrix right, KERNEL_matrix result, int64_t rows, int64_t columns, int64_t terms
) {
    _Alignas(64) float right_panels[KERNEL_DEPTH * KERNEL_WIDTH], left_panels[KERNEL_DEPTH * KERNEL_HEIGHT];
    for (int64_t j = 0; j < columns; j += KERNEL_WIDTH)
        for (int64_t k = 0; k < terms; k += KERNEL_DEPTH) {
            const int64_t width = KERNEL_least(KERNEL_WIDTH, columns - j), depth = KERNEL_least(KERNEL_DEPTH, terms - k);
            KERNEL_pack(right_panels, KERNEL_from(right, k, j), depth, width, KERNEL_COLUMNS);
            for (int64_t top = 0; top < rows; top += KERNEL_HEIGHT) {
                // Whole strips whose rows are contiguous are read where they lie.
                const int64_t height = KERNEL_least(KERNEL_HEIGHT, rows - top);
                const int64_t direct = left.across == 1 ? height - height % KERNEL_ROWS : 0;
                const KERNEL_matrix rest = {KERNEL_from(left, top + direct, k).data, left.across, left.down};
                if (direct < height) KERNEL_pack(left_panels, rest, depth, height - direct, KERNEL_ROWS);
                for (int64_t i = 0; i < height; i += KERNEL_ROWS) {
                    const KERNEL_matrix strip = i < direct ? KERNEL_from(left, top + i, k)
                                                           : (KERNEL_matrix){left_panels + (i - direct) * depth, 1, KERNEL_ROWS};
                    KERNEL_strip(strip, right_panels, KERNEL_from(result, top + i, j),
                                 KERNEL_least(KERNEL_ROWS, height - i), width, depth, k > 0);
                }
            }
        }
}

// The slots are the number of pieces, the pieces of each product, the rows, columns and terms, and then three strides
// for each of the left operand, the right operand and the result. Pieces divide the longer side of the result.
static void KERNEL_pieces(char *const *table, const int64_t *slots, int64_t start, int64_t stop) {
    const int64_t pieces = slots[1], rows = slots[2], columns = slots[3], terms = slots[4];
    const int64_t side = rows < columns ? columns : rows, unit = rows < columns ? KERNEL_COLUMNS : KERNEL_ROWS;
    const int64_t length = (side + pieces * unit - 1) / (pieces * unit) * unit;
    for (int64_t piece = start; piece < stop; piece++) {
        KERNEL_matrix matrices[3];
        for (int i = 0; i < 3; i++) {
            const int64_t *strides = slots + 5 + 3 * i;
            matrices[i] = (KERNEL_matrix){(float *)table[i] + piece / pieces * strides[0], strides[1], strides[2]};
        }
        const int64_t first = piece % pieces * length, count = KERNEL_least(length, side - first);
        if (count <= 0) continue;
        if (rows < columns)
            KERNEL_multiply(matrices[0], KERNEL_from(matrices[1], 0, first), KERNEL_from(matrices[2], 0, first), rows, count, terms);
        else
            KERNEL_multiply(KERNEL_from(matrices[0], first, 0), matrices[1], KERNEL_from(matrices[2], first, 0), count, columns, terms);
    }
}

void KERNEL(char *const *table, const int64_t *slots, int threads) { sw_run_rows(KERNEL_pieces, table, slots, threads); }
