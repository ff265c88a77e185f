// The half of a rank's library that serves as libmlx5.so.1, with what NVSHMEM's IBGDA transport
// needs to start. It only records where the queues are. The GPU fills them.
#include <vector>

#include "rank.h"

using namespace softnet;

struct mlx5dv_devx_obj {
  Queue* queue;
};

namespace {

// A field of a firmware command, in bits from its start. Commands are big-endian.
struct Field {
  int at, bits;
  uint64_t get(const void* in) const {
    return bits == 64 ? _devx_get64(in, at) : _devx_get(in, at, bits);
  }
  void set(void* out, uint32_t value) const { _devx_set(out, value, at, bits); }
};

enum Command { QUERY_CAPS = 0x100, CREATE_CQ = 0x400, CREATE_QP = 0x500, TO_RTR = 0x503, TO_RTS };
constexpr int CAPS = 0x80, QPC = 0xc0, ATOMIC_CAPS = 3, DYNAMIC = 5;
constexpr Field OPCODE{0, 16}, WHICH_CAPS{0x30, 15}, NEW_NUMBER{0x48, 24};
constexpr Field CQE_VERSION{CAPS + 0x1fc, 4}, SHORT_ADDRESSES{CAPS + 0x200, 1};
constexpr Field HAS_DYNAMIC{CAPS + 0x21a, 1}, LOG_DOORBELL_BYTES{CAPS + 0x26b, 5};
constexpr Field HOST_ENDIAN{CAPS + 0x40, 2}, HAS_HOST_ENDIAN{CAPS + 0x46, 1};
constexpr Field ATOMICS{CAPS + 0x90, 16}, RC_SIZES{CAPS + 0xb0, 16}, DC_SIZES{CAPS + 0xd0, 16};
constexpr Field CQ_OFFSET{0x280, 64}, CQ_MEMORY{0x2c0, 32};
constexpr Field WQ_OFFSET{0x800, 64}, WQ_MEMORY{0x840, 32};
constexpr Field SERVICE{QPC + 8, 8}, LOG_DEPTH{QPC + 0x51, 4}, UAR_PAGE{QPC + 0x68, 24};
constexpr Field REMOTE_LID{QPC + 0xf0, 16}, SEND_CQ{QPC + 0x3e8, 24};
constexpr Field RECORDS_OFFSET{QPC + 0x500, 64}, RECORDS_MEMORY{QPC + 0x720, 32};

struct Memory {
  void* address;
  size_t bytes;
  uint32_t key;
};

int queues, doorbells;
std::vector<Memory> memories;
std::vector<Place> completions;

// Memory is shared only once a queue lies in it, since NVSHMEM frees its trial allocations.
Place place_in(uint64_t id, uint64_t offset) {
  Memory& memory = memories.at(id);
  if (!memory.key) {
    REQUIRE(cuda("cuCtxSynchronize"));  // NVSHMEM may still be clearing it
    memory.key = share(memory.address, memory.bytes, false);
  }
  const bool is_in_gpu_memory = nic->region[memory.key - 1].at_nic;
  REQUIRE(is_in_gpu_memory);  // so no CPU thread can ring the doorbells
  return {memory.key, (uint64_t)memory.address + offset};
}

}  // namespace

extern "C" {

int mlx5dv_devx_general_cmd(ibv_context*, const void* in, size_t, void* out, size_t) {
  REQUIRE(OPCODE.get(in) == QUERY_CAPS);
  if (WHICH_CAPS.get(in) == ATOMIC_CAPS) {
    ATOMICS.set(out, 0xf), RC_SIZES.set(out, 4 | 8), DC_SIZES.set(out, 4 | 8);
    HOST_ENDIAN.set(out, 1), HAS_HOST_ENDIAN.set(out, 1);
  } else {
    CQE_VERSION.set(out, 1), SHORT_ADDRESSES.set(out, 1), HAS_DYNAMIC.set(out, 1);
    LOG_DOORBELL_BYTES.set(out, 9);
  }
  return 0;
}

mlx5dv_devx_obj* mlx5dv_devx_obj_create(ibv_context*, const void* in, size_t, void* out, size_t) {
  if (OPCODE.get(in) == CREATE_CQ) {
    NEW_NUMBER.set(out, completions.size());
    completions.push_back(place_in(CQ_MEMORY.get(in), CQ_OFFSET.get(in)));
    return new mlx5dv_devx_obj{};
  }
  REQUIRE(OPCODE.get(in) == CREATE_QP && queues < GPU_QUEUES);
  Queue& queue = nic->queue[port][queues];
  queue.peer = SERVICE.get(in) == DYNAMIC ? ANY_PEER : 0;
  queue.doorbell = UAR_PAGE.get(in), queue.log_depth = LOG_DEPTH.get(in);
  queue.entries = place_in(WQ_MEMORY.get(in), WQ_OFFSET.get(in));
  queue.record = place_in(RECORDS_MEMORY.get(in), RECORDS_OFFSET.get(in) + 4 * MLX5_SND_DBR);
  queue.completion = completions.at(SEND_CQ.get(in));
  NEW_NUMBER.set(out, ++queues);
  return new mlx5dv_devx_obj{&queue};
}

int mlx5dv_devx_obj_modify(mlx5dv_devx_obj* object, const void* in, size_t, void*, size_t) {
  Queue& queue = *object->queue;
  if (OPCODE.get(in) == TO_RTR && queue.peer != ANY_PEER) queue.peer = REMOTE_LID.get(in) - 1;
  if (OPCODE.get(in) == TO_RTS) set_ready(queue);
  return 0;
}

mlx5dv_devx_uar* mlx5dv_devx_alloc_uar(ibv_context*, uint32_t) {
  REQUIRE(doorbells < DOORBELLS);
  auto* uar = new mlx5dv_devx_uar{};
  uar->page_id = doorbells++;
  uar->reg_addr = uar->base_addr = &nic->doorbell[port][uar->page_id];
  return uar;
}

mlx5dv_devx_umem* mlx5dv_devx_umem_reg(ibv_context*, void* address, size_t bytes, uint32_t) {
  memories.push_back({address, bytes, 0});
  return new mlx5dv_devx_umem{uint32_t(memories.size() - 1)};
}

int mlx5dv_init_obj(mlx5dv_obj* object, uint64_t kinds) {
  static mlx5_wqe_av address;
  address.rlid = htobe16(port + 1);
  if (kinds & MLX5DV_OBJ_AH) object->ah.out->av = &address;
  if (kinds & MLX5DV_OBJ_SRQ) object->srq.out->srqn = 1;
  return 0;
}

ibv_qp* mlx5dv_create_qp(ibv_context* context, ibv_qp_init_attr_ex*, mlx5dv_qp_init_attr*) {
  return make<ibv_qp>(context);
}

mlx5dv_devx_umem* mlx5dv_devx_umem_reg_ex(ibv_context*, mlx5dv_devx_umem_in*) { return nullptr; }
int mlx5dv_devx_query_eqn(ibv_context*, uint32_t, uint32_t* number) { return *number = 0; }
int mlx5dv_devx_umem_dereg(mlx5dv_devx_umem*) { return 0; }
int mlx5dv_devx_obj_destroy(mlx5dv_devx_obj*) { return 0; }
void mlx5dv_devx_free_uar(mlx5dv_devx_uar*) {}

}  // extern "C"
