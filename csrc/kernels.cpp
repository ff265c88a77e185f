// The one translation unit. config.h is generated for each shape: it holds the sizes and offsets,
// and names the platform, its row movers and the transport.
#include "platform/base.h"

#include "config.h"

#include LL_EP_PLATFORM
#include "platform/wave.h"
#include "formats.h"
#include LL_EP_ROWS
#include "scaled_copy.h"

#include "rank.h"
#include LL_EP_TRANSPORT

#include "wait.h"
#include "channel.h"
#include "readers.h"
#include "routes.h"
#include "manifest.h"
#include "dispatch_send.h"
#include "delivery.h"
#include "dispatch_receive.h"
#include "combine_send.h"
#include "combine_receive.h"
#include "put.h"
#include "delay.h"

// The forms of combine are kernels of their own: in one, they would spill each other's registers.
KERNEL(dispatch_send, DispatchSend, dispatch_send)
KERNEL(dispatch_receive, DispatchReceive, dispatch_receive)
KERNEL(combine_send, CombineSend, combine_send<ll_ep::PLAIN, false>)
KERNEL(combine_send_fp8, CombineSend, combine_send<ll_ep::FP8, false>)
KERNEL(combine_send_sums, CombineSend, combine_send<ll_ep::PLAIN, true>)
KERNEL(combine_send_sums_fp8, CombineSend, combine_send<ll_ep::FP8, true>)
KERNEL(combine_receive, CombineReceive, combine_receive<ll_ep::PLAIN, 16>)
KERNEL(combine_receive_few, CombineReceive, combine_receive<ll_ep::PLAIN, 8>)
KERNEL(combine_receive_fp8, CombineReceive, combine_receive<ll_ep::FP8, 16>)
KERNEL(combine_await_readers, Rank, only_wait_for_readers)
KERNEL(delay, Delay, delay)

#if LL_EP_HAS_PUT_PEERS
KERNEL(prepare_staging, Prepare, prepare_staging)
KERNEL(dispatch_put, DispatchPut, dispatch_put)
KERNEL(combine_put, CombineSend, combine_put)
#endif
