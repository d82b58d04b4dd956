#include "map.h"

#include "exports.h"
#include "handle.h"

#include <bpf/btf.h>
#include <bpf/libbpf.h>

#include <algorithm>
#include <fstream>
#include <memory>

namespace veer {

static size_t valueBytesOf(Napi::Env env, const bpf_map_info &definition) {
    const size_t size = definition.value_size;
    switch (definition.type) {
    case BPF_MAP_TYPE_PERCPU_HASH:
    case BPF_MAP_TYPE_PERCPU_ARRAY:
    case BPF_MAP_TYPE_LRU_PERCPU_HASH:
    case BPF_MAP_TYPE_PERCPU_CGROUP_STORAGE:
        return (size + 7) / 8 * 8 * check(env, libbpf_num_possible_cpus(), "count the possible CPUs");
    default:
        return size;
    }
}

Map::Map(Napi::Env env, Descriptor descriptor)
    : Pinnable(std::move(descriptor)), definition(readInfo(env, zeroed<bpf_map_info>())),
      keyBytes(definition.key_size), valueBytes(valueBytesOf(env, definition)) {}

Napi::Value Map::wrap(Napi::Env env, Descriptor descriptor) {
    return Handle<Map>::wrap(env, std::make_shared<Map>(env, std::move(descriptor)));
}

Napi::Object Map::describe(Napi::Env env, const std::string &name, const bpf_map_info &definition) {
    auto result = Napi::Object::New(env);
    result.Set("name", name);
    result.Set("type", orUnknown(libbpf_bpf_map_type_str(static_cast<bpf_map_type>(definition.type))));
    result.Set("keySize", definition.key_size);
    result.Set("valueSize", definition.value_size);
    result.Set("maxEntries", definition.max_entries);
    result.Set("flags", definition.map_flags);
    return result;
}

std::string Map::action(const char *verb) const {
    return std::string(verb) + " map " + definition.name;
}

Napi::Value Map::info(Call call) const {
    auto result = describe(call.Env(), definition.name, definition);
    result.Set("id", definition.id);
    result.Set("valueBytes", valueBytes);
    return result;
}

Napi::Value Map::memlock(Call call) const {
    std::ifstream fdinfo("/proc/self/fdinfo/" + std::to_string(fd()));
    double bytes = 0;
    for (std::string word; fdinfo >> word;) {
        if (word == "memlock:" && fdinfo >> bytes)
            return Napi::Number::New(call.Env(), bytes);
    }
    throw nativeError(call.Env(), ENODATA, action("read the size of"));
}

Napi::Value Map::lookup(Call call) const {
    const uint8_t *key = toExactBytes(call[0], "key", keyBytes);
    auto value = newZeroedBuffer(call.Env(), valueBytes);
    const bool found =
        checkUnless(call.Env(), bpf_map_lookup_elem(fd(), key, value.Data()), ENOENT, action("read"));
    return found ? value : call.Env().Undefined();
}

void Map::update(Call call) const {
    const uint8_t *key = toExactBytes(call[0], "key", keyBytes);
    const uint8_t *value = toExactBytes(call[1], "value", valueBytes);
    check(call.Env(), bpf_map_update_elem(fd(), key, value, BPF_ANY), action("update"));
}

namespace {

// The worker duplicates both descriptors, so the maps' handles may be closed while it runs.
class InnerMapWriter : public Napi::AsyncWorker {
  public:
    InnerMapWriter(Napi::Env env, int outerFd, uint32_t slot, int innerFd, std::string action)
        : AsyncWorker(env, "veer:setInnerMap"), outcome(env), outer(Descriptor::duplicate(env, outerFd)),
          inner(Descriptor::duplicate(env, innerFd)), slot(slot), action(std::move(action)) {}

    Napi::Promise::Deferred outcome;

  private:
    void Execute() override {
        const int value = inner.get();
        result = bpf_map_update_elem(outer.get(), &slot, &value, BPF_ANY);
    }

    void OnOK() override {
        if (result < 0)
            outcome.Reject(nativeError(Env(), -result, action).Value());
        else
            outcome.Resolve(Env().Undefined());
    }

    Descriptor outer;
    Descriptor inner;
    uint32_t slot;
    std::string action;
    int result = 0;
};

} // namespace

Napi::Value Map::setInnerMap(Call call) const {
    if (definition.type != BPF_MAP_TYPE_ARRAY_OF_MAPS)
        throw nativeError(call.Env(), EINVAL, action("put a map into"));
    const uint32_t slot = toUint32(call[0], "slot");
    const auto inner = Handle<Map>::unwrap(call[1], "inner");
    auto *writer = new InnerMapWriter(call.Env(), fd(), slot, inner->fd(), action("update"));
    const Napi::Promise promise = writer->outcome.Promise();
    writer->Queue(); // It deletes itself.
    return promise;
}

Napi::Value Map::duplicate(Call call) const {
    return wrap(call.Env(), Descriptor::duplicate(call.Env(), fd()));
}

Napi::Value Map::remove(Call call) const {
    const int result = bpf_map_delete_elem(fd(), toExactBytes(call[0], "key", keyBytes));
    return Napi::Boolean::New(call.Env(), checkUnless(call.Env(), result, ENOENT, action("delete from")));
}

Napi::Value Map::nextKey(Call call) const {
    const uint8_t *key = call[0].IsUndefined() ? nullptr : toExactBytes(call[0], "key", keyBytes);
    auto next = newZeroedBuffer(call.Env(), keyBytes);
    const bool found =
        checkUnless(call.Env(), bpf_map_get_next_key(fd(), key, next.Data()), ENOENT, action("list"));
    return found ? next : call.Env().Undefined();
}

Map::Batch Map::toKeyBatch(Napi::Value keys) const {
    const Bytes bytes = toBytes(keys, "keys");
    if (keyBytes == 0 || bytes.size % keyBytes != 0 || bytes.size > UINT32_MAX) {
        throw Napi::RangeError::New(keys.Env(), "keys must be a multiple of " + std::to_string(keyBytes) +
                                                    " bytes, not " + std::to_string(bytes.size));
    }
    return {bytes.data, nullptr, static_cast<uint32_t>(bytes.size / keyBytes)};
}

Map::Batch Map::toEntryBatch(Napi::Value keys, Napi::Value values) const {
    Batch batch = toKeyBatch(keys);
    batch.values = toExactBytes(values, "values", batch.count * valueBytes);
    return batch;
}

// Writes in one call where the map's type allows it, and else entry by entry.
template <class WriteAll, class WriteOne>
static Napi::Value writeBatch(Napi::Env env, uint32_t total, const std::string &action, WriteAll writeAll,
                              WriteOne writeOne) {
    uint32_t count = total;
    int result = writeAll(&count);
    // A batch that is refused outright leaves the count as it was given.
    if (result < 0 && count == total)
        count = 0;
    if (result == -KERNEL_ENOTSUPP) {
        for (result = 0; count < total; count++) {
            result = writeOne(count);
            if (result < 0)
                break;
        }
    }
    auto outcome = Napi::Object::New(env);
    outcome.Set("count", count);
    if (result < 0)
        outcome.Set("error", nativeError(env, -result, action).Value());
    return outcome;
}

Napi::Value Map::updateBatch(Call call) const {
    const Batch batch = toEntryBatch(call[0], call[1]);
    return writeBatch(
        call.Env(), batch.count, action("update"),
        [&](uint32_t *count) { return bpf_map_update_batch(fd(), batch.keys, batch.values, count, nullptr); },
        [&](size_t index) {
            return bpf_map_update_elem(fd(), batch.keys + index * keyBytes, batch.values + index * valueBytes,
                                       BPF_ANY);
        });
}

Napi::Value Map::deleteBatch(Call call) const {
    const Batch batch = toKeyBatch(call[0]);
    return writeBatch(
        call.Env(), batch.count, action("delete from"),
        [&](uint32_t *count) { return bpf_map_delete_batch(fd(), batch.keys, count, nullptr); },
        [&](size_t index) { return bpf_map_delete_elem(fd(), batch.keys + index * keyBytes); });
}

// Keeps the contract of the kernel's batch lookup, with the last key as the cursor: ENOENT marks the end.
int Map::lookupOneByOne(Batch &batch, const uint8_t *cursor, uint8_t *nextCursor) const {
    const uint32_t room = std::exchange(batch.count, 0);
    for (; batch.count < room; cursor = nextCursor) {
        uint8_t *key = batch.keys + batch.count * keyBytes;
        int result = bpf_map_get_next_key(fd(), cursor, key);
        if (result < 0)
            return result;
        std::copy_n(key, keyBytes, nextCursor);
        result = bpf_map_lookup_elem(fd(), key, batch.values + batch.count * valueBytes);
        if (result == 0)
            batch.count++;
        else if (result != -ENOENT)
            return result;
    }
    return 0;
}

Napi::Value Map::lookupBatch(Call call) const {
    const Napi::Env env = call.Env();
    Batch batch = toEntryBatch(call[0], call[1]);
    if (batch.count == 0)
        throw Napi::RangeError::New(env, "keys must have room for an entry");
    // A hash map's cursor is a bucket number, and any other's is a key.
    const size_t cursorBytes = std::max(keyBytes, sizeof(uint32_t));
    uint8_t *cursor = call[2].IsUndefined() ? nullptr : toExactBytes(call[2], "cursor", cursorBytes);
    auto next = newZeroedBuffer(env, cursorBytes);

    int result =
        bpf_map_lookup_batch(fd(), cursor, next.Data(), batch.keys, batch.values, &batch.count, nullptr);
    if (result == -KERNEL_ENOTSUPP)
        result = lookupOneByOne(batch, cursor, next.Data());

    auto chunk = Napi::Object::New(env);
    chunk.Set("count", batch.count);
    if (checkUnless(env, result, ENOENT, action("list")))
        chunk.Set("cursor", next);
    return chunk;
}

// Adds a struct of so many bytes, and returns its type id.
static uint32_t describeBytes(Napi::Env env, btf *types, uint32_t size) {
    const auto added = [env](int result) { return check(env, result, "describe a map"); };
    const int index = added(btf__add_int(types, "index", sizeof(uint32_t), 0));
    const int bytes = added(btf__add_array(types, index, added(btf__add_int(types, "byte", 1, 0)), size));
    const int id = added(btf__add_struct(types, nullptr, size));
    added(btf__add_field(types, "bytes", bytes, 0, 0));
    return id;
}

static Napi::Value createMap(Call call) {
    const Napi::Object definition = toObject(call[0], "definition");
    const std::string name = toString(definition.Get("name"), "name");
    const auto type =
        toEnum(definition.Get("type"), "map type", libbpf_bpf_map_type_str, BPF_MAP_TYPE_BLOOM_FILTER + 1);
    const uint32_t keySize = toUint32(definition.Get("keySize"), "keySize");
    const uint32_t valueSize = toUint32(definition.Get("valueSize"), "valueSize");
    const uint32_t maxEntries = toUint32(definition.Get("maxEntries"), "maxEntries");
    auto options = libbpfOptions<bpf_map_create_opts>();
    options.map_flags = toUint32(definition.Get("flags"), "flags");
    // Linux 6.1 takes a hash map into an array of maps only if it has BTF, as the array's template does.
    const std::unique_ptr<btf, decltype(&btf__free)> types(btf__new_empty(), btf__free);
    if (types && (type == BPF_MAP_TYPE_HASH || type == BPF_MAP_TYPE_LRU_HASH) && keySize > 0 &&
        valueSize > 0) {
        options.btf_key_type_id = describeBytes(call.Env(), types.get(), keySize);
        options.btf_value_type_id = describeBytes(call.Env(), types.get(), valueSize);
        check(call.Env(), btf__load_into_kernel(types.get()), "create map " + name);
        options.btf_fd = btf__fd(types.get());
    }
    const int fd = bpf_map_create(type, name.c_str(), keySize, valueSize, maxEntries, &options);
    return Map::wrap(call.Env(), Descriptor(check(call.Env(), fd, "create map " + name)));
}

static Napi::Value openPinnedMap(Call call) {
    return Map::wrap(call.Env(), Pinnable::openPinned(call, "map"));
}

void exportMaps(Napi::Env env, Napi::Object exports) {
    using Class = Handle<Map>;
    Class::define(env, {
                           Class::getter<&Map::fdValue>("fd"),
                           Class::method<&Map::pin>("pin"),
                           Class::method<&Map::info>("info"),
                           Class::method<&Map::memlock>("memlock"),
                           Class::method<&Map::lookup>("lookup"),
                           Class::method<&Map::update>("update"),
                           Class::method<&Map::setInnerMap>("setInnerMap"),
                           Class::method<&Map::duplicate>("duplicate"),
                           Class::method<&Map::remove>("delete"),
                           Class::method<&Map::nextKey>("nextKey"),
                           Class::method<&Map::updateBatch>("updateBatch"),
                           Class::method<&Map::deleteBatch>("deleteBatch"),
                           Class::method<&Map::lookupBatch>("lookupBatch"),
                       });
    exportFunction<createMap>(exports, "createMap");
    exportFunction<openPinnedMap>(exports, "openPinnedMap");
}

} // namespace veer
