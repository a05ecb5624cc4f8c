/* The NVML calls that rankdeck makes, answered from a profile. nvml.py builds and configures it. */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

typedef unsigned long long u64;
typedef uintptr_t Device; /* the index plus one, so that no handle is null */
typedef struct { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; } Process;
typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned version; u64 total, reserved, free, used; } MemoryV2;

enum { OK, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15,
       DRIVER_MISMATCH = 18, UNKNOWN = 999 };
enum { LAPTOP = 1, WSL = 2 };
enum { SOFTWARE_THERMAL = 0x20 };
#define MIB (1ULL << 20)
#define RESERVED (256 * MIB)

static const struct Profile {
    const char *id, *name, *driver;
    int cuda, count, gib, major, minor, watts, degrees, quirks;
} profiles[] = {
    {"desktop", "NVIDIA GeForce RTX 5070 Ti", "580.65.06", 13000, 1, 16, 12, 0, 300, 66, 0},
    {"laptop", "NVIDIA GeForce RTX 4070 Laptop GPU", "570.133.07", 12080, 1, 8, 8, 9, 115, 87, LAPTOP},
    /* An RTX 3070 Ti. Driver 555 gives WSL a name that is not UTF-8. */
    {"wsl2", "\xf8\x95\xa0\x81\x8e\xf8\x91\x80\x81\x89", "555.85", 12050, 1, 8, 8, 6, 290, 70, WSL},
    {"pascal", "NVIDIA GeForce GTX 1080", "570.133.07", 12080, 1, 8, 6, 1, 180, 72, 0},
    {"server", "NVIDIA A100-SXM4-80GB", "570.133.20", 12080, 8, 80, 8, 0, 400, 58, 0},
}, *profile;

static const char *setting(const char *name) { return getenv(name) ? getenv(name) : ""; }

static unsigned seed(Device device) {
    unsigned hash = 2166136261u;
    for (const char *c = setting("STAND_IN_NVML_MACHINE"); *c; c++) hash = (hash ^ *c) * 16777619u;
    return (hash ^ device) * 16777619u;
}

/* Between -1 and 1, drifting over seconds, and out of step with the other GPUs. */
static double drift(Device device) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    double t = now.tv_sec + now.tv_nsec / 1e9 + seed(device) % 97;
    return 0.6 * sin(t / 2.3) + 0.4 * sin(t * 1.7);
}

/* Counts the state file's lines of one kind for a device, and stores as many as there is room for. */
static unsigned listed(const char *kind, Device device, Process *found, unsigned room) {
    FILE *file = fopen(setting("STAND_IN_NVML_STATE"), "r");
    if (!file) return 0;
    char word[16];
    unsigned index, pid, count = 0;
    u64 memory;
    while (fscanf(file, "%15s %u %u %llu", word, &index, &pid, &memory) == 4) {
        if (strcmp(word, kind) || index + 1 != device) continue;
        if (count < room) found[count] = (Process){pid, profile->quirks & WSL ? ~0ULL : memory, ~0u, ~0u};
        count++;
    }
    fclose(file);
    return count;
}

static int health(Device device) {
    if (!profile) return UNINITIALIZED;
    if (device < 1 || device > (Device)profile->count) return INVALID_ARGUMENT;
    return listed("lost", device, NULL, 0) ? GPU_IS_LOST : OK;
}

#define REQUIRE(device) do { int error = health(device); if (error) return error; } while (0)
#define ANSWER(device, out, value) do { REQUIRE(device); *(out) = (value); return OK; } while (0)

int nvmlInitWithFlags(unsigned flags) {
    for (size_t i = 0; i < sizeof profiles / sizeof *profiles; i++)
        if (!strcmp(profiles[i].id, setting("STAND_IN_NVML_PROFILE"))) profile = &profiles[i];
    return profile ? OK : DRIVER_MISMATCH;
}
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int error) { return "Unknown Error"; }

int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    if (!profile) return UNINITIALIZED;
    snprintf(text, size, "%s", profile->driver);
    return OK;
}
int nvmlSystemGetCudaDriverVersion(int *version) {
    return profile ? (*version = profile->cuda, OK) : UNINITIALIZED;
}
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return nvmlSystemGetCudaDriverVersion(version); }
int nvmlDeviceGetCount_v2(unsigned *count) { return profile ? (*count = profile->count, OK) : UNINITIALIZED; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *device) { ANSWER(index + 1, device, index + 1); }

int nvmlDeviceGetUUID(Device device, char *text, unsigned size) {
    REQUIRE(device);
    snprintf(text, size, "GPU-%08x-57a9-4d11-8000-%012x", seed(device), (unsigned)device - 1);
    return OK;
}
int nvmlDeviceGetName(Device device, char *text, unsigned size) {
    REQUIRE(device);
    snprintf(text, size, "%s", profile->name);
    return OK;
}
int nvmlDeviceGetCudaComputeCapability(Device device, int *major, int *minor) {
    REQUIRE(device);
    *major = profile->major;
    *minor = profile->minor;
    return OK;
}
int nvmlDeviceGetUtilizationRates(Device device, unsigned rates[2]) {
    REQUIRE(device);
    if (profile->quirks & WSL) return UNKNOWN;
    rates[0] = 88 + 10 * drift(device);
    rates[1] = rates[0] / 2;
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(Device device, MemoryV2 *memory) {
    REQUIRE(device);
    memory->total = profile->gib * 1024 * MIB;
    memory->reserved = RESERVED;
    memory->used = (u64)(profile->gib * 1024 * (0.7 + 0.02 * drift(device))) * MIB;
    memory->free = memory->total - memory->used - RESERVED;
    return OK;
}
/* The first version counts what the driver reserves as used. */
int nvmlDeviceGetMemoryInfo(Device device, Memory *memory) {
    MemoryV2 v2;
    int error = nvmlDeviceGetMemoryInfo_v2(device, &v2);
    if (!error) *memory = (Memory){v2.total, v2.free, v2.used + v2.reserved};
    return error;
}

int nvmlDeviceGetTemperature(Device device, unsigned sensor, unsigned *degrees) {
    ANSWER(device, degrees, profile->degrees + 2 * drift(device));
}
int nvmlDeviceGetTemperatureV(Device device, unsigned query[3]) {
    return nvmlDeviceGetTemperature(device, query[1], &query[2]);
}
int nvmlDeviceGetPowerUsage(Device device, unsigned *milliwatts) {
    ANSWER(device, milliwatts, profile->watts * (800 + 90 * drift(device)));
}
int nvmlDeviceGetEnforcedPowerLimit(Device device, unsigned *milliwatts) {
    ANSWER(device, milliwatts, profile->watts * 1000);
}
int nvmlDeviceGetPowerManagementLimit(Device device, unsigned *milliwatts) {
    REQUIRE(device);
    return profile->quirks & LAPTOP ? NOT_SUPPORTED : nvmlDeviceGetEnforcedPowerLimit(device, milliwatts);
}
int nvmlDeviceGetCurrentClocksEventReasons(Device device, u64 *reasons) {
    ANSWER(device, reasons, profile->quirks & LAPTOP ? SOFTWARE_THERMAL : 0);
}
int nvmlDeviceGetCurrentClocksThrottleReasons(Device device, u64 *reasons) {
    return nvmlDeviceGetCurrentClocksEventReasons(device, reasons);
}

static int processes(const char *kind, Device device, unsigned *count, Process *found) {
    REQUIRE(device);
    unsigned room = found ? *count : 0;
    *count = listed(kind, device, found, room);
    return *count > room ? INSUFFICIENT_SIZE : OK;
}
int nvmlDeviceGetComputeRunningProcesses_v3(Device device, unsigned *count, Process *found) {
    return processes("compute", device, count, found);
}
int nvmlDeviceGetGraphicsRunningProcesses_v3(Device device, unsigned *count, Process *found) {
    return processes("graphics", device, count, found);
}
