// The fallback object, for a node where the programs cannot call into conntrack.
#include "programs.h"
