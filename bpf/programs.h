// Every program. Start reading at hooks/ingress.h.
#pragma once

#include "hooks/cut_flow.h"
#include "hooks/egress.h"
#include "hooks/explain.h"
#include "hooks/finish_handover.h"
#include "hooks/grant_shortcut.h"
#include "hooks/ingress.h"
#include "hooks/move_flows.h"
#include "hooks/overtaking.h"
#include "hooks/socket.h"
#include "hooks/sweep_flows.h"
#include "hooks/xdp.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";
