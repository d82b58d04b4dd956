// Reads a table of legacy iptables, which the kernel hands out only whole, and which can be many megabytes.
// It comes back as records: a kind (one byte), a length (four) and that many bytes.
//   0 to 4  A built-in chain on that hook. It has no bytes.
//   5       Any other chain. The bytes are its name.
//   6       A rule of the last chain: the name of the chain it jumps to (32 bytes) and its entry, packed as
//           src/node/firewall/read/packing.ts describes. Counters and offsets are zero, so that a rule's
//           record changes only when the rule does.
#include "descriptor.h"
#include "exports.h"

#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <memory>
#include <string_view>
#include <vector>

namespace veer {

namespace {

// The kernel's headers for these do not compile as C++. Both families share them.
constexpr int GET_INFO = 64;
constexpr int GET_ENTRIES = 65;
constexpr size_t NAME_BYTES = 32;
constexpr uint8_t HOOKS = 5;

struct TableInfo {
    std::array<char, NAME_BYTES> name;
    uint32_t validHooks;
    std::array<uint32_t, HOOKS> hookEntries;
    std::array<uint32_t, HOOKS> underflows;
    uint32_t count;
    uint32_t size;
};

struct alignas(8) EntriesHeader {
    std::array<char, NAME_BYTES> name;
    uint32_t size;
};

// The end of struct ipt_entry and ip6t_entry.
struct EntryTail {
    uint16_t targetOffset;
    uint16_t nextOffset;
    uint32_t comeFrom;
};
constexpr size_t IPV4_TAIL = 88;
constexpr size_t IPV6_TAIL = 140;
constexpr size_t IPV4_ENTRY_BYTES = 112;
constexpr size_t IPV6_ENTRY_BYTES = 168;
constexpr size_t TARGET_NAME = 2;
constexpr size_t TARGET_DATA = 32;

constexpr uint8_t USER_CHAIN = 5;
constexpr uint8_t RULE = 6;

// An anonymous mapping. Unlike the C heap, it returns its pages to the kernel as soon as it is freed.
class Pages {
  public:
    explicit Pages(size_t size)
        : size(size), start(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
        // Ask for huge pages, because page faults take most of the time of reading a large table.
        if (data() != nullptr)
            madvise(start, size, MADV_HUGEPAGE);
    }
    Pages(const Pages &) = delete;
    Pages(Pages &&) = delete;
    Pages &operator=(const Pages &) = delete;
    Pages &operator=(Pages &&) = delete;
    ~Pages() {
        if (data() != nullptr)
            munmap(start, size);
    }

    char *data() const { return start == MAP_FAILED ? nullptr : static_cast<char *>(start); }

  private:
    size_t size;
    void *start;
};

void appendPacked(std::string &output, std::string_view bytes) {
    for (size_t group = 0; group < bytes.size(); group += 8) {
        std::array<char, 9> packed{};
        size_t length = 1;
        for (size_t index = 0; index < 8 && group + index < bytes.size(); index++) {
            if (bytes[group + index] == 0)
                continue;
            packed[0] = static_cast<char>(packed[0] | (1 << index));
            packed[length++] = bytes[group + index];
        }
        output.append(packed.data(), length);
    }
}

// What the kernel tells of a table without copying it: its size, and where each built-in chain starts and
// ends.
std::string outlineOf(const TableInfo &info) {
    std::string outline = std::to_string(info.size) + " " + std::to_string(info.count);
    for (uint8_t hook = 0; hook < HOOKS; hook++) {
        if ((info.validHooks & (1U << hook)) != 0)
            outline +=
                " " + std::to_string(info.hookEntries[hook]) + "-" + std::to_string(info.underflows[hook]);
    }
    return outline;
}

std::string digestOf(const char *entries, const TableInfo &info) {
    return std::to_string(std::hash<std::string_view>{}({entries, info.size})) + " " + outlineOf(info);
}

class Table {
  public:
    Table(Napi::Env env, Napi::Object request)
        : name(toString(request.Get("table"), "table")),
          isIpv4(toChoice(request.Get("family"), "family", "IPv4", "IPv6")),
          socket(check(env, orErrno(::socket(isIpv4 ? AF_INET : AF_INET6, SOCK_DGRAM | SOCK_CLOEXEC, 0)),
                       "open a socket")) {}

    int getInfo(TableInfo &info) const {
        name.copy(info.name.data(), NAME_BYTES - 1);
        return getOption(GET_INFO, &info, sizeof info);
    }

    // Writes an EntriesHeader and the entries, without their counters. EAGAIN means that `info` is out of
    // date.
    int copy(const TableInfo &info, char *output) const {
        const EntriesHeader header{info.name, info.size};
        memcpy(output, &header, sizeof header);
        if (const int error = getOption(GET_ENTRIES, output, sizeof header + info.size); error < 0)
            return error;

        // A table of the same size may have taken its place, with its chains elsewhere.
        auto after = zeroed<TableInfo>();
        if (const int error = getInfo(after); error < 0)
            return error;
        if (outlineOf(after) != outlineOf(info))
            return -EAGAIN;
        clearCounters(output + sizeof header, info.size);
        return 0;
    }

    EntryTail tailOf(const char *entry) const {
        EntryTail tail{};
        memcpy(&tail, entry + tailOffset(), sizeof tail);
        return tail;
    }

    std::string name;

  private:
    int getOption(int option, void *value, socklen_t size) const {
        return orErrno(getsockopt(socket.get(), isIpv4 ? SOL_IP : SOL_IPV6, option, value, &size));
    }

    size_t tailOffset() const { return isIpv4 ? IPV4_TAIL : IPV6_TAIL; }

    void clearCounters(char *entries, size_t size) const {
        const size_t first = tailOffset() + offsetof(EntryTail, comeFrom);
        for (size_t at = 0; at < size; at += tailOf(entries + at).nextOffset)
            memset(entries + at + first, 0, (isIpv4 ? IPV4_ENTRY_BYTES : IPV6_ENTRY_BYTES) - first);
    }

    bool isIpv4;
    Descriptor socket;
};

class IptablesReader : public Napi::AsyncWorker {
  public:
    IptablesReader(Napi::Env env, Napi::Object request)
        : AsyncWorker(env, "veer:readIptables"), outcome(env), table(env, request),
          omitted(toStrings(request.Get("omit"))), maxBytes(toUint32(request.Get("maxBytes"), "maxBytes")),
          knownDigest(toString(request.Get("digest"), "digest")) {}

    Napi::Promise::Deferred outcome;

  private:
    static std::vector<std::string> toStrings(Napi::Value value) {
        if (!value.IsArray())
            throw Napi::TypeError::New(value.Env(), "omit must be an array");
        const auto list = value.As<Napi::Array>();
        std::vector<std::string> strings;
        for (uint32_t index = 0; index < list.Length(); index++)
            strings.push_back(toString(list.Get(index), "prefix"));
        return strings;
    }

    void Execute() override {
        // EAGAIN means that the table changed size between the two calls.
        result = -EAGAIN;
        for (int attempt = 0; attempt < 8 && result == -EAGAIN; attempt++)
            result = read();
    }

    void OnOK() override {
        if (result < 0) {
            outcome.Reject(nativeError(Env(), -result, "read the table " + table.name).Value());
            return;
        }
        auto reading = Napi::Object::New(Env());
        reading.Set("digest", digest);
        reading.Set("outline", outlineOf(info));
        reading.Set("entries", info.count);
        if (digest != knownDigest)
            reading.Set("records", Napi::Buffer<char>::Copy(Env(), records->data(), recordBytes));
        outcome.Resolve(reading);
    }

    int read() {
        if (const int error = table.getInfo(info); error < 0)
            return error;
        if (info.size > maxBytes)
            return -EFBIG;
        const Pages pages(sizeof(EntriesHeader) + info.size);
        if (pages.data() == nullptr)
            return -ENOMEM;
        if (const int error = table.copy(info, pages.data()); error < 0)
            return error;
        char *entries = pages.data() + sizeof(EntriesHeader);
        digest = digestOf(entries, info);
        if (digest == knownDigest)
            return 0;
        // No record is twice as long as its entry, and pages that are not written to cost nothing.
        records = std::make_unique<Pages>(2 * size_t{info.size});
        if (records->data() == nullptr)
            return -ENOMEM;
        writeRecords(entries);
        return 0;
    }

    // A chain that is not built in starts with an entry whose target is ERROR, and whose data is its name.
    std::string_view chainStartedBy(const char *entry) const {
        const char *target = entry + table.tailOf(entry).targetOffset;
        if (strcmp(target + TARGET_NAME, "ERROR") != 0)
            return {};
        return {target + TARGET_DATA, strnlen(target + TARGET_DATA, NAME_BYTES - 2)};
    }

    void addRecord(uint8_t kind, std::string_view bytes) {
        const auto length = static_cast<uint32_t>(bytes.size());
        char *record = records->data() + recordBytes;
        record[0] = static_cast<char>(kind);
        memcpy(record + 1, &length, sizeof length);
        recordBytes += 1 + sizeof length + bytes.copy(record + 1 + sizeof length, length);
    }

    void addRule(char *entry, size_t at, const std::map<size_t, std::string_view> &chains) {
        const EntryTail tail = table.tailOf(entry);
        char *target = entry + tail.targetOffset;
        std::array<char, NAME_BYTES> jump{};
        int32_t verdict = -1;
        if (target[TARGET_NAME] == 0)
            memcpy(&verdict, target + TARGET_DATA, sizeof verdict);
        if (verdict >= 0) {
            // A rule with no target jumps to the next one. Any other jump that names no chain keeps its
            // offset.
            const auto chain = chains.find(verdict);
            if (chain != chains.end())
                chain->second.copy(jump.data(), NAME_BYTES);
            if (chain != chains.end() || static_cast<size_t>(verdict) == at + tail.nextOffset)
                memset(target + TARGET_DATA, 0, sizeof verdict);
        }
        std::string packed;
        appendPacked(packed, {jump.data(), jump.size()});
        appendPacked(packed, {entry, tail.nextOffset});
        addRecord(RULE, packed);
    }

    void writeRecords(char *entries) {
        std::map<size_t, std::string_view> chains;
        for (size_t at = 0; at < info.size; at += table.tailOf(entries + at).nextOffset) {
            if (const std::string_view name = chainStartedBy(entries + at); !name.empty())
                chains[at + table.tailOf(entries + at).nextOffset] = name;
        }
        bool isWanted = false;
        for (size_t at = 0; at < info.size; at += table.tailOf(entries + at).nextOffset) {
            for (uint8_t hook = 0; hook < HOOKS; hook++) {
                if ((info.validHooks & (1U << hook)) != 0 && info.hookEntries[hook] == at) {
                    isWanted = true;
                    addRecord(hook, {});
                }
            }
            if (const std::string_view name = chainStartedBy(entries + at); !name.empty()) {
                const auto startsName = [name](const std::string &prefix) {
                    return name.rfind(prefix, 0) == 0;
                };
                const bool endsTable = at + table.tailOf(entries + at).nextOffset == info.size;
                isWanted = !endsTable && std::none_of(omitted.begin(), omitted.end(), startsName);
                if (isWanted)
                    addRecord(USER_CHAIN, name);
            } else if (isWanted) {
                addRule(entries + at, at, chains);
            }
        }
    }

    Table table;
    std::vector<std::string> omitted;
    uint32_t maxBytes;
    std::string knownDigest;
    int result = 0;
    TableInfo info = zeroed<TableInfo>();
    std::string digest;
    std::unique_ptr<Pages> records;
    size_t recordBytes = 0;
};

} // namespace

static Napi::Value readIptables(Call call) {
    auto *reader = new IptablesReader(call.Env(), toObject(call[0], "request"));
    const Napi::Promise promise = reader->outcome.Promise();
    reader->Queue(); // It deletes itself.
    return promise;
}

static Napi::Value isIptablesUnchanged(Call call) {
    const Napi::Object request = toObject(call[0], "request");
    const Table table(call.Env(), request);
    const std::string digest = toString(request.Get("digest"), "digest");
    auto info = zeroed<TableInfo>();
    bool isSame = table.getInfo(info) >= 0 && outlineOf(info) == toString(request.Get("outline"), "outline");
    if (isSame && !digest.empty()) {
        std::vector<char> bytes(sizeof(EntriesHeader) + info.size);
        isSame = table.copy(info, bytes.data()) >= 0 &&
                 digestOf(bytes.data() + sizeof(EntriesHeader), info) == digest;
    }
    return Napi::Boolean::New(call.Env(), isSame);
}

void exportIptables(Napi::Object exports) {
    exportFunction<readIptables>(exports, "readIptables");
    exportFunction<isIptablesUnchanged>(exports, "isIptablesUnchanged");
}

} // namespace veer
