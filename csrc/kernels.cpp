// The one translation unit. config.h is generated for each shape: it holds the sizes and offsets,
// and names the platform, its row movers and the transport.
#include "platform/base.h"

#include "config.h"

#include LL_EP_PLATFORM
#include "platform/wave.h"
#include LL_EP_ROWS

#include "rank.h"
#include LL_EP_TRANSPORT

#include "wait.h"
#include "channel.h"
#include "manifest.h"
#include "dispatch_send.h"
#include "dispatch_receive.h"
#include "combine_send.h"
#include "combine_receive.h"
#include "put.h"
#include "delay.h"

KERNEL(ll_ep_dispatch_send, ll_ep::DispatchSend, ll_ep::dispatch_send<ll_ep::PLAIN>)
KERNEL(ll_ep_dispatch_send_fp8, ll_ep::DispatchSend, ll_ep::dispatch_send<ll_ep::FP8>)
KERNEL(ll_ep_dispatch_receive, ll_ep::DispatchReceive, ll_ep::dispatch_receive<ll_ep::PLAIN>)
KERNEL(ll_ep_dispatch_receive_fp8, ll_ep::DispatchReceive, ll_ep::dispatch_receive<ll_ep::FP8>)
KERNEL(ll_ep_combine_send, ll_ep::CombineSend, ll_ep::combine_send)
KERNEL(ll_ep_combine_receive, ll_ep::CombineReceive, ll_ep::combine_receive)
KERNEL(ll_ep_delay, ll_ep::Delay, ll_ep::delay)

#if LL_EP_STAGED
KERNEL(ll_ep_dispatch_put, ll_ep::Put, ll_ep::dispatch_put)
KERNEL(ll_ep_combine_put, ll_ep::Put, ll_ep::combine_put)
KERNEL(ll_ep_drain, ll_ep::Rank, ll_ep::drain)
#endif
