// The reference, in float64. reference.py fills in these structures.

// Each element lies from `low` to `high`, which may be one address. NaN in `low` says that it may be NaN,
// and in `high` that it must be.
struct Matrix {
  void *low, *high;
  Type type;
  i64 batch_stride, row_stride, column_stride;

  __device__ i64 at(i64 product, i64 row, i64 column) const {
    return product * batch_stride + row * row_stride + column * column_stride;
  }
};

// Some whole products of a batch, or some rows of one.
struct Band {
  i64 first_product, products, first_row, rows, columns;
};

enum class Part : i64 { middle, square, magnitude, radius };

// Some rows of a band that share a product, and fit in one tile.
struct Strip {
  i64 product, top, end;
};

struct Multiplication {
  Matrix a, b;
  Part a_part, b_part;
  Band band;
  i64 k;
  double* sums;         // of the band, dense
  const Strip* strips;  // with experts, one for each row of tiles
};

#ifdef __CUDA_ARCH__
// A warp adds a product of 16 × 4 by 4 × 8. Lane 4g + t gives A[g, t], A[g + 8, t] and B[t, g], and holds
// columns 2t and 2t + 1 of rows g and g + 8.
__device__ void mma(double (&sums)[4], double upper, double lower, double b) {
#if __CUDA_ARCH__ >= 900
  asm volatile("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : "+d"(sums[0]), "+d"(sums[1]), "+d"(sums[2]), "+d"(sums[3])
               : "d"(upper), "d"(lower), "d"(b));
#else
  for (int half = 0; half < 2; ++half)
    asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+d"(sums[2 * half]), "+d"(sums[2 * half + 1])
                 : "d"(half ? lower : upper), "d"(b));
#endif
}
#endif

constexpr int kRows = 64, kColumns = 128, kDepth = 16, kPitch = kDepth + 4;  // the padding avoids bank conflicts

#define UNROLLED(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)

// Inlined for every element, the cases of all types would take many seconds to compile.
__device__ __noinline__ double decoded_by_a_call(unsigned bits, Type type) { return decoded(bits, type); }

// The rows of A or the columns of B that one block multiplies. Distances are in bytes.
struct alignas(16) Panel {
  const char* corner;
  i64 to_high, line_step, depth_step;
  Type type;
  Part part;
  int width, lines;

  // Neighbouring threads read neighbouring elements.
  __device__ int own_line() const { return depth_step > line_step ? threadIdx.x % 16 : threadIdx.x / 16; }
  __device__ int own_depth() const { return depth_step > line_step ? threadIdx.x / 16 : threadIdx.x % 16; }
};

__device__ Panel panel_of(const Matrix& matrix, Part part, i64 corner, i64 line_stride, i64 depth_stride, i64 lines) {
  int width = format_of(matrix.type).bits / 8;
  const char *low = (const char*)matrix.low, *high = (const char*)matrix.high;
  return {low + corner * width, high - low, line_stride * width, depth_stride * width, matrix.type, part, width,
          (int)(lines < kColumns ? lines : kColumns)};
}

// One element from every 16th line of a panel, which a thread brings to shared memory. All its loads start at once.
template <int kCount>
struct Elements {
  unsigned lows[kCount] = {}, highs[kCount] = {};

  __device__ Elements(const Panel& panel, unsigned first, unsigned k) {
    int line = panel.own_line(), depth = panel.own_depth();
    if (first + depth >= k) return;
    const char* starts[kCount];  // Lines past the end repeat the last, and their sums are dropped.
    UNROLLED(i, kCount) {
      unsigned own = line + 16 * i < panel.lines - 1 ? line + 16 * i : panel.lines - 1;
      starts[i] = panel.corner + (first + depth) * panel.depth_step + own * panel.line_step;
    }
    auto fetch = [&](int bits) {
      UNROLLED(i, kCount) lows[i] = load_bits(starts[i], 0, bits);
      if (panel.to_high) UNROLLED(i, kCount) highs[i] = load_bits(starts[i] + panel.to_high, 0, bits);
    };
    panel.width == 2 ? fetch(16) : panel.width == 1 ? fetch(8) : fetch(32);
  }

  template <class Decoder>
  __device__ void put(const Panel& panel, double (*tile)[kPitch], Decoder decode) const {
    const Part part = panel.part;
    double values[kCount];
    UNROLLED(i, kCount) values[i] = decode(lows[i]);
    if (panel.to_high) UNROLLED(i, kCount) {
      double low = values[i], high = decode(highs[i]);
      values[i] = part != Part::radius ? (low + high) / 2 : low == high || isnan(high) ? 0 : (high - low) / 2;
    }
    if (part == Part::square) UNROLLED(i, kCount) values[i] *= values[i];
    if (part == Part::magnitude) UNROLLED(i, kCount) values[i] = fabs(values[i]);
    UNROLLED(i, kCount) tile[panel.own_line() + 16 * i][panel.own_depth()] = values[i];
  }

  __device__ void put(const Panel& panel, double (*tile)[kPitch]) const {
    const Type type = panel.type;
    if (type == Type::bfloat16) return put(panel, tile, [](unsigned bits) { return decoded(bits, Type::bfloat16); });
    if (type == Type::float16) return put(panel, tile, [](unsigned bits) { return decoded(bits, Type::float16); });
    put(panel, tile, [=](unsigned bits) { return decoded_by_a_call(bits, type); });
  }
};

// A block of 256 threads sums a tile of `kRows` by `kColumns`, and each warp 32 × 32 of it.
extern "C" __global__ void __launch_bounds__(256, 2) multiply(const Multiplication* job) {
  __shared__ double a_tile[kRows][kPitch], b_tile[kColumns][kPitch], *corner;
  __shared__ Panel a, b;  // since the sums leave too few registers
  if (threadIdx.x == 0) {
    const Band band = job->band;
    i64 across = (band.columns + kColumns - 1) / kColumns, down = (band.rows + kRows - 1) / kRows;
    i64 left = blockIdx.x % across * kColumns, top = blockIdx.x / across % down * kRows, slab = blockIdx.x / across / down;
    const Strip strip = job->strips ? job->strips[blockIdx.x / across] : Strip{band.first_product + slab, top, band.rows};
    i64 in_a = job->a.at(strip.product, band.first_row + strip.top, 0), in_b = job->b.at(strip.product, 0, left);
    a = panel_of(job->a, job->a_part, in_a, job->a.row_stride, job->a.column_stride, strip.end - strip.top);
    b = panel_of(job->b, job->b_part, in_b, job->b.column_stride, job->b.row_stride, band.columns - left);
    corner = job->sums + ((job->strips ? 0 : slab * band.rows) + strip.top) * band.columns + left;
  }
  __syncthreads();
  int y = threadIdx.x / 128 * 32, x = threadIdx.x / 32 % 4 * 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  double sums[2][4][4] = {};
  unsigned k = job->k;
  Elements<kRows / 16> of_a(a, 0, k);
  Elements<kColumns / 16> of_b(b, 0, k);
  for (unsigned first = 0; first < k; first += kDepth) {
    of_a.put(a, a_tile), of_b.put(b, b_tile);
    __syncthreads();
    of_a = {a, first + kDepth, k}, of_b = {b, first + kDepth, k};  // They arrive during the products.
    if (y < a.lines && x < b.lines) UNROLLED(step, kDepth / 4) UNROLLED(i, 2) UNROLLED(j, 4) {
      int row = y + 16 * i + g, depth = 4 * step + t;
      mma(sums[i][j], a_tile[row][depth], a_tile[row + 8][depth], b_tile[x + 8 * j + g][depth]);
    }
    __syncthreads();
  }
  i64 columns = job->band.columns;
  UNROLLED(i, 2) UNROLLED(j, 4) UNROLLED(at, 4) {
    int row = y + 16 * i + 8 * (at / 2) + g, column = x + 8 * j + 2 * t + at % 2;
    if (row < a.lines && column < b.lines) corner[row * columns + column] = sums[i][j][at];
  }
}

__device__ double float4_value(int field) {
  int exponent = field >> 1 & 3, fraction = field & 1;
  double size = exponent ? (2 + fraction) * power_of_two(exponent - 2) : fraction / 2.0;
  return field & 8 ? -size : size;
}

// Packed weights [n, k] as elements of `type`. Without zero points, `zeros` is null.
extern "C" __global__ void dequantise(void* weights, Type type, const unsigned char* packed, i64 bits, i64 offset,
                                      i64 is_float4, const void* scales, const void* zeros, i64 pitch, i64 group,
                                      i64 n, i64 k) {
  FOR_EACH(index, n * k) {
    i64 pairs = 16 / bits, place = index % (8 * pairs), entry = index % k / group * pitch + index / k;
    i64 bit = (index - place + place % 8 * pairs + place / 8) * bits;
    int field = packed[bit / 8] >> bit % 8 & ((1 << bits) - 1);
    double q = is_float4 ? float4_value(field) : field - offset;
    store(weights, index, type, (q - (zeros ? load(zeros, entry, type) : 0)) * load(scales, entry, type));
  }
}

// A dense matrix times its scales. There is one for each block of `block_rows` by `block_columns`.
extern "C" __global__ void scale_blocks(float* scaled, const void* values, Type type, const float* scales,
                                        i64 row_stride, i64 column_stride, i64 block_rows, i64 block_columns,
                                        i64 rows, i64 columns) {
  FOR_EACH(index, rows * columns) {
    i64 block = index / columns / block_rows * row_stride + index % columns / block_columns * column_stride;
    scaled[index] = load(values, index, type) * scales[block];
  }
}

// The least that x can come to as a float8 times its scale, for a scale within these ends.
__device__ double least_quantised(double x, double least_scale, double most_scale) {
  double q = rounded((float)(x / (x < 0 ? least_scale : most_scale)), Type::float8_e4m3fn);
  return q * (x < 0 ? most_scale : least_scale);
}

// Rounds each run of `length` intervals to float8, as workload/scaling.py says, and multiplies them by its scale again.
extern "C" __global__ void quantise(float* new_lows, float* new_highs, const void* lows, const void* highs, Type type,
                                    double least_magnitude, i64 length, i64 runs) {
  FOR_EACH(run, runs) {
    double least = (float)least_magnitude, most = least, largest = format_of(Type::float8_e4m3fn).largest;
    for (i64 index = run * length; index < (run + 1) * length; ++index) {
      double low = load(lows, index, type), high = load(highs, index, type);
      least = fmax(least, fmax(low, -high));
      most = fmax(most, fmax(-low, high));
    }
    double least_scale = (float)(least / largest), most_scale = (float)(most / largest);
    for (i64 index = run * length; index < (run + 1) * length; ++index) {
      new_lows[index] = least_quantised(load(lows, index, type), least_scale, most_scale);
      new_highs[index] = -least_quantised(-load(highs, index, type), least_scale, most_scale);
    }
  }
}

// The least mean of the squares in each row of a dense matrix of intervals, and then the most.
extern "C" __global__ void mean_squares(float* means, const float* lows, const float* highs, i64 rows, i64 columns) {
  FOR_EACH(row, rows) {
    double least = 0, most = 0;
    for (i64 index = row * columns; index < (row + 1) * columns; ++index) {
      double low = lows[index], high = highs[index];
      double nearest = low <= 0 && high >= 0 ? 0 : high < 0 && low < 0 ? high : low, furthest = -low > high ? low : high;
      least += nearest * nearest;
      most += furthest * furthest;
    }
    means[row] = least / columns;
    means[rows + row] = most / columns;
  }
}

// The sums of a band: of the products, of their squares, and of what uncertain operands leave open.
// The last two may be null. The rest is a `Tolerance` of tolerance.py.
struct Sums {
  const double *products, *squares, *slack;
  i64 columns;
  double relative, absolute, spread, largest;
};

__device__ Interval sum_at(const Sums& sums, i64 index, Type type) {
  double sum = sums.products[index];
  if (type == Type::int32) return wrapped(point(sum), type);
  double deviation = sums.squares ? sqrt(sums.squares[index]) : 0, slack = sums.slack ? sums.slack[index] : 0;
  if (isnan(sum) && slack == 0) return point(sum);
  if (!isfinite(slack)) return anything();
  if (!isfinite(sum)) return point(sum);
  double error = sums.relative * (fabs(sum) + slack) + sums.spread * deviation + sums.absolute + slack;
  if (fabs(sum) + error + 4 * deviation > sums.largest) return anything();
  return {__double2float_ru(sum - error), __double2float_rd(sum + error), false};
}

struct Step {
  Op op;
  Type type;
  i64 arguments[3];  // earlier steps, or −1
  Bound bound;
  double constant;
  Matrix tensor;  // that `read` takes its element from,
  i64 stride, shift;  // at the result's column times `stride` plus `shift`, as does `x`
};

struct Evaluation {
  Band band;
  Sums sums;
  Matrix target;
  Type rounding;
  const Step* steps;
  i64 step_count;
  Interval* values;    // for each step and each thread
  const int* experts;  // of each row, or null
};

__device__ Interval element_of(const Matrix& matrix, i64 index) {
  double low = load(matrix.low, index, matrix.type);
  double high = matrix.high == matrix.low ? low : load(matrix.high, index, matrix.type);
  return isnan(low) && !isnan(high) ? anything() : point(low).with(high);
}

// An integer may pass through float32 on its way to a narrower float, or not.
__device__ void store_rounded(Interval x, Type rounding, const Matrix& target, i64 index) {
  Interval y = x.nan ? point(rounded(not_a_number(), rounding)) : no_number(false);
  if (x.has_numbers()) y = y.with(rounded(x.low, rounding)).with(rounded(x.high, rounding));
  if (x.has_numbers() && format_of(rounding).fraction_bits)
    y = y.with(rounded((float)x.low, rounding)).with(rounded((float)x.high, rounding));
  store(target.low, index, target.type, y.nan ? not_a_number() : y.low);
  store(target.high, index, target.type, y.has_numbers() ? y.high : not_a_number());
}

extern "C" __global__ void __launch_bounds__(256) evaluate(const Evaluation* job) {
  const Band band = job->band;
  i64 threads = (i64)gridDim.x * blockDim.x;
  Interval* values = job->values + blockIdx.x * (i64)blockDim.x + threadIdx.x;
  auto value_of = [&](i64 step) { return step < 0 ? point(1) : values[step * threads]; };
  FOR_EACH(index, band.products * band.rows * band.columns) {
    i64 line = index / band.columns, column = index % band.columns;
    i64 row = band.first_row + line % band.rows;
    i64 product = job->experts ? job->experts[row] : band.first_product + line / band.rows;
    for (i64 at = 0; at < job->step_count; ++at) {
      const Step& step = job->steps[at];
      const i64* arguments = step.arguments;
      Interval value = point(step.constant);
      i64 source = column * step.stride + step.shift;
      if (step.op == Op::x) value = sum_at(job->sums, line * job->sums.columns + source, step.type);
      if (step.op == Op::read) value = element_of(step.tensor, step.tensor.at(product, row, source));
      if (arguments[0] >= 0)
        value = operate(step.op, step.type, step.bound, value_of(arguments[0]), value_of(arguments[1]), value_of(arguments[2]));
      else if (step.type == Type::float32)
        value = widened(value, step.bound, value);
      values[at * threads] = value;
    }
    store_rounded(value_of(job->step_count - 1), job->rounding, job->target, job->target.at(product, row, column));
  }
}
