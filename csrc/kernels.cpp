// The one translation unit. config.h is generated for each shape from ll_ep/_abi: it holds sizes,
// offsets and the kernels' arguments, and names the platform and the transport.
#include "config.h"
#include "kernels/combine_homes.h"
#include "kernels/combine_post.h"
#include "kernels/combine_receive.h"
#include "kernels/combine_relay.h"
#include "kernels/combine_send.h"
#include "kernels/completion.h"
#include "kernels/dispatch_fetch.h"
#include "kernels/dispatch_receive.h"
#include "kernels/dispatch_relay.h"
#include "kernels/dispatch_repeat.h"
#include "kernels/dispatch_round.h"
#include "kernels/dispatch_send.h"
#include "kernels/dispatch_totals.h"
#include "kernels/post.h"
#include "kernels/whole_calls.h"
#include "sync/optional_rounds.h"
#include "sync/readers.h"
#include "testing/clock.h"
#include "testing/delay.h"

// Each half of a call is a device function, which these make into a kernel, and so is each of the
// smaller steps that go with them. One that sums by the tree needs the registers of smaller blocks.
#define HALF(name, kind, ...) KERNEL(name, half_unless_skipped<ll_ep::kind, ll_ep::__VA_ARGS__>)
#define TREE_HALF(name, ...) \
  SIZED_KERNEL(ll_ep::TREE_THREADS, name, half_unless_skipped<ll_ep::COMBINE, ll_ep::__VA_ARGS__>)
#define SIDE_STEP(name) KERNEL(name, step_unless_skipped<ll_ep::name>)

// With puts, a kernel that sends also has blocks that post.
#define SENDER(name, THREADS, kind, stage, post) \
  SIZED_KERNEL(ll_ep::THREADS, name, stage_and_post<ll_ep::kind, ll_ep::stage, ll_ep::post>)
#define DISPATCH_SEND(name, stage) \
  SENDER(name, MAX_THREADS, DISPATCH, stage, dispatch_post<ll_ep::arguments::name>)
#define COMBINE_SEND(name, THREADS, Output) \
  SENDER(name, THREADS, COMBINE, lone_combine_send<ll_ep::Output>, combine_post<ll_ep::Output>)

DISPATCH_SEND(dispatch_send, dispatch_send<ll_ep::Counted>)
HALF(dispatch_receive, DISPATCH, dispatch_receive<ll_ep::ANY_LAYOUT, ll_ep::Counted>)
DISPATCH_SEND(dispatch_totals_send, dispatch_totals_send)
HALF(dispatch_totals_receive, DISPATCH, dispatch_totals_receive)
HALF(dispatch_round_receive, DISPATCH, dispatch_round_receive)

// The forms of combine are kernels of their own: in one, they would spill each other's registers.
COMBINE_SEND(combine_send, MAX_THREADS, RowOutput<ll_ep::PLAIN>)
HALF(combine_receive, COMBINE, combine_receive<ll_ep::ExactSum<ll_ep::PLAIN>>)
HALF(combine_receive_few, COMBINE, combine_receive<ll_ep::FewSums>)
HALF(combine_round_receive, COMBINE, combine_round_receive)
COMBINE_SEND(combine_send_sums, TREE_THREADS, SumOutput<ll_ep::WIDE_BITS>)
COMBINE_SEND(combine_send_sums_block12, TREE_THREADS, SumOutput<ll_ep::NARROW_BITS>)
TREE_HALF(combine_receive_sums, combine_tree_receive<ll_ep::WIDE_BITS>)
TREE_HALF(combine_receive_sums_block12, combine_tree_receive<ll_ep::NARROW_BITS>)
TREE_HALF(combine_receive_leaves, combine_tree_receive<0>)

HALF(combine_homes, COMBINE, combine_homes)
SIDE_STEP(dispatch_check_repeat)
KERNEL(combine_await_readers, only_wait_for_readers)
KERNEL(delay, delay)
KERNEL(read_clock, read_clock)

#if LL_EP_HAS_WHOLE_CALLS
KERNEL(dispatch_whole, dispatch_whole<ll_ep::BY_EXPERT_ONLY, ll_ep::Counted>)
KERNEL(dispatch_whole_by_rank, dispatch_whole<ll_ep::BY_RANK_ONLY, ll_ep::Counted>)
KERNEL(combine_whole, combine_whole<ll_ep::ExactSum<ll_ep::PLAIN>>)
KERNEL(combine_whole_few, combine_whole<ll_ep::FewSums>)
#endif

// Small calls have kernels of their own, as both ways would not fit in what a GPU fetches ahead.
#if LL_EP_HAS_SMALL_CALLS
DISPATCH_SEND(dispatch_send_small, dispatch_send<ll_ep::Polled>)
HALF(dispatch_receive_small, DISPATCH, dispatch_receive<ll_ep::ANY_LAYOUT, ll_ep::Polled>)
KERNEL(dispatch_whole_small, dispatch_whole<ll_ep::BY_EXPERT_ONLY, ll_ep::Polled>)
KERNEL(dispatch_whole_by_rank_small, dispatch_whole<ll_ep::BY_RANK_ONLY, ll_ep::Polled>)
COMBINE_SEND(combine_send_small, MAX_THREADS, PolledOutput)
HALF(combine_receive_small, COMBINE, combine_receive<ll_ep::PolledSums>)
KERNEL(combine_whole_small, combine_whole_polled)
#endif

#if LL_EP_HAS_FP8
COMBINE_SEND(combine_send_fp8, MAX_THREADS, RowOutput<ll_ep::FP8>)
HALF(combine_receive_fp8, COMBINE, combine_receive<ll_ep::ExactSum<ll_ep::FP8>>)
TREE_HALF(combine_receive_leaves_fp8, combine_tree_receive<0, ll_ep::FP8>)
#endif

#if LL_EP_HAS_PUT_PEERS
HALF(dispatch_receive_chunks, DISPATCH, dispatch_receive<ll_ep::ANY_LAYOUT, ll_ep::Counted, true>)
SIDE_STEP(flush_arrivals)
KERNEL(finish_puts, finish_puts)
#endif

#if LL_EP_RELAYS
SIDE_STEP(dispatch_fetch)
SIDE_STEP(dispatch_relay)
SENDER(combine_relay, TREE_THREADS, COMBINE, combine_relay, combine_relay_post)
#endif
