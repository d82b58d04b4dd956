// The programs as the agent tries them first.
#define WITH_CONNTRACK
#include "programs.h"
