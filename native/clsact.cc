// tc filters on a clsact qdisc, for kernels without tcx.
#include "exports.h"
#include "handle.h"
#include "program.h"

#include <bpf/libbpf.h>

namespace veer {

struct FilterSlot {
    bpf_tc_hook hook = libbpfOptions<bpf_tc_hook>();
    bpf_tc_opts filter = libbpfOptions<bpf_tc_opts>();

    explicit FilterSlot(Napi::Value value) {
        const Napi::Object slot = toObject(value, "slot");
        hook.ifindex = static_cast<int>(toUint32(slot.Get("ifindex"), "ifindex", 1, INT_MAX));
        hook.attach_point = toChoice(slot.Get("direction"), "direction", "ingress", "egress") ? BPF_TC_INGRESS
                                                                                              : BPF_TC_EGRESS;
        // Zero would let the kernel choose, or stand for every filter.
        filter.handle = toUint32(slot.Get("handle"), "handle", 1);
        filter.priority = toUint32(slot.Get("priority"), "priority", 1, UINT16_MAX);
    }

    std::string action(const char *verb) const {
        return std::string(verb) + " a tc filter on device " + std::to_string(hook.ifindex);
    }

    // The kernel answers ENOENT for an empty slot, but EINVAL when the qdisc or the whole chain is missing.
    bool checkFilled(Napi::Env env, int result, const char *verb) const {
        return checkUnless(env, result == -EINVAL ? -ENOENT : result, ENOENT, action(verb));
    }
};

static Napi::Value ensureClsact(Call call) {
    auto hook = libbpfOptions<bpf_tc_hook>();
    hook.ifindex = toInt(call[0], "ifindex");
    hook.attach_point = static_cast<bpf_tc_attach_point>(BPF_TC_INGRESS | BPF_TC_EGRESS);
    const std::string action = "add a clsact qdisc to device " + std::to_string(hook.ifindex);
    return Napi::Boolean::New(call.Env(), checkUnless(call.Env(), bpf_tc_hook_create(&hook), EEXIST, action));
}

static void attachFilter(Call call) {
    const auto program = Handle<Program>::unwrap(call[0], "program");
    FilterSlot slot(call[1]);
    slot.filter.prog_fd = program->fd();
    slot.filter.flags = toOption(call[2], "replace") ? BPF_TC_F_REPLACE : 0;
    check(call.Env(), bpf_tc_attach(&slot.hook, &slot.filter), slot.action("attach"));
}

static Napi::Value queryFilter(Call call) {
    FilterSlot slot(call[0]);
    if (!slot.checkFilled(call.Env(), bpf_tc_query(&slot.hook, &slot.filter), "query"))
        return call.Env().Undefined();
    return Napi::Number::New(call.Env(), slot.filter.prog_id);
}

static Napi::Value detachFilter(Call call) {
    const FilterSlot slot(call[0]);
    return Napi::Boolean::New(
        call.Env(), slot.checkFilled(call.Env(), bpf_tc_detach(&slot.hook, &slot.filter), "detach"));
}

void exportClsact(Napi::Object exports) {
    exportFunction<ensureClsact>(exports, "ensureClsact");
    exportFunction<attachFilter>(exports, "attachFilter");
    exportFunction<queryFilter>(exports, "queryFilter");
    exportFunction<detachFilter>(exports, "detachFilter");
}

} // namespace veer
