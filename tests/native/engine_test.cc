// Runs every op of one back end on buffers that XLA would never hand over: misaligned, and with
// guard bytes around them. Steps must give the very bits of the functor run on one host element.
#include <deque>
#include <random>
#include <vector>

#include "check.h"
#include "registry.h"

#if JAX_MTA_GPU
#include "gpu/vendor.h"
#endif

using namespace mta;

namespace {

using Bytes = std::vector<char>;
constexpr size_t kGuard = 32;
std::mt19937 generator(0);

double read(const char* data, DType dtype) {
  uint64_t bits = 0;
  std::memcpy(&bits, data, byte_width(dtype));
  if (dtype == DType::kF64) return bit_cast<double>(bits);
  if (dtype == DType::kF32) return bit_cast<float>(static_cast<uint32_t>(bits));
  return dtype == DType::kBF16 ? SoftwareBF16::decode(bits) : SoftwareF16::decode(bits);
}

void write(char* data, DType dtype, double value) {
  uint64_t bits = bit_cast<uint64_t>(value);
  if (dtype == DType::kF32) bits = bit_cast<uint32_t>(static_cast<float>(value));
  if (dtype == DType::kBF16) bits = SoftwareBF16::encode(value);
  if (dtype == DType::kF16) bits = SoftwareF16::encode(value);
  std::memcpy(data, &bits, byte_width(dtype));
}

// Random values in the back end's memory, beside a host copy that the test edits into what it
// expects.
class Array {
 public:
  Array(DType dtype, size_t size, bool misaligned)
      : dtype_(dtype), start_(kGuard + (misaligned ? byte_width(dtype) : 0)) {
    host_.assign(start_ + size * byte_width(dtype) + kGuard, 0x7f);
    for (size_t i = 0; i < size; ++i) set(i, std::uniform_real_distribution(0.1, 2.0)(generator));
#if JAX_MTA_GPU
    CHECK(MTA_GPU(Malloc)(&memory_, host_.size()) == gpu::kSuccess);
#else
    memory_ = std::malloc(host_.size());
#endif
    copy(memory_, host_.data());
  }
  Array(const Array&) = delete;
  ~Array() {
#if JAX_MTA_GPU
    CHECK(MTA_GPU(Free)(memory_) == gpu::kSuccess);
#else
    std::free(memory_);
#endif
  }

  void* data() const { return static_cast<char*>(memory_) + start_; }
  double get(size_t i) const { return read(&host_[start_ + i * byte_width(dtype_)], dtype_); }
  void set(size_t i, double value) {
    write(&host_[start_ + i * byte_width(dtype_)], dtype_, value);
  }

  // Takes over the values that the back end wrote, but not the guards.
  void fetch() {
    const Bytes actual = actual_bytes();
    std::copy(actual.begin() + start_, actual.end() - kGuard, host_.begin() + start_);
  }
  bool is_as_expected() const { return actual_bytes() == host_; }

 private:
  Bytes actual_bytes() const {
    Bytes actual(host_.size());
    copy(actual.data(), memory_);
    return actual;
  }

  void copy(void* to, const void* from) const {
#if JAX_MTA_GPU
    CHECK(MTA_GPU(Memcpy)(to, from, host_.size(), MTA_GPU(MemcpyDefault)) == gpu::kSuccess);
#else
    std::memcpy(to, from, host_.size());
#endif
  }

  DType dtype_;
  size_t start_;
  Bytes host_;
  void* memory_;
};

template <class T>
constexpr DType kMath = sizeof(T) == 8 ? DType::kF64 : DType::kF32;

// A quarter of the leaves are all of the math type, and a quarter all of half types.
template <class T>
DType draw_dtype(size_t leaf) {
  if (leaf % 4 == 0) return kMath<T>;
  return static_cast<DType>(leaf % 4 == 1 ? 1 + generator() % 2
                                          : generator() % (sizeof(T) == 8 ? 4 : 3));
}

size_t draw_size(int chunk) {
  const int sizes[] = {0, 1, 3, 5, 8, 255, 264, 1001, chunk - 1, chunk, chunk + 1, 2 * chunk + 777};
  return sizes[generator() % std::size(sizes)];
}

// A donated step has all its arrays but the gradient in place, which gives its table fewer columns.
template <class Op, class T>
void test_step(const OpEntry& op, size_t leaves, bool donated) {
  constexpr int kArrays = kArraysOf<Op>;
  std::deque<Array> arrays;
  const Array& scalar_array = arrays.emplace_back(kMath<T>, op.spec.scalars, false);
  typename Op::template Scalars<T> scalars;
  for (int i = 0; i < op.spec.scalars; ++i) {
    write(reinterpret_cast<char*>(&scalars) + i * sizeof(T), kMath<T>, scalar_array.get(i));
  }

  Call call{{}, kMath<T>, scalar_array.data()};
  for (size_t index = 0; index < leaves; ++index) {
    Leaf& leaf = call.leaves.emplace_back();
    leaf.size = draw_size(op.spec.chunk);
    leaf.codes.add_flags(generator() % 4);
    const int misaligned_slot = generator() % (4 * kArrays);
    Array* slots[2 * kArrays];
    for (int slot = 0; slot < 2 * kArrays; ++slot) {
      const bool in_place = slot % 2 && (donated || generator() % 2);
      const DType dtype = in_place ? leaf.codes.dtype(slot - 1) : draw_dtype<T>(index);
      slots[slot] = in_place ? slots[slot - 1]
                             : &arrays.emplace_back(dtype, leaf.size, slot == misaligned_slot);
      leaf.codes.set_dtype(slot, dtype);
      const bool unwanted = donated ? slot == output_slot(kGrad) : slot % 2 && generator() % 5 == 0;
      leaf.data[slot] = unwanted ? nullptr : slots[slot]->data();
    }
    for (size_t i = 0; i < leaf.size; ++i) {
      T tile[kArrays][1];
      for (int a = 0; a < kArrays; ++a) tile[a][0] = slots[input_slot(a)]->get(i);
      step_tile<Op, SoftwareBF16, SoftwareF16>(scalars, leaf.codes.flags(),
                                               leaf.codes.dtype(output_slot(kGrad)), tile);
      for (int a = 0; a < kArrays; ++a) {
        if (leaf.data[output_slot(a)]) slots[output_slot(a)]->set(i, tile[a][0]);
      }
    }
  }
  CHECK(run(op, call, {}).empty());
  for (const Array& array : arrays) CHECK(array.is_as_expected());
}

template <class Op, class T>
void test_reduction(const OpEntry& op, size_t leaves) {
  std::deque<Array> arrays;
  Call call{{}, kMath<T>};
  double expected = 0;
  uint64_t blocks = 0;
  for (size_t index = 0; index < leaves; ++index) {
    Leaf& leaf = call.leaves.emplace_back();
    leaf.size = draw_size(op.spec.chunk);
    leaf.codes.set_dtype(0, draw_dtype<T>(index));
    const Array& array = arrays.emplace_back(leaf.codes.dtype(0), leaf.size, generator() % 3 == 0);
    leaf.data[0] = array.data();
    for (size_t i = 0; i < leaf.size; ++i) expected += Op::term(array.get(i));
    blocks += blocks_for(leaf.size, op.spec.chunk);
  }
  Array& partials = arrays.emplace_back(kMath<T>, blocks, false);
  Array& total = arrays.emplace_back(kMath<T>, 1, false);
  call.partials = partials.data();
  call.total = total.data();
  CHECK(run(op, call, {}).empty());
  partials.fetch();
  total.fetch();
  CHECK(std::abs(total.get(0) - expected) <= expected * (sizeof(T) == 8 ? 1e-12 : 3e-7));
  for (const Array& array : arrays) CHECK(array.is_as_expected());
}

template <class Op>
void test_op(const OpEntry& op) {
  for (ArgMode mode : {ArgMode::kAuto, ArgMode::k4K}) {
    arg_mode = mode;
    if constexpr (Op::kKind == Kind::kStep) {
      for (bool donated : {false, true}) {
        test_step<Op, float>(op, 200, donated);
        test_step<Op, double>(op, 100, donated);
      }
    } else {
      for (size_t leaves : {0, 3, 250}) {
        test_reduction<Op, float>(op, leaves);
        test_reduction<Op, double>(op, leaves);
      }
    }
  }
}

}  // namespace

int main() {
  size_t index = 0;
#define TEST_OP(Functor) test_op<ops::Functor>(registry()[index++]);
  JAX_MTA_FOR_EACH_FUNCTOR(TEST_OP)
  CHECK(counters.small_launches > 0);
  const bool has_large = choose_arg_size(describe_device(0).facts, {}).bytes == kLargeArgBytes;
  CHECK((counters.large_launches > 0) == has_large);
  std::printf("%ld checks passed\n", checks_passed);
}
