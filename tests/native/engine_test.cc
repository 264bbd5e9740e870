// Runs every op of one back end on buffers that XLA would never hand over: misaligned, and with
// guard bytes around them. Elementwise ops must give the very bits of the functor on one host
// element.
#include <cstring>
#include <deque>
#include <optional>
#include <random>
#include <vector>

#include "check.h"
#include "registry.h"

#if JAX_MTA_GPU
#include "gpu/runtime.h"
#endif

using namespace mta;

namespace {

using Bytes = std::vector<char>;
constexpr size_t kGuard = 32;
std::mt19937 generator(0);
size_t many_rows = kMaxRowsPerLaunch + 2;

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
    upload();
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

  void upload() { copy(memory_, host_.data()); }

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

// Gives the call somewhere to put its sums, of each leaf or of all, and checks them after it ran.
template <class T>
class SumCheck {
 public:
  SumCheck(const OpSpec& op, Call& call, bool per_leaf) : op_(op), per_leaf_(per_leaf) {
    uint32_t blocks = 0;
    for (const Leaf& leaf : call.leaves) {
      const uint32_t own = blocks_for(leaf.size, op.chunk);
      if (per_leaf) call.segments.push_back({nullptr, blocks, own, uint32_t(kMath<T>)});
      blocks += own;
    }
    if (!per_leaf) call.segments.push_back({nullptr, 0, blocks, uint32_t(kMath<T>)});
    per_row_ = call.segments.size() * op.sums;
    expected_.assign(call.rows * per_row_, neutral<double>(op.fold));
    partials_.emplace(kMath<T>, call.rows * blocks * op.sums, false);
    results_.emplace(kMath<T>, expected_.size(), false);
    for (size_t i = 0; i < call.segments.size(); ++i) {
      call.segments[i].result = static_cast<T*>(results_->data()) + i * op.sums;
    }
    const auto sums = static_cast<uint8_t>(op.sums);
    call.totals = {partials_->data(), blocks, per_row_, sums, sums, op.fold};
  }

  void expect(size_t row, size_t leaf, int sum, double term) {
    double& total = expected_[row * per_row_ + (per_leaf_ ? leaf : 0) * op_.sums + sum];
    total = combine(op_.fold, total, term);
  }

  void verify() {
    partials_->fetch();
    results_->fetch();
    CHECK(partials_->is_as_expected() && results_->is_as_expected());
    for (size_t i = 0; i < expected_.size(); ++i) {
      const double tolerance = std::abs(expected_[i]) * (sizeof(T) == 8 ? 1e-12 : 1e-6);
      const double actual = results_->get(i);
      CHECK(actual == expected_[i] || std::abs(actual - expected_[i]) <= tolerance);
    }
  }

 private:
  const OpSpec& op_;
  const bool per_leaf_;
  uint32_t per_row_;
  std::vector<double> expected_;
  std::optional<Array> partials_, results_;
};

// Flags under which the host and a device round alike, and these positive inputs give no NaN.
uint32_t draw_flags(const std::string& op) {
  const uint32_t exact_functions[] = {0, 4, 11, 12, 18, 19, 20, 22, 25, 28};
  if (op == "functions") return exact_functions[generator() % 10] | (generator() & 32);
  if (op == "arithmetic") return generator() % 11 | (generator() & 48);
  return generator() & 35;
}

// The number of the scalar that skips an op, or -1.
int skip_scalar(const std::string& op) {
  if (op == "arithmetic" || op == "functions") return -1;
  return op == "clear" ? 0 : op == "pack" ? 2 : 1;
}

bool is_in_place(const Leaf& leaf, int arrays) {
  for (int a = 0; a < arrays; ++a) {
    const void* output = leaf.data[output_slot(a)];
    if (output && output != leaf.data[input_slot(a)]) return false;
  }
  return true;
}

// A donated call has all its arrays but the first in place, which gives its table fewer columns.
// With `usual`, the leaves are those that have loops of their own on the host.
struct LeafCodes {
  const Leaf& leaf;

  MTA_INLINE DType dtype(int slot) const { return leaf.dtypes[slot]; }
  MTA_INLINE uint32_t flags() const { return leaf.flags; }
};

template <class Op, class T>
void test_elementwise(const OpEntry& op, size_t leaves, size_t rows, int around, bool donated,
                      bool usual = false) {
  using Scalars = typename Op::template Scalars<T>;
  constexpr int kSets = 3, kSlots = 2 * Op::kArrays;
  std::vector<Scalars> scalars(rows * kSets);
  std::deque<Array> arrays;
  Array& scalar_array = arrays.emplace_back(kMath<T>, scalars.size() * op.spec.scalars, false);
  for (size_t i = 0; i < scalars.size() * op.spec.scalars; ++i) {
    // Only one set of scalars in four skips.
    if (int(i % op.spec.scalars) == skip_scalar(op.spec.name) && i / op.spec.scalars % 4 != 2) {
      scalar_array.set(i, 0);
    }
    write(reinterpret_cast<char*>(scalars.data()) + i * sizeof(T), kMath<T>, scalar_array.get(i));
  }
  scalar_array.upload();

  Call call{{}, kMath<T>, scalar_array.data(), rows, kSets};
  std::vector<std::array<Array*, kSlots>> slots_of(leaves);
  for (size_t index = 0; index < leaves; ++index) {
    Leaf& leaf = call.leaves.emplace_back();
    leaf.size = draw_size(around);
    leaf.scalar_set = generator() % kSets;
    leaf.flags = draw_flags(op.spec.name);
    uint32_t usual_slots = 0;
    if constexpr (Op::kUsualCount > 0) {
      const Usual kind = Op::usual(index / 2 % Op::kUsualCount);
      if (usual) usual_slots = kind.slots, leaf.flags = kind.flags;
    }
    const int misaligned_slot = generator() % (2 * kSlots);
    auto& slots = slots_of[index];
    for (int slot = 0; slot < kSlots; ++slot) {
      const bool in_place = slot % 2 && (donated || generator() % 2);
      DType dtype = in_place ? leaf.dtypes[slot - 1] : draw_dtype<T>(index);
      if (usual) dtype = index % 2 ? DType::kBF16 : DType::kF32;
      const bool misaligned = slot == misaligned_slot;
      slots[slot] =
          in_place ? slots[slot - 1] : &arrays.emplace_back(dtype, rows * leaf.size, misaligned);
      leaf.dtypes[slot] = dtype;
      const bool dropped = donated ? slot == 1 && Op::kWrittenArrays > 1 : generator() % 5 == 0;
      const bool unwanted = slot % 2 && (dropped || !(Op::kWrittenArrays >> slot / 2 & 1));
      const bool present = usual ? usual_slots >> slot & 1 : !unwanted;
      leaf.data[slot] = present ? slots[slot]->data() : nullptr;
    }
    if (Op::kMaySkip && index % 3 != 1 && is_in_place(leaf, Op::kArrays)) leaf.flags |= kInPlace;
  }

  std::optional<SumCheck<T>> sums;
  if (Op::kSums) sums.emplace(op.spec, call, /*per_leaf=*/true);
  for (size_t index = 0; index < leaves; ++index) {
    const Leaf& leaf = call.leaves[index];
    const uint32_t flags = leaf.flags;
    for (size_t i = 0; i < rows * leaf.size; ++i) {
      const size_t row = i / leaf.size;
      const Scalars& own = scalars[row * kSets + leaf.scalar_set];
      if (Op::kMaySkip && flags & kInPlace && Op::skips(own)) continue;
      T tile[Op::kArrays + Op::kSums][1];
      for (int a = 0; a < Op::kArrays; ++a) {
        const bool is_read = Op::reads_inputs(flags) && leaf.data[input_slot(a)];
        tile[a][0] = is_read ? slots_of[index][input_slot(a)]->get(i) : 0;
      }
      Op::template apply<SoftwareBF16, SoftwareF16>(own, LeafCodes{leaf}, tile);
      for (int a = 0; a < Op::kArrays; ++a) {
        if (leaf.data[output_slot(a)]) slots_of[index][output_slot(a)]->set(i, tile[a][0]);
      }
      for (int s = 0; s < Op::kSums; ++s) sums->expect(row, index, s, tile[Op::kArrays + s][0]);
    }
  }
  CHECK(run(op, call, {}).empty());
  if (sums) sums->verify();
  for (const Array& array : arrays) CHECK(array.is_as_expected());
}

template <class Op, class T>
void test_reduction(const OpEntry& op, size_t leaves, size_t rows, int around, bool per_leaf) {
  std::deque<Array> arrays;
  Call call{{}, kMath<T>, nullptr, rows};
  for (size_t index = 0; index < leaves; ++index) {
    Leaf& leaf = call.leaves.emplace_back();
    leaf.size = rows > kMaxRowsPerLaunch ? 3 : draw_size(around);
    leaf.dtypes[0] = draw_dtype<T>(index);
    leaf.flags = generator() % 2;
    Array& array = arrays.emplace_back(leaf.dtypes[0], rows * leaf.size, generator() % 3 == 0);
    // All negative, so that a zero that was never loaded would show in a maximum.
    for (size_t i = 0; i < rows * leaf.size; ++i) array.set(i, -array.get(i));
    array.upload();
    leaf.data[0] = array.data();
  }
  SumCheck<T> sums(op.spec, call, per_leaf);
  for (size_t index = 0; index < leaves; ++index) {
    const Leaf& leaf = call.leaves[index];
    for (size_t i = 0; i < rows * leaf.size; ++i) {
      for (int s = 0; s < Op::kSums; ++s) {
        const T value = arrays[index].get(i);
        sums.expect(i / leaf.size, index, s, Op::term(s, leaf.flags, value));
      }
    }
  }
  CHECK(run(op, call, {}).empty());
  sums.verify();
  for (const Array& array : arrays) CHECK(array.is_as_expected());
}

template <class Op, class T>
void test_math_type(const OpEntry& op) {
  // On a GPU, the size that the leaves lie around decides how wide the blocks are.
  const int chunk = op.spec.chunk;
  for (bool either : {false, true}) {
    if constexpr (Op::kKind == Kind::kElementwise) {
      test_elementwise<Op, T>(op, 220, 1, either ? chunk : 3 * chunk, either);
      for (int around : {chunk / 4, 4 * chunk}) test_elementwise<Op, T>(op, 20, 5, around, either);
      // Only the host has longer blocks for large leaves.
      if (!JAX_MTA_GPU && either) test_elementwise<Op, T>(op, 12, 1, 16 * chunk, either);
      if (Op::kUsualCount > 0) test_elementwise<Op, T>(op, 96, 2, chunk, either, /*usual=*/true);
    } else {
      for (size_t leaves : {0, 3, 300}) test_reduction<Op, T>(op, leaves, 1, chunk, either);
      // More totals than 32KB hold, and then more partial sums than one warp takes.
      test_reduction<Op, T>(op, 2100, 1, 64, either);
      test_reduction<Op, T>(op, 12, 1, 40 * chunk, either);
      for (int part : {1, 8, 16}) test_reduction<Op, T>(op, 30, 5, chunk / part, either);
      test_reduction<Op, T>(op, 2, many_rows, chunk, either);
    }
  }
}

template <class Op>
void test_op(const OpEntry& op) {
  for (ArgMode mode : {ArgMode::kAuto, ArgMode::k4K}) {
    arg_mode = mode;
    test_math_type<Op, float>(op);
    test_math_type<Op, double>(op);
  }
}

}  // namespace

int main(int count, char** arguments) {
  // A race check takes many minutes over a full grid of rows.
  if (count > 1 && std::string(arguments[1]) == "--few-rows") many_rows = 7;
  size_t index = 0;
#define TEST_OP(Functor) test_op<ops::Functor>(registry()[index++]);
  JAX_MTA_FOR_EACH_FUNCTOR(TEST_OP)
  CHECK(counters.small_launches > 0);
  const bool has_large = choose_arg_size(describe_device(0).facts, {}).bytes == kLargeArgBytes;
  CHECK((counters.large_launches > 0) == has_large);
  std::printf("%ld checks passed\n", checks_passed);
}
