// The programs of `veer probe`. They share only the map `last_drop` with the hooks.
#include "probe/inject.h"
#include "probe/observe.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";
