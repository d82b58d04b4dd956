// Every program: those in hooks/ are attached, and those in commands/ are run on demand. Start reading at
// hooks/ingress.h. scripts/check-includes.js lists the folders in order, each with its job.
#pragma once

#include "commands/cut_flow.h"
#include "hooks/egress.h"
#include "commands/explain.h"
#include "commands/finish_handover.h"
#include "commands/grant_shortcut.h"
#include "hooks/ingress.h"
#include "commands/move_flows.h"
#include "hooks/move_to_front.h"
#include "hooks/socket.h"
#include "commands/sweep_flows.h"
#include "hooks/xdp.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";
