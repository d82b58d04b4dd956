// The programs for a kernel whose conntrack veer cannot ask.
#include "programs.h"
