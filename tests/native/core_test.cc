// The planner and the argument-size policy. No memory is touched, so addresses are made up.
#include <random>
#include <string>

#include "check.h"
#include "core/arg_size.h"
#include "core/planner.h"
#include "core/step.h"

using namespace mta;

namespace {

constexpr uint64_t kSpan = uint64_t{1} << 40;

void* address(size_t leaf, int slot) {
  return reinterpret_cast<void*>((leaf * 32 + slot + 1) * kSpan);
}

// Leaves as Adam has them: the gradient is read, and three arrays are read and written.
Call adam_call(const std::vector<uint64_t>& sizes, bool in_place) {
  Call call;
  call.scalars = address(0, kMaxSlots);
  for (uint64_t size : sizes) {
    const size_t index = call.leaves.size();
    Leaf& leaf = call.leaves.emplace_back();
    leaf.size = size;
    leaf.flags = index % 2;
    leaf.scalar_set = index;
    for (int array = 0; array < 4; ++array) {
      const int in = input_slot(array), out = output_slot(array);
      leaf.data[in] = address(index, in);
      if (array != kGrad) leaf.data[out] = address(index, in_place ? in : out);
      for (int slot : {in, out}) leaf.dtypes[slot] = static_cast<DType>((index + array) % 4);
    }
  }
  return call;
}

// Walks every block as a kernel would, and requires each element to come up once, in order.
template <size_t Bytes>
int launches_covering(const Call& call, uint32_t max_blocks = kMaxBlocksPerLaunch) {
  Planner planner(call, kElementwiseChunk, max_blocks);
  Table<Bytes> table;
  size_t index = 0;
  uint64_t done = 0;
  const auto skip_finished = [&] {
    for (; index < call.leaves.size() && done == call.leaves[index].size; ++index) done = 0;
  };
  int launches = 0;
  for (; const uint32_t blocks = planner.next(table); ++launches) {
    CHECK(blocks <= max_blocks);
    for (uint32_t block = 0; block < blocks; ++block) {
      skip_finished();
      CHECK(index < call.leaves.size());
      const Leaf& leaf = call.leaves[index];
      const Chunk chunk(table, block, /*row=*/0);
      CHECK(chunk.size > 0 && chunk.codes.flags() == leaf.flags);
      CHECK(chunk.scalars<float>() == static_cast<const float*>(call.scalars) + index);
      for (int slot = 0; slot < kMaxSlots; ++slot) {
        CHECK(!chunk.array(slot) == !leaf.data[slot]);
        if (!leaf.data[slot]) continue;
        const int width = byte_width(leaf.dtypes[slot]);
        CHECK(chunk.codes.dtype(slot) == leaf.dtypes[slot]);
        CHECK(chunk.array(slot) + chunk.begin * width ==
              static_cast<char*>(leaf.data[slot]) + done * width);
      }
      done += chunk.size;
    }
  }
  skip_finished();
  CHECK(index == call.leaves.size());
  return launches;
}

template <size_t Bytes>
void test_planner() {
  for (bool in_place : {true, false}) {
    const size_t capacity = table_capacity(Bytes, in_place ? 4 : 7);
    for (size_t leaves : {capacity - 1, capacity, capacity + 1}) {
      const Call call = adam_call(std::vector<uint64_t>(leaves, kElementwiseChunk + 1), in_place);
      CHECK(launches_covering<Bytes>(call) == (leaves > capacity ? 2 : 1));
      CHECK(Planner(call, kElementwiseChunk).fits_one_table(Bytes) == (leaves <= capacity));
    }
    std::vector<uint64_t> full_then_empty(capacity, 3);
    full_then_empty.resize(capacity + 1000);
    CHECK(launches_covering<Bytes>(adam_call(full_then_empty, in_place)) == 1);
  }
  CHECK(launches_covering<Bytes>(adam_call({}, true)) == 0);
  CHECK(launches_covering<Bytes>(adam_call({0, 0}, true)) == 0);
  CHECK(launches_covering<Bytes>(adam_call({5, (uint64_t{1} << 32) + 1, 5}, true)) == 1);
  CHECK(launches_covering<Bytes>(adam_call({10 * kElementwiseChunk + 1}, true), 4) == 3);

  std::mt19937 random(0);
  for (int trial = 0; trial < 40; ++trial) {
    std::vector<uint64_t> sizes(random() % 1500);
    for (uint64_t& size : sizes) size = random() % 4 ? random() % (5 * kElementwiseChunk) : 0;
    Call call = adam_call(sizes, trial % 2);
    for (Leaf& leaf : call.leaves) {
      if (random() % 50 == 0) leaf.data[output_slot(kParam)] = nullptr;
    }
    launches_covering<Bytes>(call, trial % 3 ? kMaxBlocksPerLaunch : 1 + random() % 7);
  }
}

void test_capacities() {
  CHECK(table_capacity(kSmallArgBytes, 4) == 83 && table_capacity(kLargeArgBytes, 4) == 675);
  CHECK(table_capacity(kSmallArgBytes, 7) == 55 && table_capacity(kLargeArgBytes, 7) == 450);
}

void test_arg_size() {
  const DeviceFacts h100{Vendor::kCuda, 13000, 13000, 90};
  const auto with = [&](auto field, auto value) {
    DeviceFacts facts = h100;
    facts.*field = value;
    return facts;
  };
  const auto small = [](const DeviceFacts& device, const CallFacts& call, const char* why) {
    const ArgSize size = choose_arg_size(device, call);
    return size.bytes == kSmallArgBytes && std::string(size.reason).find(why) != std::string::npos;
  };
  const auto large = [](const DeviceFacts& device, const CallFacts& call) {
    return choose_arg_size(device, call).bytes == kLargeArgBytes;
  };
  const CallFacts captured{ArgMode::kAuto, true};

  CHECK(large(h100, {}) && large(h100, captured) && large({}, {}));
  CHECK(small(with(&DeviceFacts::vendor, Vendor::kHip), {}, "HIP"));
  CHECK(small(with(&DeviceFacts::toolkit_version, 12000), {}, "toolkit"));
  CHECK(large(with(&DeviceFacts::toolkit_version, 12010), {}));
  CHECK(small(with(&DeviceFacts::driver_version, 12000), {}, "530"));
  CHECK(large(with(&DeviceFacts::driver_version, 12010), {}));
  CHECK(small(with(&DeviceFacts::driver_version, 12090), captured, "captured"));
  CHECK(small(with(&DeviceFacts::compute_capability, 61), {}, "7.0"));
  CHECK(large(with(&DeviceFacts::compute_capability, 70), {}));
  CHECK(small(with(&DeviceFacts::has_large_kernels, false), {}, "no 32KB kernels"));
  CHECK(small(h100, {ArgMode::kAuto, false, true}, "fits"));
  CHECK(small(h100, {ArgMode::k4K}, "=4k") && small({}, {ArgMode::k4K}, "=4k"));
  CHECK(large(h100, {ArgMode::kNoCapture}));
  CHECK(small(h100, {ArgMode::kNoCapture, true}, "no-capture"));
}

}  // namespace

int main() {
  test_planner<kSmallArgBytes>();
  test_planner<kLargeArgBytes>();
  test_capacities();
  test_arg_size();
  std::printf("%ld checks passed\n", checks_passed);
}
