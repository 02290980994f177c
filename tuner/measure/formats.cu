// Elements of every type as float64, and back. `Type` comes from harness.py.

typedef long long i64;
typedef unsigned long long u64;

#define FOR_EACH(index, count) \
  for (i64 index = blockIdx.x * (i64)blockDim.x + threadIdx.x; index < (count); index += (i64)gridDim.x * blockDim.x)

__device__ double infinity() { return __uint_as_float(0x7F800000); }
__device__ double not_a_number() { return __uint_as_float(0x7FFFFFFF); }
__device__ double power_of_two(int exponent) { return __longlong_as_double((i64)(1023 + exponent) << 52); }

struct Format {
  int bits, fraction_bits, bias;  // an integer has no fraction bits
  double least, largest;
};

__device__ Format format_of(Type type) {
  switch (type) {
    case Type::float16: return {16, 10, 15, -65504, 65504};
    case Type::bfloat16: return {16, 7, 127, -0x1.FEp127, 0x1.FEp127};
    case Type::float32: return {32, 23, 127, -0x1.FFFFFEp127, 0x1.FFFFFEp127};
    case Type::tf32: return {32, 10, 127, -0x1.FFCp127, 0x1.FFCp127};
    case Type::float8_e4m3fn: return {8, 3, 7, -448, 448};
    case Type::float8_e5m2: return {8, 2, 15, -57344, 57344};
    case Type::int8: return {8, 0, 0, -128, 127};
    case Type::uint8: return {8, 0, 0, 0, 255};
    default: return {32, 0, 0, -2147483648.0, 2147483647.0};
  }
}

// To nearest even. Integers and float8 saturate, and NaN as an integer is 0.
__device__ double rounded(double value, Type type) {
  Format format = format_of(type);
  if (isnan(value)) return format.fraction_bits ? value : 0;
  if (!format.fraction_bits || format.bits == 8) value = fmin(fmax(value, format.least), format.largest);
  if (!format.fraction_bits) return rint(value);
  int exponent = (int)(__double_as_longlong(value) >> 52 & 0x7FF) - 1023;
  if (exponent > 127) return value * infinity();
  int last_place = (exponent > 1 - format.bias ? exponent : 1 - format.bias) - format.fraction_bits;
  value = rint(value * power_of_two(-last_place)) * power_of_two(last_place);
  return fabs(value) > format.largest ? value * infinity() : value;
}

__device__ unsigned load_bits(const void* data, i64 index, int bits) {
  if (bits == 8) return ((const unsigned char*)data)[index];
  return bits == 16 ? ((const unsigned short*)data)[index] : ((const unsigned*)data)[index];
}

// A narrow float is a float32 with its fields moved up, and another bias. A tf32 is rounded as it is read.
__device__ double decoded(unsigned bits, Type type) {
  if (type == Type::bfloat16) return __uint_as_float(bits << 16);
  Format format = format_of(type);
  unsigned sign = 1u << (format.bits - 1);
  if (!format.fraction_bits) return format.least < 0 ? (double)((i64)(bits ^ sign) - sign) : (double)bits;
  if (type == Type::float32) return __uint_as_float(bits);
  if (type == Type::tf32) return rounded(__uint_as_float(bits), type);
  unsigned fields = (bits & ~sign) << (23 - format.fraction_bits);
  double size = __uint_as_float(fields) * power_of_two(127 - format.bias);
  if (size > format.largest) size = fields & 0x7FFFFF ? not_a_number() : infinity();
  return bits & sign ? -size : size;
}

__device__ double load(const void* data, i64 index, Type type) {
  return decoded(load_bits(data, index, format_of(type).bits), type);
}

__device__ unsigned bits_of(double value, Type type) {
  if (type == Type::float32) return __float_as_uint((float)value);
  if (type == Type::tf32) {  // all of float32's bits, but never a tie, since those may go either way
    unsigned bits = __float_as_uint((float)value);
    return bits | ((bits & 0x1FFF) == 0x1000);
  }
  Format format = format_of(type);
  value = rounded(value, type);
  if (!format.fraction_bits) return (unsigned)(i64)value;
  unsigned sign = 1u << (format.bits - 1);
  if (isnan(value)) return sign - 1;
  unsigned fields = __float_as_uint((float)(fabs(value) * power_of_two(format.bias - 127)));
  return (fields >> (23 - format.fraction_bits) & (sign - 1)) | (__double_as_longlong(value) < 0 ? sign : 0);
}

__device__ void store(void* data, i64 index, Type type, double value) {
  unsigned bits = bits_of(value, type);
  switch (format_of(type).bits) {
    case 8: ((unsigned char*)data)[index] = bits; break;
    case 16: ((unsigned short*)data)[index] = bits; break;
    default: ((unsigned*)data)[index] = bits;
  }
}
