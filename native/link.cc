// Attachments that the kernel keeps as links: tcx, XDP, cgroup and tracepoint.
#include "exports.h"
#include "handle.h"
#include "program.h"

#include <bpf/libbpf.h>
#include <fcntl.h>
#include <linux/if_link.h>

namespace veer {

// tcx came with Linux 6.6, after the oldest headers that veer builds with.
constexpr int TCX_INGRESS = 46;
constexpr int TCX_EGRESS = 47;
constexpr uint32_t LINK_TYPE_TCX = 11;
constexpr uint32_t TCX_BEFORE = 1U << 3; // With no program to go before, it means first.
constexpr size_t TCX_MAX_PROGRAMS = 64;

class Link : public Pinnable {
  public:
    static constexpr const char *NAME = "BpfLink";

    using Pinnable::Pinnable;

    static Napi::Value wrap(Napi::Env env, Descriptor descriptor) {
        return Handle<Link>::wrap(env, std::make_shared<Link>(std::move(descriptor)));
    }

    Napi::Value info(Call call) const {
        const auto link = readInfo(call.Env(), zeroed<bpf_link_info>());
        const bool onDevice = link.type == LINK_TYPE_TCX || link.type == BPF_LINK_TYPE_XDP;
        const bool onCgroup = link.type == BPF_LINK_TYPE_CGROUP;
        auto result = Napi::Object::New(call.Env());
        result.Set("id", link.id);
        result.Set("type", typeName(link.type));
        result.Set("programId", link.prog_id);
        // A tcx link has its ifindex in the same place as an XDP link.
        result.Set("ifindex", onDevice ? link.xdp.ifindex : 0);
        result.Set("cgroupId", Napi::BigInt::New(call.Env(), uint64_t{onCgroup ? link.cgroup.cgroup_id : 0}));
        return result;
    }

    void update(Call call) const {
        const auto program = Handle<Program>::unwrap(call[0], "program");
        check(call.Env(), bpf_link_update(fd(), program->fd(), nullptr), "replace a link's program");
    }

    void detach(Call call) const { check(call.Env(), bpf_link_detach(fd()), "detach a link"); }

  private:
    static const char *typeName(uint32_t type) {
        switch (type) {
        case LINK_TYPE_TCX:
            return "tcx";
        case BPF_LINK_TYPE_XDP:
            return "xdp";
        case BPF_LINK_TYPE_CGROUP:
            return "cgroup";
        default:
            return "other";
        }
    }
};

static Napi::Value createLink(Napi::Value programValue, int target, bpf_attach_type type, uint32_t flags,
                              const std::string &place) {
    const Napi::Env env = programValue.Env();
    const auto program = Handle<Program>::unwrap(programValue, "program");
    auto options = libbpfOptions<bpf_link_create_opts>();
    options.flags = flags;
    const int fd = bpf_link_create(program->fd(), target, type, &options);
    return Link::wrap(env, Descriptor(check(env, fd, "attach to " + place)));
}

static bpf_attach_type toTcxType(Napi::Value direction) {
    return static_cast<bpf_attach_type>(toChoice(direction, "direction", "ingress", "egress") ? TCX_INGRESS
                                                                                              : TCX_EGRESS);
}

static Napi::Value attachTcx(Call call) {
    const int ifindex = toInt(call[1], "ifindex");
    return createLink(call[0], ifindex, toTcxType(call[2]), toOption(call[3], "first") ? TCX_BEFORE : 0,
                      "tcx of device " + std::to_string(ifindex));
}

static Napi::Value queryTcx(Call call) {
    const int ifindex = toInt(call[0], "ifindex");
    std::vector<uint32_t> ids(TCX_MAX_PROGRAMS);
    uint32_t count = ids.size();
    const int result = bpf_prog_query(ifindex, toTcxType(call[1]), 0, nullptr, ids.data(), &count);
    // Early tcx kernels answer ENOENT for a device that has no program.
    const bool any =
        checkUnless(call.Env(), result, ENOENT, "query tcx of device " + std::to_string(ifindex));
    ids.resize(any ? count : 0);
    return newNumberArray(call.Env(), ids);
}

static Napi::Value attachXdp(Call call) {
    const int ifindex = toInt(call[1], "ifindex");
    const uint32_t mode =
        toChoice(call[2], "mode", "native", "generic") ? XDP_FLAGS_DRV_MODE : XDP_FLAGS_SKB_MODE;
    return createLink(call[0], ifindex, BPF_XDP, mode, "XDP of device " + std::to_string(ifindex));
}

static Napi::Value attachCgroup(Call call) {
    const std::string directory = toString(call[1], "directory");
    const auto type = toEnum(call[2], "attach type", libbpf_bpf_attach_type_str, __MAX_BPF_ATTACH_TYPE);
    const int fd = orErrno(open(directory.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    const Descriptor cgroup(check(call.Env(), fd, "open cgroup " + directory));
    return createLink(call[0], cgroup.get(), type, 0, "cgroup " + directory);
}

static Napi::Value attachTracepoint(Call call) {
    const auto program = Handle<Program>::unwrap(call[0], "program");
    const std::string name = toString(call[1], "tracepoint");
    const int fd = bpf_raw_tracepoint_open(name.c_str(), program->fd());
    return Link::wrap(call.Env(), Descriptor(check(call.Env(), fd, "attach to the tracepoint " + name)));
}

static Napi::Value openPinnedLink(Call call) {
    return Link::wrap(call.Env(), Pinnable::openPinned(call, "link"));
}

void exportLinks(Napi::Env env, Napi::Object exports) {
    using Class = Handle<Link>;
    Class::define(env, {
                           Class::getter<&Link::fdValue>("fd"),
                           Class::method<&Link::pin>("pin"),
                           Class::method<&Link::info>("info"),
                           Class::method<&Link::update>("update"),
                           Class::method<&Link::detach>("detach"),
                       });
    exportFunction<attachTcx>(exports, "attachTcx");
    exportFunction<queryTcx>(exports, "queryTcx");
    exportFunction<attachXdp>(exports, "attachXdp");
    exportFunction<attachCgroup>(exports, "attachCgroup");
    exportFunction<attachTracepoint>(exports, "attachTracepoint");
    exportFunction<openPinnedLink>(exports, "openPinnedLink");
}

} // namespace veer
