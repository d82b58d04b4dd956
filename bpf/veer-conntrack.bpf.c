// The object that the agent tries first. Its programs call into conntrack.
#define WITH_CONNTRACK
#include "programs.h"
